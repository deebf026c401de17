//! A flat step's tensor has rows of several requests. Each request's are judged as a stage of their
//! own, and reported together under the tensor's name.

use serde::Deserialize;

use crate::tensor::Tensor;

#[derive(Clone, Debug, Deserialize)]
pub struct Part {
    /// As `input.request` has it.
    pub request: usize,
    /// The trace's step. The stage's own counts the oracle's calls.
    pub step: usize,
    /// Of the whole tensor.
    pub shape: Vec<usize>,
    /// The axis of the rows. Any before it has length 1.
    pub axis: usize,
    pub rows: Vec<usize>,
    /// Of each of those rows, in its request.
    pub positions: Vec<usize>,
}

impl Part {
    pub fn of(&self, whole: &Tensor) -> Tensor {
        let shape = &self.shape[self.axis..];
        whole.reshape(if shape.is_empty() { &[1] } else { shape }).take(&self.rows)
    }

    /// An element's position in the request, and its flat index in the whole tensor.
    pub fn locate(&self, flat_index: usize) -> Option<(usize, usize)> {
        let width: usize = self.shape.iter().skip(self.axis + 1).product();
        let row = flat_index.checked_div(width)?;
        Some((*self.positions.get(row)?, self.rows[row] * width + flat_index % width))
    }
}
