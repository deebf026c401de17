//! What `parity capture` would tell a porter. An adapter gets no more from the oracle than this.

use std::collections::BTreeMap;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::tensor::Tensor;

#[derive(Default)]
pub struct Advice {
    /// The model's own name for each of the checkpoint's tensors.
    pub parameters: BTreeMap<String, String>,
    pub inputs: Vec<(String, Tensor)>,
}

impl Advice {
    /// A tensor that the model does not load has been judged, and has no part in a forward pass.
    pub fn keep_loaded(&self, weights: &mut Vec<(String, Tensor)>) {
        weights.retain(|(name, _)| self.parameters.contains_key(name));
    }
}

/// Of the tensors that can be read.
pub fn shapes_in(checkpoint: &Checkpoint) -> Result<Vec<(String, Option<Vec<usize>>)>> {
    let tensors = checkpoint.shards()?.tensors.iter();
    let shapes = tensors
        .filter_map(|(name, (_, tensor))| Some((name.clone(), Some(tensor.as_ref().ok()?.shape().to_vec()))));
    Ok(shapes.collect())
}
