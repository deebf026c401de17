//! A trace that fails as f32 may be right, and only less precise than it was said to be.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::judge::metrics::row_sums;
use crate::judge::{Judged, RowErrors, assess};
use crate::plan::{Expected, Inquiry, Noise, Status};
use crate::ports::trace::Dtypes;
use crate::tensor::{DType, Tensor};

/// A mixture rounds in known places, so the port's error must point the way that the mixture's
/// does. Merely being no larger would also excuse a faint fault. Unrelated errors give about 0.
const LEAST_COSINE: f64 = 0.3;
/// In a single row, any two errors may be much alike. Only a cosine above this is then no chance.
const CERTAIN_COSINE: f64 = 0.9;
/// A port that is far more exact than a mixture does not have that mixture.
const LEAST_SIZE: f64 = 0.3;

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

/// The port's error beside a mixture's, as means over the rows: one row's huge values would
/// otherwise decide both alone.
struct Likeness {
    cosine: f64,
    /// The geometric mean of the port's error over the mixture's.
    size: f64,
    rows: f64,
}

impl Likeness {
    fn of(actual: &Tensor, baseline: &Tensor, truth: &Tensor) -> Self {
        let width = RowErrors::row_width(truth);
        let (port, mixture) = (row_sums(actual, truth, width), row_sums(baseline, truth, width));
        let apart = row_sums(actual, baseline, width);
        let (mut cosines, mut log_sizes, mut rows) = (0.0, 0.0, 0.0);
        for ((port, mixture), apart) in port.iter().zip(&mixture).zip(&apart) {
            let (own, other) = (port.squared_error, mixture.squared_error);
            if own > 0.0 && other > 0.0 {
                cosines += (own + other - apart.squared_error) / (2.0 * (own * other).sqrt());
                log_sizes += (own / other).sqrt().ln();
                rows += 1.0;
            }
        }
        Self { cosine: cosines / rows, size: f64::exp(log_sizes / rows), rows }
    }

    fn is_close(&self) -> bool {
        self.cosine > LEAST_COSINE.max(CERTAIN_COSINE / self.rows.sqrt()) && self.size > LEAST_SIZE
    }
}

pub struct Fitting {
    /// A map's `[dtype]` table, on one line.
    pub table: String,
    /// Whether it explains the error so well that no fault need be looked for.
    pub is_certain: bool,
}

/// The usual mixture that explains the stage best, if any does.
pub fn fitting(inquiry: &dyn Inquiry, judged: &Judged<'_>) -> Result<Option<Fitting>> {
    let (actual, stage) = (&judged.assessment.actual, judged.expected);
    let mut best = (0.0, None);
    for mixture in usual_mixtures() {
        let table: BTreeMap<_, _> = mixture.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let Dtypes { cache, roundings, .. } = Dtypes::parse(&table)?;
        let baseline = inquiry.baseline_under(cache, &roundings)?;
        let likeness = Likeness::of(actual, &baseline, &stage.truth);
        if !(likeness.is_close() && likeness.cosine > best.0) {
            continue;
        }
        let is_bf16 = mixture.iter().any(|(_, value)| value.starts_with("bf16"));
        let rounded = Expected {
            noise: Noise::Baseline(baseline),
            dtype: Some(if is_bf16 { DType::Bf16 } else { DType::F16 }),
            is_quantised: roundings.quantises(),
            chained: None,
            ..stage.clone()
        };
        if assess(actual, &rounded, None).report.status == Status::Pass {
            best = (likeness.cosine, Some(mixture));
        }
    }
    let rule = |(key, value): &(&str, &str)| format!("{key:?} = {value:?}");
    let (cosine, mixture) = best;
    Ok(mixture.map(|mixture| Fitting {
        table: format!("dtype = {{ {} }}", mixture.iter().map(rule).collect::<Vec<_>>().join(", ")),
        is_certain: cosine > CERTAIN_COSINE,
    }))
}
