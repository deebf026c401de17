//! Dumps a Rust port's tensors as a trace.

use std::path::Path;

use crate::error::{Result, refuse};
use crate::formats::safetensors;
use crate::tensor::{Element, Tensor};

/// Collects a port's tensors for `parity run --trace` and `parity compare`.
///
/// With `default-features = false`, this is all that the crate builds: no Python and no IREE.
///
/// ```
/// # fn main() -> Result<(), parity::Error> {
/// # let folder = tempfile::tempdir().unwrap();
/// let mut recorder = parity::Recorder::new();
/// recorder.record("input.input_ids", &[1, 2], &[15496_i64, 995])?;
/// recorder.record("transformer.h.0", &[1, 2, 3], &[0.1_f32, 0.2, 0.3, 0.4, 0.5, 0.6])?;
/// recorder.next_step();
/// recorder.record("input.input_ids", &[1, 1], &[11_i64])?;
/// recorder.save(folder.path().join("trace.safetensors"))?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Default)]
pub struct Recorder {
    tensors: Vec<(String, Tensor)>,
    step: usize,
}

impl Recorder {
    /// An empty trace, at its first forward call.
    pub fn new() -> Self {
        Self::default()
    }

    /// Copies row-major `values` under the path of the Hugging Face module that they correspond to.
    ///
    /// Fails if the values do not fill `shape`, or if this step already has the name.
    pub fn record<T: Element>(&mut self, name: &str, shape: &[usize], values: &[T]) -> Result<()> {
        let name = if self.step == 0 { name.to_owned() } else { format!("step.{}.{name}", self.step) };
        if self.tensors.iter().any(|(recorded, _)| *recorded == name) {
            refuse!(
                "`{name}` is already recorded. Name a module's later calls `{name}#1`, `{name}#2` and so on."
            );
        }
        if T::DTYPE.byte_count(shape) != Some(size_of_val(values)) {
            refuse!("`{name}` has {} values, which do not fill the shape {shape:?}.", values.len());
        }
        self.tensors.push((name, Tensor::new(shape, values.to_vec())));
        Ok(())
    }

    /// What is recorded from now on belongs to the next forward call on the same cache.
    pub fn next_step(&mut self) {
        self.step += 1;
    }

    /// Writes a `.safetensors` trace, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        safetensors::write(path.as_ref(), &self.tensors)
    }
}
