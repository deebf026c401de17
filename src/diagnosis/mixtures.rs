//! A trace that fails may be right, and only less precise than it was said to be.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::judge::metrics::{Difference, row_sums};
use crate::judge::{Judged, RowErrors, assess};
use crate::plan::{Expected, Inquiry, Noise, SUMS, Status, Tolerance};
use crate::ports::trace::Dtypes;
use crate::tensor::{DType, Tensor};

/// A mixture rounds in known places, so the port's error must point the way that the mixture's
/// does. Merely being no larger would also excuse a faint fault. Unrelated errors give about 0.
const LEAST_COSINE: f64 = 0.3;
/// In a single row, any two errors may be much alike. Only a cosine above this is then no chance.
const CERTAIN_COSINE: f64 = 0.9;
/// A port that is far more exact than a mixture does not have that mixture.
const LEAST_SIZE: f64 = 0.3;

/// Cutting toward zero shrinks a result, as many faults do. So such a mixture must have the error's size too.
const SIZES_WHEN_CUT: std::ops::Range<f64> = 0.8..1.25;
/// Or else the cosine must be this many standard errors above 0. Over many blocks, only the first ones round alike.
const STANDARD_ERRORS: f64 = 8.0;
/// A fixed scale moves FP8's grid, which repeats at each power of two. So many scales find it to 0.4%.
const SCALES_IN_AN_OCTAVE: i32 = 96;

/// A map's `[dtype]` table.
type Mixture = Vec<(&'static str, String)>;

fn mixture(rules: &[(&'static str, &str)]) -> Mixture {
    rules.iter().map(|&(key, value)| (key, value.to_owned())).collect()
}

/// Those that an f32 port may have, and that are no coarser than a 16-bit one.
fn in_16_bits() -> Vec<Mixture> {
    let mut mixtures = vec![vec![("*", "tf32")], vec![("*", "tf32_rz")]];
    for (half, inputs, cut) in
        [("f16", "f16_inputs", "f16_rz_inputs"), ("bf16", "bf16_inputs", "bf16_rz_inputs")]
    {
        let (weights, cache, products) = (("weights", half), ("kv", half), ("*", inputs));
        mixtures.extend([vec![weights], vec![cache], vec![products], vec![weights, cache], vec![("*", cut)]]);
        mixtures.extend([vec![weights, products], vec![weights, products, cache, ("attention", half)]]);
        mixtures.extend([vec![("attention", half)], vec![("*", half)]]);
    }
    // llama.cpp's defaults, with and without BLAS.
    let flash = [("weights", "f16"), ("kv", "f16"), ("attention", "flash_f16")];
    mixtures.extend([flash[1..].to_vec(), flash.to_vec(), [&flash[..], &[("*", "f16_inputs")]].concat()]);
    mixtures.iter().map(|rules| mixture(rules)).collect()
}

/// Those that a 16-bit port may have too.
fn coarser() -> Vec<Mixture> {
    let products = ["q8_0", "q8_k", "uint8", "int8_row", "int8_32", "fp8", "fp8_row", "fp8_128"];
    let caches = ["q8_0", "q4_0", "int8_row", "uint8_row", "fp8", "fp8_row", "fp8_fixed", "fp8_e5m2"];
    let mut mixtures: Vec<_> = products.iter().map(|name| mixture(&[("*", name)])).collect();
    mixtures.extend(caches.iter().map(|name| mixture(&[("kv", name)])));
    mixtures.extend(caches[4..].iter().map(|name| mixture(&[("kv", name), ("queries", name)])));
    mixtures.extend(SUMS.iter().map(|name| mixture(&[("sums", name)])));
    mixtures
}

fn fixed_scales() -> impl Iterator<Item = Mixture> {
    let scale = |step: i32| 2_f64.powf(f64::from(step) / f64::from(SCALES_IN_AN_OCTAVE)) / 16.0;
    (0..SCALES_IN_AN_OCTAVE)
        .map(move |step| mixture(&[("kv", "fp8_fixed"), ("kv_scale", &format!("{:.5}", scale(step)))]))
}

/// The port's error beside a mixture's, as means over the rows: one row's huge values would
/// otherwise decide both alone.
struct Likeness {
    cosine: f64,
    /// The geometric mean of the port's error over the mixture's.
    size: f64,
    rows: f64,
    /// Of the cosine.
    standard_error: f64,
}

impl Likeness {
    fn of(actual: &Tensor, baseline: &Tensor, truth: &Tensor) -> Self {
        let width = RowErrors::row_width(truth);
        let (port, mixture) = (row_sums(actual, truth, width), row_sums(baseline, truth, width));
        let apart = row_sums(actual, baseline, width);
        let (mut cosines, mut squares, mut log_sizes, mut rows) = (0.0, 0.0, 0.0, 0.0);
        for ((port, mixture), apart) in port.iter().zip(&mixture).zip(&apart) {
            let (own, other) = (port.squared_error, mixture.squared_error);
            if own > 0.0 && other > 0.0 {
                let cosine = (own + other - apart.squared_error) / (2.0 * (own * other).sqrt());
                (cosines, squares) = (cosines + cosine, squares + cosine * cosine);
                log_sizes += (own / other).sqrt().ln();
                rows += 1.0;
            }
        }
        let cosine: f64 = cosines / rows;
        let standard_error = ((squares / rows - cosine * cosine).max(0.0) / (rows - 1.0)).sqrt();
        Self { cosine, size: f64::exp(log_sizes / rows), rows, standard_error }
    }

    fn is_close(&self) -> bool {
        let is_clear =
            self.cosine > (STANDARD_ERRORS * self.standard_error).max(CERTAIN_COSINE / self.rows.sqrt());
        is_clear || self.cosine > LEAST_COSINE.max(CERTAIN_COSINE / self.rows.sqrt())
    }
}

pub struct Fitting {
    /// A map's `[dtype]` table, on one line.
    pub table: String,
    /// Whether it explains the error so well that no fault need be looked for.
    pub is_certain: bool,
}

/// The stage under a mixture.
struct Trial {
    mixture: Mixture,
    likeness: Likeness,
    passes: bool,
    is_nearer: bool,
}

impl Trial {
    fn cuts(&self) -> bool {
        self.mixture.iter().any(|(_, value)| value.contains("_rz"))
    }

    fn explains(&self) -> bool {
        self.is_nearer
            && self.likeness.is_close()
            && (!self.cuts() || SIZES_WHEN_CUT.contains(&self.likeness.size))
    }
}

fn try_mixture(inquiry: &dyn Inquiry, judged: &Judged<'_>, mixture: Mixture) -> Result<Trial> {
    let (actual, stage) = (&judged.assessment.actual, judged.expected);
    let table: BTreeMap<_, _> = mixture.iter().map(|(key, value)| ((*key).into(), value.clone())).collect();
    let Dtypes { modules, cache, roundings } = Dtypes::parse(&table)?;
    let baseline = inquiry.baseline_under(&modules, cache, &roundings)?;
    let likeness = Likeness::of(actual, &baseline, &stage.truth);
    let is_bf16 =
        stage.dtype == Some(DType::Bf16) || mixture.iter().any(|(_, value)| value.starts_with("bf16"));
    // A 16-bit port shares roundings with any baseline, so there a mixture must also come nearer than none does.
    let distance = |tensor| Difference::of(actual, tensor, Tolerance::EXACT).relative();
    let is_nearer = match (&stage.noise, stage.dtype) {
        (Noise::Baseline(stated), Some(DType::Bf16 | DType::F16)) => distance(&baseline) < distance(stated),
        _ => true,
    };
    let rounded = Expected {
        noise: Noise::Baseline(baseline),
        dtype: Some(if is_bf16 { DType::Bf16 } else { DType::F16 }),
        is_quantised: roundings.quantises(),
        chained: None,
        ..stage.clone()
    };
    let passes = likeness.size > LEAST_SIZE && assess(actual, &rounded, None).report.status == Status::Pass;
    Ok(Trial { mixture, likeness, passes, is_nearer })
}

/// The usual mixture that explains the stage best, if any does.
pub fn fitting(inquiry: &dyn Inquiry, judged: &Judged<'_>, is_narrow: bool) -> Option<Fitting> {
    // A model may not run under some mixture, which is then not the port's.
    let passing = |mixture| try_mixture(inquiry, judged, mixture).ok().filter(|trial| trial.passes);
    let usual = (!is_narrow).then(in_16_bits).into_iter().flatten().chain(coarser());
    let mut trials: Vec<Trial> = usual.filter_map(passing).collect();
    let is_fp8_cache = |trial: &Trial| trial.mixture == mixture(&[("kv", "fp8")]);
    if trials.iter().any(is_fp8_cache)
        && !trials.iter().any(|trial| trial.is_nearer && trial.likeness.cosine > CERTAIN_COSINE / 2.0)
    {
        trials.extend(fixed_scales().filter_map(passing));
    }
    let close = trials.into_iter().filter(Trial::explains);
    let best = close
        .reduce(|best, trial| if trial.likeness.cosine > best.likeness.cosine { trial } else { best })?;
    let rules: Vec<_> = best.mixture.iter().map(|(key, value)| format!("{key:?} = {value:?}")).collect();
    Some(Fitting {
        table: format!("dtype = {{ {} }}", rules.join(", ")),
        is_certain: best.likeness.cosine > CERTAIN_COSINE && !best.cuts(),
    })
}
