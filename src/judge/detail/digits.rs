//! Integers above 2^53, which an f64 cannot tell from their neighbours.

use crate::tensor::Tensor;

pub const LARGEST_EXACT: f64 = (1_u64 << 53) as f64;

pub fn is_large(tensor: &Tensor, at: usize) -> bool {
    !tensor.dtype().is_float() && tensor.at(at).abs() >= LARGEST_EXACT
}

pub fn of(tensor: &Tensor, at: usize) -> String {
    if tensor.dtype().is_float() { tensor.at(at).to_string() } else { tensor.integer_at(at).to_string() }
}

/// Both sides' element in full, if either is large.
pub fn of_pair(sides: [&Tensor; 2], at: usize) -> Option<[String; 2]> {
    sides.iter().any(|side| is_large(side, at)).then(|| sides.map(|side| of(side, at)))
}
