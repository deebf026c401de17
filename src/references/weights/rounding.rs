//! Rounds a tensor to nearest, in a file's format.

use rayon::prelude::*;

use crate::plan::weights::{Grid, Rounding};
use crate::tensor::{DType, Tensor};

pub fn rounded(tensor: &Tensor, rounding: Rounding) -> Tensor {
    match rounding {
        Rounding::Float { dtype, offset: 0.0 } if tensor.dtype().coarser(dtype) == tensor.dtype() => {
            tensor.clone()
        }
        Rounding::Float { dtype, offset: 0.0 } => tensor.cast(dtype),
        Rounding::Float { dtype, offset } => {
            let shifted = each(tensor, |value| value + offset);
            each(&shifted.cast(dtype), |value| value - offset)
        }
        Rounding::Fp8 { mantissa_bits, .. } => each(tensor, |value| to_mantissa(value, mantissa_bits)),
        Rounding::Grid(grid) => by_block(tensor, grid, |_, block| round_block(block, grid)),
    }
}

pub fn round_block(block: &mut [f64], grid: Grid) {
    let Levels { lowest, step } = Levels::of(block, grid);
    if step > 0.0 {
        block.iter_mut().for_each(|value| *value = ((*value - lowest) / step).round() * step + lowest);
    }
}

pub fn each(tensor: &Tensor, change: impl Fn(f64) -> f64) -> Tensor {
    Tensor::new(tensor.shape(), tensor.to_f64().into_iter().map(change).collect())
}

fn to_mantissa(value: f64, bits: i32) -> f64 {
    let gap = (value.abs().log2().floor() - f64::from(bits)).exp2();
    if gap > 0.0 { (value / gap).round() * gap } else { value }
}

/// One block's grid. Zero is always within it.
pub struct Levels {
    lowest: f64,
    pub step: f64,
}

impl Levels {
    pub fn of(block: &[f64], grid: Grid) -> Self {
        let (mut lowest, mut highest) = (0.0, 0.0);
        for &value in block {
            if value < lowest {
                lowest = value;
            } else if value > highest {
                highest = value;
            }
        }
        if grid.is_symmetric {
            highest = f64::max(highest, -lowest);
            lowest = -highest;
        }
        Self { lowest, step: (highest - lowest) / f64::from(grid.steps.max(1)) }
    }
}

/// The tensor with its blocks running along its rows.
pub fn along_blocks(tensor: &Tensor, grid: Grid) -> Tensor {
    let rank = tensor.shape().len();
    if !grid.down_columns || rank < 2 {
        return tensor.clone();
    }
    tensor.permute(&(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())
}

/// Lets `change` rewrite each block. It also gets the block's start in [`along_blocks`].
pub fn by_block(tensor: &Tensor, grid: Grid, change: impl Fn(usize, &mut [f64]) + Sync) -> Tensor {
    if tensor.len() == 0 {
        return tensor.cast(DType::F32);
    }
    let (turned, block) = (along_blocks(tensor, grid), grid.block.max(1));
    // A block that is no longer than a row never runs on into the next one.
    let piece = turned.width().max(block);
    let mut values = vec![0.0_f32; turned.len()];
    values.par_chunks_mut(piece).enumerate().for_each(|(index, out)| {
        let mut wide = vec![0.0; out.len()];
        turned.widen_into(index * piece, &mut wide);
        wide.chunks_mut(block)
            .enumerate()
            .for_each(|(at, values)| change(index * piece + at * block, values));
        out.iter_mut().zip(wide).for_each(|(narrow, wide)| *narrow = wide as f32);
    });
    along_blocks(&Tensor::new(turned.shape(), values), grid)
}
