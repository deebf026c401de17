//! A model that transformers has loaded from a clean copy of a checkpoint.

use tempfile::TempDir;

use super::Interpreter;
use super::endpoint::{Endpoint, Opening};
use super::messages::{Origin, Source};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

pub struct Loaded {
    pub endpoint: Endpoint,
    /// `native`, `assembled` or `remote code`.
    pub origin: String,
    _copy: TempDir,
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
        Ok(Self { origin: endpoint.ask(&Origin {})?, endpoint, _copy: copy })
    }
}
