//! `parity._native`: the same command, inside an interpreter that is already running.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the command and ends the process.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<()> {
    crate::host::python::adopt(py.import("sys")?.getattr("executable")?.extract()?);
    py.detach(|| crate::commands::main(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(main, module)?)
}
