//! How near a port's predictions are to the model's, in the figures that llama.cpp's users know.

use super::tokens::argmax;
use crate::plan::{Agreement, Num};
use crate::tensor::Tensor;

fn log_softmax(logits: &mut [f64]) {
    let peak = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total = peak + logits.iter().map(|logit| (logit - peak).exp()).sum::<f64>().ln();
    logits.iter_mut().for_each(|logit| *logit -= total);
}

/// `masked_rows` flags the rows that are padding.
pub fn of(port: &Tensor, model: &Tensor, masked_rows: Option<&Tensor>) -> Agreement {
    let width = model.width();
    let is_real = |row: &usize| masked_rows.is_none_or(|masked| masked.bytes().get(*row) == Some(&0));
    let (mut own, mut other) = (vec![0.0; width], vec![0.0; width]);
    let (mut divergence, mut same_top_token, mut positions) = (0.0, 0, 0);
    for row in (0..model.len() / width).filter(is_real) {
        port.widen_into(row * width, &mut own);
        model.widen_into(row * width, &mut other);
        same_top_token += usize::from(argmax(&own) == argmax(&other));
        positions += 1;
        log_softmax(&mut own);
        log_softmax(&mut other);
        let possible = other.iter().zip(&own).filter(|(other, _)| **other > f64::NEG_INFINITY);
        let row_divergence = possible.map(|(other, own)| other.exp() * (other - own)).sum::<f64>();
        // Rounding can leave a true zero just below it.
        divergence += row_divergence.abs();
    }
    Agreement { kl_divergence: Num(divergence / positions.max(1) as f64), same_top_token, positions }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_divergence_is_from_the_model_to_the_port_and_skips_padding() {
        let logits =
            |chances: [f64; 6]| Tensor::new(&[3, 2], chances.map(|chance| chance.ln() + 5.0).to_vec());
        let (port, model) = (logits([0.4, 0.6, 0.1, 0.9, 0.9, 0.1]), logits([0.8, 0.2, 0.1, 0.9, 0.1, 0.9]));
        let found = of(&port, &model, Some(&Tensor::new(&[3], vec![0_u8, 0, 1])));
        let first_row = 0.8 * (0.8_f64 / 0.4).ln() + 0.2 * (0.2_f64 / 0.6).ln();
        assert!((found.kl_divergence.0 - first_row / 2.0).abs() < 1e-12);
        assert_eq!((found.same_top_token, found.positions), (1, 2));
    }
}
