//! How far an honest quantiser may move each single value of a weight.

use super::rounding::{Levels, along_blocks, by_block, each, round_block, rounded};
use crate::plan::weights::{Grid, Rounding, Steps, WeightLimits};
use crate::tensor::Tensor;

/// The range that a block was clipped to: the file's own, as far as clipping can explain it.
fn kept_range(block: &[f64], stored: &Tensor, start: usize, grid: Grid, limits: WeightLimits) -> (f64, f64) {
    let mut held = vec![0.0; block.len()];
    stored.widen_into(start, &mut held);
    let range = |values: &[f64]| {
        values.iter().fold((0.0_f64, 0.0_f64), |(low, high), &value| (low.min(value), high.max(value)))
    };
    let (mut lowest, mut highest) = range(block);
    if grid.is_weighted {
        let mut sizes: Vec<f64> = block.iter().map(|value| -value.abs()).collect();
        let rank = (limits.given_up * (block.len() - 1) as f64) as usize;
        let kept = -*sizes.select_nth_unstable_by(rank, f64::total_cmp).1;
        (lowest, highest) = (lowest.max(-kept), highest.min(kept));
    }
    let (held_lowest, held_highest) = range(&held);
    (held_lowest.min(limits.clipped_to * lowest), held_highest.max(limits.clipped_to * highest))
}

/// `original` rounded to nearest. Where channels were weighed, it is also clipped as the file is.
pub fn baseline(original: &Tensor, stored: &Tensor, rounding: Rounding, limits: WeightLimits) -> Tensor {
    match rounding {
        Rounding::Grid(grid) if grid.is_weighted && stored.shape() == original.shape() => {
            let stored = along_blocks(stored, grid);
            by_block(original, grid, |start, block| {
                let (lowest, highest) = kept_range(block, &stored, start, grid, limits);
                let step = Levels::of(block, grid).step;
                round_block(block, grid);
                block.iter_mut().for_each(|value| *value = value.max(lowest - step).min(highest + step));
            })
        }
        _ => rounded(original, rounding),
    }
}

/// `None` for floats, in which one wrong value already shows in its row.
pub fn of(
    truth: &Tensor,
    stored: &Tensor,
    rounding: Rounding,
    limits: WeightLimits,
    is_calibrated: bool,
) -> Option<Steps> {
    let is_weighted = matches!(rounding, Rounding::Grid(grid) if grid.is_weighted);
    let factor = if is_calibrated || is_weighted { limits.calibrated_steps } else { 1.0 };
    match rounding {
        _ if stored.shape() != truth.shape() => None,
        Rounding::Float { .. } => None,
        Rounding::Fp8 { mantissa_bits, least_step } => Some(Steps {
            sizes: each(truth, |value| (value.abs() * f64::from(-mantissa_bits).exp2()).max(least_step)),
            limit: factor * limits.steps,
        }),
        Rounding::Grid(grid) => {
            let limit = factor * if grid.is_codebook { limits.codebook_steps } else { limits.steps };
            let (stored, span) = (along_blocks(stored, grid), grid.super_block.max(grid.block));
            let sizes = by_block(truth, Grid { block: span, ..grid }, |start, blocks| {
                let least = limits.share_of_super_block * Levels::of(blocks, grid).step;
                for (block, start) in blocks.chunks_mut(grid.block).zip((start..).step_by(grid.block)) {
                    let step = Levels::of(block, grid).step.max(least);
                    let (lowest, highest) = kept_range(block, &stored, start, grid, limits);
                    let clipped = |value: f64| (lowest - value).max(value - highest).max(0.0);
                    block.iter_mut().for_each(|value| *value = step + clipped(*value) / limit);
                }
            });
            Some(Steps { sizes, limit })
        }
    }
}
