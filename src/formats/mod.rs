//! Tensor files: safetensors, `.npy`, `.npz`, torch's `.pt`, folders of them, and folders of raw arrays with a manifest.

#[cfg(feature = "harness")]
mod archive;
#[cfg(feature = "harness")]
pub mod capture;
#[cfg(feature = "harness")]
pub mod dump;
#[cfg(feature = "harness")]
mod folder;
#[cfg(feature = "harness")]
pub mod manifest;
#[cfg(feature = "harness")]
mod mapping;
#[cfg(feature = "harness")]
pub mod npy;
#[cfg(feature = "harness")]
pub mod npz;
pub mod safetensors;
#[cfg(feature = "harness")]
mod stale;
#[cfg(feature = "harness")]
pub mod torch;

#[cfg(feature = "harness")]
pub use {bounds::*, mapping::map_copies_of, mapping::map_file};

#[cfg(feature = "harness")]
mod bounds {
    use crate::error::{Result, refuse};
    use crate::limits;

    /// The remedy for one tensor that cannot be compared.
    pub(super) const LEAVE_OUT: &str =
        "leave it out with `compare --ignore NAME`, or with `ignore` in a trace's map";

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
