//! The child process, and its messages: a line of JSON, and then the bytes of the tensors that it lists.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;

use include_dir::{Dir, include_dir};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::error::{Error, Result};
use crate::files::folders;
use crate::host::python;
use crate::ports::iree::runtime::IREE_VERSION;
use crate::tensor::{DType, Tensor};

static SOURCES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/python/adapters/parity_stablehlo");
const PACKAGE: &str = "parity_stablehlo";
const START: &str =
    "import sys; sys.path.append(sys.argv[1]); import parity_stablehlo; parity_stablehlo.main()";

pub type Tensors = Vec<(String, Tensor)>;

#[derive(Deserialize)]
struct Listed {
    name: String,
    dtype: String,
    shape: Vec<usize>,
}

#[derive(Deserialize)]
struct Header {
    kind: String,
    body: Value,
    tensors: Vec<Listed>,
}

pub struct Message {
    pub kind: String,
    body: Value,
    pub tensors: Tensors,
}

impl Message {
    pub fn body<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.body)
            .map_err(|cause| Error::Environment(format!("a `{}` message is malformed: {cause}", self.kind)))
    }

    pub fn tensor(&self, name: &str) -> Option<Tensor> {
        self.tensors.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor.clone())
    }
}

pub struct Link {
    child: Child,
    to_child: BufWriter<ChildStdin>,
    from_child: BufReader<ChildStdout>,
    /// What the child has printed.
    log: PathBuf,
    _sources: TempDir,
}

impl Link {
    pub fn start() -> Result<Self> {
        let (sources, interpreter) = (folders::scratch()?, python::executable());
        let (package, log) = (sources.path().join(PACKAGE), sources.path().join("log"));
        let written = fs::create_dir(&package).and_then(|()| SOURCES.extract(&package));
        let printed =
            written.and_then(|()| File::create(&log)).map_err(|cause| Error::writing(&package, cause))?;
        // `-P` keeps the working directory off the module path.
        let mut command = python::command(&interpreter);
        command.args(["-P", "-c", START]).arg(sources.path()).arg(IREE_VERSION);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(printed);
        let mut child = command.spawn().map_err(|cause| {
            Error::Environment(format!(
                "cannot start Python at {}: {cause}. Set PARITY_PYTHON to an environment that has parity's packages.",
                interpreter.display()
            ))
        })?;
        let to_child = BufWriter::new(child.stdin.take().expect("it is piped"));
        let from_child = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, to_child, from_child, log, _sources: sources })
    }

    /// A child that has stopped reading says why in its next message, so that is left to `receive`.
    pub fn send(&mut self, kind: &str, body: impl Serialize, tensors: &[(String, Tensor)]) {
        let listed = tensors.iter().map(|(name, tensor)| {
            let (dtype, shape) = tensor.as_stored();
            json!({"name": name, "dtype": dtype.numpy_name(), "shape": shape})
        });
        let header = json!({"kind": kind, "body": body, "tensors": listed.collect::<Vec<_>>()});
        let out = &mut self.to_child;
        let _ = writeln!(out, "{header}")
            .and_then(|()| tensors.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes())))
            .and_then(|()| out.flush());
    }

    pub fn receive(&mut self) -> Result<Message> {
        let message = self.read().map_err(|_| self.last_words())?;
        match message.kind.as_str() {
            "refused" => Err(Error::Input(message.body()?)),
            "broken" => Err(Error::Environment(message.body()?)),
            _ => Ok(message),
        }
    }

    fn read(&mut self) -> io::Result<Message> {
        let mut line = String::new();
        self.from_child.read_line(&mut line)?;
        let Header { kind, body, tensors } = serde_json::from_str(&line)?;
        let tensors = tensors.into_iter().map(|Listed { name, dtype, shape }| {
            let dtype = DType::parse(&dtype).ok_or(io::ErrorKind::InvalidData)?;
            let parts = if dtype.is_complex() { 2 } else { 1 };
            let length = dtype.byte_count(&shape).ok_or(io::ErrorKind::InvalidData)? * parts;
            let mut bytes = vec![0; length];
            self.from_child.read_exact(&mut bytes)?;
            Ok((name, Tensor::stored(dtype, &shape, Arc::new(bytes), 0..length).map_err(io::Error::other)?))
        });
        Ok(Message { kind, body, tensors: tensors.collect::<io::Result<_>>()? })
    }

    fn last_words(&mut self) -> Error {
        let status = self.child.wait().map(|status| status.to_string()).unwrap_or_default();
        let printed = String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned();
        let is_traced = std::env::var_os("PARITY_TRACEBACK").is_some();
        let said = if is_traced { &printed } else { printed.trim().lines().last().unwrap_or_default() };
        Error::Environment(format!("the process that runs XLA ended ({status}): {said}"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
