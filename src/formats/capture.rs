//! A trace that `parity capture` wrote. It carries its tensors' digest, so that it is known again
//! for as long as no port's tensor has taken the place of one of them.

use std::path::Path;

use ::safetensors::SafeTensors;

use super::{dump, map_file, safetensors};
use crate::error::Result;
use crate::files;
use crate::tensor::Tensor;

const DIGEST_KEY: &str = "parity.capture";

pub fn write(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let mark = [(DIGEST_KEY, dump::digest_of(tensors))];
    files::write_with(path, |out| safetensors::write_marked(out, tensors, mark))
}

/// `digest` is that of the tensors that were read from `path`.
pub fn is_unchanged(path: &Path, digest: &str) -> bool {
    let marked = || {
        let storage = map_file(path).ok()?;
        let (_, header) = SafeTensors::read_metadata((*storage).as_ref()).ok()?;
        header.metadata().as_ref()?.get(DIGEST_KEY).cloned()
    };
    path.is_file() && marked().is_some_and(|marked| marked == digest)
}
