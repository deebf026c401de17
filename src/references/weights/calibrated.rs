//! What is left to check of a weight that a calibrated method has moved. AWQ and SmoothQuant scale
//! a matrix's rows and columns. GPTQ rounds each value so as to cancel the errors of earlier ones.

use super::rounding::rounded;
use crate::plan::weights::{Rounding, WeightLimits};
use crate::tensor::Tensor;

/// Scales each group of `values` by the positive factor that brings it nearest to `target`.
fn fit(values: &mut [f64], target: &[f64], groups: usize, group_of: impl Fn(usize) -> usize) {
    let (mut along, mut energy) = (vec![0.0; groups], vec![0.0; groups]);
    for (at, (value, target)) in values.iter().zip(target).enumerate() {
        along[group_of(at)] += value * target;
        energy[group_of(at)] += value * value;
    }
    for (at, value) in values.iter_mut().enumerate() {
        let factor = along[group_of(at)] / energy[group_of(at)];
        if factor > 0.0 && factor.is_finite() {
            *value *= factor;
        }
    }
}

pub fn truth_and_baseline(
    original: &Tensor,
    stored: &Tensor,
    rounding: Rounding,
    limits: WeightLimits,
) -> (Tensor, Tensor) {
    let mut values = original.to_f64();
    if original.shape() == stored.shape() && original.len() > 0 {
        let (target, width) = (stored.to_f64(), original.width());
        for _ in 0..limits.fitting_rounds {
            fit(&mut values, &target, width, |at| at % width);
            fit(&mut values, &target, target.len() / width, |at| at / width);
        }
    }
    let truth = Tensor::new(original.shape(), values.clone());
    let nearest = rounded(&truth, rounding).to_f64();
    values
        .iter_mut()
        .zip(nearest)
        .for_each(|(value, nearest)| *value += limits.calibrated_error * (nearest - *value));
    (truth, Tensor::new(original.shape(), values))
}
