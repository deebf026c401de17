//! A trace that fails as f32 may be right, and only less precise than it was said to be.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::judge::{Judged, assess};
use crate::plan::{Expected, Inquiry, Noise, Status};
use crate::ports::trace::Dtypes;
use crate::tensor::{DType, Tensor};

/// A mixture rounds in known places, so the port's error must point the way that the mixture's
/// does. Merely being no larger would also excuse a faint fault. Unrelated errors give about 0.
const LEAST_COSINE: f64 = 0.3;

/// A map's `[dtype]` table.
type Mixture = Vec<(&'static str, &'static str)>;

fn usual_mixtures() -> Vec<Mixture> {
    let mut mixtures = Vec::new();
    for (half, inputs) in [("f16", "f16_inputs"), ("bf16", "bf16_inputs")] {
        let (weights, cache, products) = (("weights", half), ("kv", half), ("*", inputs));
        mixtures.extend([vec![weights], vec![cache], vec![products], vec![weights, cache]]);
        mixtures.extend([vec![weights, products], vec![weights, products, cache, ("attention", half)]]);
    }
    // llama.cpp's defaults, with and without BLAS.
    let flash = [("weights", "f16"), ("kv", "f16"), ("attention", "flash_f16")];
    mixtures.extend([flash[1..].to_vec(), flash.to_vec(), [&flash[..], &[("*", "f16_inputs")]].concat()]);
    for quantiser in ["q8_0", "q8_k", "uint8", "int8_row", "fp8", "fp8_row", "fp8_128"] {
        mixtures.push(vec![("*", quantiser)]);
    }
    mixtures.push(vec![("kv", "q8_0")]);
    mixtures
}

fn cosine_of_errors(actual: &Tensor, baseline: &Tensor, truth: &Tensor) -> f64 {
    let (mut along, mut own, mut other) = (0.0, 0.0, 0.0);
    for ((actual, baseline), truth) in actual.to_f64().into_iter().zip(baseline.to_f64()).zip(truth.to_f64())
    {
        along += (actual - truth) * (baseline - truth);
        own += (actual - truth).powi(2);
        other += (baseline - truth).powi(2);
    }
    along / (own * other).sqrt()
}

/// The `[dtype]` table, on one line, of the usual mixture that explains the stage best, if any does.
pub fn fitting(inquiry: &dyn Inquiry, judged: &Judged<'_>) -> Result<Option<String>> {
    let (actual, stage) = (&judged.assessment.actual, judged.expected);
    let mut best = (LEAST_COSINE, None);
    for mixture in usual_mixtures() {
        let table: BTreeMap<_, _> = mixture.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let Dtypes { cache, roundings, .. } = Dtypes::parse(&table)?;
        let baseline = inquiry.baseline_under(cache, &roundings)?;
        let cosine = cosine_of_errors(actual, &baseline, &stage.truth);
        let is_bf16 = mixture.iter().any(|(_, value)| value.starts_with("bf16"));
        let rounded = Expected {
            noise: Noise::Baseline(baseline),
            dtype: Some(if is_bf16 { DType::Bf16 } else { DType::F16 }),
            is_quantised: roundings.quantises(),
            chained: None,
            ..stage.clone()
        };
        if cosine > best.0 && assess(actual, &rounded, None).report.status == Status::Pass {
            best = (cosine, Some(mixture));
        }
    }
    let rule = |(key, value): &(&str, &str)| format!("{key:?} = {value:?}");
    Ok(best
        .1
        .map(|mixture| format!("dtype = {{ {} }}", mixture.iter().map(rule).collect::<Vec<_>>().join(", "))))
}
