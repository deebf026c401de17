//! Makes Python's changes of environment variables take Rust's lock. Imports set variables while
//! Rust's threads read them, and `setenv` frees the list that a reader is walking.

use std::ffi::OsString;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Rust panics at a text with one of the `barred` bytes.
fn checked(text: &Bound<'_, PyAny>, barred: &[u8]) -> PyResult<OsString> {
    let text: OsString = text.py().import("os")?.call_method1("fsdecode", (text,))?.extract()?;
    match text.as_encoded_bytes().iter().any(|byte| barred.contains(byte)) {
        true => Err(PyValueError::new_err("illegal character in an environment variable")),
        false => Ok(text),
    }
}

fn name_of(text: &Bound<'_, PyAny>) -> PyResult<OsString> {
    let name = Some(checked(text, b"=\0")?).filter(|name| !name.is_empty());
    name.ok_or_else(|| PyValueError::new_err("an environment variable needs a name"))
}

#[pyfunction]
fn putenv(name: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
    let (name, value) = (name_of(name)?, checked(value, b"\0")?);
    // SAFETY: Rust's readers take the same lock. For C's, this is the `setenv` that Python would have called.
    unsafe { std::env::set_var(name, value) };
    Ok(())
}

#[pyfunction]
fn unsetenv(name: &Bound<'_, PyAny>) -> PyResult<()> {
    let name = name_of(name)?;
    // SAFETY: as in `putenv`.
    unsafe { std::env::remove_var(name) };
    Ok(())
}

/// `os.environ` writes through these two.
pub fn share_the_lock(py: Python<'_>) -> PyResult<()> {
    let os = py.import("os")?;
    os.setattr("putenv", wrap_pyfunction!(putenv, py)?)?;
    os.setattr("unsetenv", wrap_pyfunction!(unsetenv, py)?)
}
