//! Calls into the oracle's Python objects. A message crosses as JSON, and each tensor in it as its
//! place in a list of buffers that goes alongside.

use std::cell::RefCell;
use std::sync::Arc;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, Result};
use crate::tensor::{DType, Tensor};

pub trait Message: Serialize {
    const NAME: &'static str;
    type Reply: DeserializeOwned;
}

/// A message whose answer is another endpoint.
pub trait Opening: Serialize {
    const NAME: &'static str;
}

/// A tensor within a message or a reply.
pub struct Wire(pub Tensor);

thread_local! {
    /// The tensors of the message that this thread is writing or reading.
    static ALONGSIDE: RefCell<Vec<Tensor>> = const { RefCell::new(Vec::new()) };
}

impl Serialize for Wire {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let place = ALONGSIDE.with_borrow_mut(|tensors| {
            tensors.push(self.0.clone());
            tensors.len() - 1
        });
        place.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Wire {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let place = usize::deserialize(deserializer)?;
        let tensor = ALONGSIDE.with_borrow(|tensors| tensors.get(place).cloned());
        tensor.map(Self).ok_or_else(|| serde::de::Error::custom("a tensor is missing"))
    }
}

/// A tensor that Python copies only if it reads it, so that a whole trace can be handed over.
#[pyclass(frozen)]
struct HeldTensor(Tensor);

#[pymethods]
impl HeldTensor {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.as_stored().0.numpy_name()
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.as_stored().1.to_vec()
    }

    fn bytes<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<u8>> {
        PyArray1::from_slice(py, self.0.bytes())
    }
}

#[derive(Serialize)]
struct Tagged<'a, M> {
    #[serde(rename = "type")]
    name: &'a str,
    #[serde(flatten)]
    message: &'a M,
}

/// A `wire.Gateway`.
pub struct Endpoint(Py<PyAny>);

/// The exception, and the line that raised it, without the frames between.
pub fn explain(py: Python<'_>, cause: &PyErr) -> Error {
    if cause.get_type(py).name().is_ok_and(|name| name == "InputError") {
        return Error::Input(cause.value(py).to_string());
    }
    if cause.get_type(py).name().is_ok_and(|name| name == "MissingError") {
        return Error::Environment(cause.value(py).to_string());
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
        name: &str,
        message: &impl Serialize,
        read: impl FnOnce(Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        let text =
            serde_json::to_string(&Tagged { name, message }).expect("a message has only text for keys");
        let tensors: Vec<HeldTensor> = ALONGSIDE.take().into_iter().map(HeldTensor).collect();
        Python::attach(|py| {
            let reply = self.0.bind(py).call_method1("call", (text, tensors));
            reply.and_then(read).map_err(|cause| explain(py, &cause))
        })
    }

    pub fn open<M: Opening>(&self, message: &M) -> Result<Self> {
        self.call(M::NAME, message, |object| Ok(Self::new(object)))
    }

    pub fn ask<M: Message>(&self, message: &M) -> Result<M::Reply> {
        let (text, buffers) = self.call(M::NAME, message, |reply| {
            type Buffer<'py> = (String, Vec<usize>, Bound<'py, PyArray1<u8>>);
            let (text, buffers): (String, Vec<Buffer<'_>>) = reply.extract()?;
            let copied = buffers.into_iter().map(|(dtype, shape, bytes)| Ok((dtype, shape, bytes.to_vec()?)));
            Ok((text, copied.collect::<PyResult<Vec<_>>>()?))
        })?;
        let tensor = |(dtype, shape, bytes): (String, Vec<usize>, Vec<u8>)| {
            let unknown = || {
                Error::Input(format!(
                    "the model gives a {dtype} tensor, which parity cannot judge. Leave it out of the trace."
                ))
            };
            let range = 0..bytes.len();
            Tensor::stored(DType::parse(&dtype).ok_or_else(unknown)?, &shape, Arc::new(bytes), range)
        };
        ALONGSIDE.set(buffers.into_iter().map(tensor).collect::<Result<_>>()?);
        let reply = serde_json::from_str(&text);
        ALONGSIDE.take();
        reply.map_err(|cause| {
            Error::Environment(format!("the oracle's answer to `{}` is malformed: {cause}", M::NAME))
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Unattached, PyO3 would put off the release, and a whole model would stay in memory.
        Python::attach(|py| drop(std::mem::replace(&mut self.0, py.None())));
    }
}
