//! Calls into the oracle's Python objects. Tensors cross as numpy arrays, and all else as JSON.

use std::collections::BTreeMap;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor};

pub type Tensors = BTreeMap<String, Tensor>;

/// A `bridge.Endpoint`.
pub struct Endpoint(Py<PyAny>);

/// The exception, and the line that raised it, without the frames between.
pub fn explain(py: Python<'_>, cause: &PyErr) -> Error {
    if cause.get_type(py).name().is_ok_and(|name| name == "InputError") {
        return Error::Input(cause.value(py).to_string());
    }
    let traceback = cause.traceback(py).and_then(|traceback| traceback.format().ok()).unwrap_or_default();
    if std::env::var_os("PARITY_TRACEBACK").is_some_and(|value| !value.is_empty()) {
        return Error::Environment(format!("the oracle raised {cause}\n{traceback}"));
    }
    let place = traceback
        .lines()
        .rev()
        .find_map(|line| line.trim().strip_prefix("File "))
        .unwrap_or("an unknown place");
    Error::Environment(format!(
        "the oracle raised {cause} (at {place}). Set PARITY_TRACEBACK=1 to see every frame"
    ))
}

impl Endpoint {
    pub fn new(object: Bound<'_, PyAny>) -> Self {
        Self(object.unbind())
    }

    fn call<T>(
        &self,
        method: &str,
        settings: Value,
        tensors: &[(String, Tensor)],
        read: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        Python::attach(|py| {
            let attempt = || {
                let wires = PyDict::new(py);
                for (name, tensor) in tensors {
                    wires.set_item(
                        name,
                        (
                            tensor.dtype().numpy_name(),
                            tensor.shape(),
                            PyArray1::from_slice(py, tensor.bytes()),
                        ),
                    )?;
                }
                read(self.0.bind(py).call_method1("call", (method, settings.to_string(), wires))?)
            };
            attempt().map_err(|cause| explain(py, &cause))
        })
    }

    /// For a method that makes another endpoint.
    pub fn open(&self, method: &str, settings: Value, tensors: &[(String, Tensor)]) -> Result<Self> {
        self.call(method, settings, tensors, |object| Ok(Self::new(object)))
    }

    pub fn ask<T: DeserializeOwned>(
        &self,
        method: &str,
        settings: Value,
        tensors: &[(String, Tensor)],
    ) -> Result<(T, Tensors)> {
        let (facts, wires) = self.call(method, settings, tensors, |reply| {
            type Wire<'py> = (String, Vec<usize>, Bound<'py, PyArray1<u8>>);
            let (facts, wires): (String, BTreeMap<String, Wire<'_>>) = reply.extract()?;
            let copied = wires
                .into_iter()
                .map(|(name, (dtype, shape, bytes))| Ok((name, dtype, shape, bytes.to_vec()?)));
            Ok((facts, copied.collect::<PyResult<Vec<_>>>()?))
        })?;
        let tensor = |(name, dtype, shape, bytes): (String, String, Vec<usize>, Vec<u8>)| {
            let unknown = || {
                Error::Input(format!(
                    "the model gives a {dtype} tensor, which parity cannot judge. Leave it out of the trace."
                ))
            };
            Ok((name, Tensor::from_bytes(DType::parse(&dtype).ok_or_else(unknown)?, &shape, bytes)?))
        };
        let facts = serde_json::from_str(&facts).map_err(|cause| {
            Error::Environment(format!("the oracle's answer to `{method}` is malformed: {cause}"))
        })?;
        Ok((facts, wires.into_iter().map(tensor).collect::<Result<_>>()?))
    }

    /// For a method with no answer.
    pub fn tell(&self, method: &str, settings: Value, tensors: &[(String, Tensor)]) -> Result<()> {
        self.call(method, settings, tensors, |_| Ok(()))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Unattached, PyO3 would put off the release, and a whole model would stay in memory.
        Python::attach(|py| drop(std::mem::replace(&mut self.0, py.None())));
    }
}
