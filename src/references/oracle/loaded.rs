//! A model that the oracle has loaded: from a clean copy of a checkpoint, or by a user's function.

use tempfile::TempDir;

use super::Interpreter;
use super::endpoint::{Endpoint, Opening};
use super::messages::{LoadModule, Origin, Source};
use crate::checkpoint::{Checkpoint, Function};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

pub struct Loaded {
    pub endpoint: Endpoint,
    /// `native`, `assembled`, `remote code` or `torch module`.
    pub origin: String,
    _copy: Option<TempDir>,
}

impl Loaded {
    pub fn new<M: Opening>(
        checkpoint: &Checkpoint,
        trust_remote_code: bool,
        message: impl FnOnce(Source) -> M,
    ) -> Result<Self> {
        // Loading in the stored dtype keeps one copy of the weights, and loses none of their bits.
        let tensors = checkpoint.shards()?.tensors.values();
        let stored = tensors.filter_map(|(_, tensor)| tensor.as_ref().ok().map(Tensor::dtype));
        let dtype =
            stored.filter(|dtype| dtype.is_float()).reduce(|a, b| if a == b { a } else { DType::F32 });
        let copy = checkpoint.clean_copy()?;
        let folder = copy.path().to_string_lossy().into_owned();
        let source = Source { folder, dtype: dtype.unwrap_or(DType::F32), trust_remote_code };
        let endpoint = Interpreter::get()?
            .root
            .open(&message(source))
            .map_err(|error| error.about(&checkpoint.label))?;
        Ok(Self { origin: endpoint.ask(&Origin {})?, endpoint, _copy: Some(copy) })
    }

    pub fn of_function(function: &Function) -> Result<Self> {
        let message = LoadModule {
            file: function.file.to_string_lossy().into_owned(),
            function: function.name.clone(),
        };
        let endpoint = Interpreter::get()?.root.open(&message)?;
        Ok(Self { origin: endpoint.ask(&Origin {})?, endpoint, _copy: None })
    }
}
