//! Tensor files: safetensors, `.npy`, `.npz`, and folders of raw arrays with a manifest.

#[cfg(feature = "harness")]
pub mod dump;
#[cfg(feature = "harness")]
pub mod manifest;
#[cfg(feature = "harness")]
pub mod npy;
#[cfg(feature = "harness")]
pub mod npz;
pub mod safetensors;

#[cfg(feature = "harness")]
pub use mapping::*;

#[cfg(feature = "harness")]
mod mapping {
    use std::fs::File;
    use std::path::Path;
    use std::sync::Arc;

    use crate::error::{Error, Result, refuse};
    use crate::limits;
    use crate::tensor::Storage;

    pub fn map_file(path: &Path) -> Result<Storage> {
        if path.exists() && !path.is_file() {
            refuse!("{} is not a regular file. Name a file.", path.display());
        }
        let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        // SAFETY: the map is read-only, and every bit pattern is a valid element, so another
        // process's write changes values but cannot break an invariant. Parity replaces its own
        // files by renaming, never in place.
        let map = unsafe { memmap2::Mmap::map(&file) }.map_err(|cause| Error::reading(path, cause))?;
        Ok(Arc::new(map))
    }

    pub fn check_rank(rank: usize) -> Result<()> {
        if rank > limits::TENSOR_RANK {
            refuse!("a tensor has {rank} axes; the limit is {}. Reshape it.", limits::TENSOR_RANK);
        }
        Ok(())
    }

    pub fn check_count(count: usize) -> Result<()> {
        if count > limits::TENSORS_PER_FILE {
            refuse!("there are {count} tensors; the limit is {}. Split the dump.", limits::TENSORS_PER_FILE);
        }
        Ok(())
    }
}
