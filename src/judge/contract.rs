//! The numeric contract: every limit that parity judges by. None belongs to a family, a layer or a
//! fixture. `docs/contract.md` gives the reasons and the evidence.
//!
//! Changing anything here changes [`VERSION`]; a test holds each version to its limits.

use crate::plan::served::ServerLimits;
use crate::plan::weights::WeightLimits;
use crate::plan::{CauseLimits, EndToEndLimits, HuntLimits, NoiseModel, ProbeSchedule};
use crate::plan::{ChoiceLimits, Expected, ShareLimits, Tolerance};
use crate::tensor::{DType, Tensor};

pub const VERSION: u32 = 3;

/// The multiples of the noise floor that an honest port stays within.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For the whole tensor, and for its typical row.
    pub whole: f64,
    pub worst_row: f64,
    /// For the part of the error that scales or shifts every row the same way.
    pub bias: f64,
    /// A relative floor above this would hide real faults, so the stage cannot be judged.
    pub highest_floor: f64,
}

/// What one StableHLO operation may add to an element, as a floor. All but the last three are in unit roundoffs.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct OperationLimits {
    /// For an operation that rounds once.
    rounding: f64,
    /// For a sum of `n` terms in any order: times `sqrt(n)` and the size of its partial sums.
    summation: f64,
    /// For an elementary function in f32, and in a narrower type.
    elementary: f64,
    elementary_half: f64,
    /// A module's results may rest on near-ties. To find them it is run with this many times each
    /// operation's floor as noise, at most this often.
    disturbance: f64,
    disturbed_runs: usize,
    /// With a larger share of an integer result decided otherwise at near-ties, it cannot be judged.
    most_near_ties: f64,
}

#[derive(Debug)]
pub struct Contract {
    f32: Limits,
    half: Limits,
    /// For stages whose activations are quantised. That error hardly depends on the order of a sum.
    quantised: Limits,
    /// For a file's weights, against the error of rounding the checkpoint's own to their format.
    weights: Limits,
    /// A quantiser that fits its scales by least squares shrinks a weight by about its squared
    /// relative error. The limit on a weight's bias grows by this many of its relative floors.
    shrinkage: f64,
    pub quantised_weights: WeightLimits,
    /// Rounding once leaves a relative error of about this many unit roundoffs.
    rounding: f64,
    /// A plain f32 loop over `n` terms leaves about this many times `sqrt(n)` unit roundoffs.
    summation: f64,
    /// No row's relative floor is below this share of the median row's: the baseline may be lucky.
    pub share_of_median: f64,
    /// Narrower rows are joined until they are this wide, since a few elements make no statistic.
    pub narrowest_row: usize,
    /// One element's error, in multiples of the largest that rounding leaves in its row or column.
    /// These are for f32, and for anything coarser.
    worst_element: [f64; 2],
    /// `--fast` does the full work for a stage that has used this share of some limit.
    pub near_limit: f64,
    pub choices: ChoiceLimits,
    /// A port may flip this many times as many near-ties as the baseline does, plus `spare_flips`.
    flip_factor: usize,
    spare_flips: usize,
    pub shares: ShareLimits,
    pub operations: OperationLimits,
    pub server: ServerLimits,
    pub hunt: HuntLimits,
    /// For `compare`, which has no floor: f64, f32, f16 and bf16.
    fixed: [f64; 4],
}

pub const CONTRACT: Contract = Contract {
    f32: Limits { whole: 8.0, worst_row: 32.0, bias: 4.0, highest_floor: 0.01 },
    half: Limits { whole: 1.75, worst_row: 8.0, bias: 0.75, highest_floor: 0.25 },
    quantised: Limits { whole: 1.25, worst_row: 4.0, bias: 0.5, highest_floor: 0.25 },
    weights: Limits { whole: 1.5, worst_row: 4.0, bias: 0.05, highest_floor: 0.5 },
    shrinkage: 1.25,
    quantised_weights: WeightLimits {
        steps: 1.5,
        codebook_steps: 2.5,
        share_of_super_block: 0.125,
        clipped_to: 0.5,
        given_up: 0.25,
        calibrated_error: 1.5,
        calibrated_steps: 2.0,
        fitting_rounds: 4,
    },
    rounding: 0.5,
    summation: 0.125,
    share_of_median: 0.5,
    narrowest_row: 16,
    worst_element: [32.0, 8.0],
    near_limit: 0.75,
    choices: ChoiceLimits { near_tie: 2.0, tie_roundings: 2.0, least_scores: 8, replay_reach: 2.0 },
    flip_factor: 4,
    spare_flips: 3,
    shares: SHARES,
    operations: OperationLimits {
        rounding: 0.5,
        summation: 0.35,
        elementary: 8.0,
        elementary_half: 1.0,
        disturbance: 6.0,
        disturbed_runs: 16,
        most_near_ties: 0.25,
    },
    server: ServerLimits {
        theta: 0.1,
        least_gain_f16: 0.005,
        least_ruled_out: 0.5,
        least_noise: 0.02,
        lowest_logprob: -80.0,
        spelling_lead: 4.0,
        router_tie: 4.0,
        format_reach: 2.5,
        least_bits: 8,
    },
    hunt: HuntLimits {
        draws: 4,
        repeats: 2,
        kept_tokens: 3,
        beyond_chance: 10.0,
        hang_seconds: 4.0,
        hang_factor: 20.0,
        first_call_seconds: 120.0,
        second_wait: 4.0,
    },
    fixed: [1e-9, 1e-4, 4e-3, 2e-2],
};

const SHARES: ShareLimits = ShareLimits {
    standard_errors: 6.0,
    misfit: 0.35,
    least_share: 0.5,
    suspicion: 0.6,
    least_gain_half: 1.5,
    least_gain_f32: 24.0,
    least_floors: 0.25,
    row_scatter: 0.5,
    stated_gain: 0.01,
    replay_drift: 0.01,
    clear_of_rounding: 5.0,
    lone_row: 1.3,
    schedule: ProbeSchedule { stages_per_run: 4, small_stage: 1 << 13, spare_runs: 8, stands_out: 1.6 },
    noise: NoiseModel {
        most_elements: 1 << 22,
        enough_channels: 4096,
        doubting_rows: 8,
        chance_cosine: 0.4,
        few_rows: 4,
        least_noise: 0.5,
    },
    end_to_end: EndToEndLimits {
        gain: 0.05,
        least_gain: 0.015,
        least_floors: 0.2,
        noise_passes: 4,
        later_noise_passes: 1,
        exact_runs: 4,
    },
    causes: CauseLimits {
        unexplained: 0.15,
        standard_errors: 3.0,
        habits_half: 0.1,
        habits_f32: 1.5,
        honest_half: 1.25,
        honest_f32: 4.0,
        same_floors: 0.02,
        same_sine: 0.005,
    },
};

impl Limits {
    /// A mean over few rows scatters as one row does, so its limit tends to the worst row's.
    pub fn over_rows(self, limit: f64, rows: f64) -> f64 {
        limit + (self.worst_row - limit) / rows.max(1.0).sqrt()
    }
}

impl Contract {
    pub fn limits(&self, dtype: DType) -> Limits {
        if dtype.is_float() && dtype.size() <= 2 { self.half } else { self.f32 }
    }

    /// `floor` is the whole stage's, relative to its size.
    pub fn limits_of(&self, stage: &Expected, dtype: DType, floor: f64) -> Limits {
        if stage.stage.holds.is_weight() {
            Limits { bias: self.weights.bias + self.shrinkage * floor.min(1.0), ..self.weights }
        } else if stage.is_quantised {
            self.quantised
        } else {
            self.limits(dtype)
        }
    }

    /// `None` for a weight, whose quantiser may give up single values on purpose.
    pub fn worst_element(&self, stage: &Expected, dtype: DType) -> Option<f64> {
        let is_coarse = stage.is_quantised || dtype.size() <= 2;
        (!stage.stage.holds.is_weight()).then_some(self.worst_element[usize::from(is_coarse)])
    }

    /// The squared relative error to allow an f32 sum of `terms` terms.
    pub fn plain_loop(&self, terms: usize) -> f64 {
        (self.summation * DType::F32.unit_roundoff()).powi(2) * terms as f64
    }

    /// The least squared error to allow a row of `width` elements whose squared norm is `energy`.
    pub fn least_noise(&self, dtype: DType, width: usize, energy: f64) -> f64 {
        let relative = (self.rounding * dtype.unit_roundoff()).powi(2) + self.plain_loop(width);
        // Below its smallest normal number, a dtype's gaps stop shrinking.
        let smallest_normal = match dtype {
            DType::F8E4M3 | DType::F8E4M3Fnuz => 2_f64.powi(-6),
            DType::F16 | DType::F8E5M2 | DType::F8E5M2Fnuz => 2_f64.powi(-14),
            _ => f64::from(f32::MIN_POSITIVE),
        };
        relative * (energy + width as f64 * smallest_normal.powi(2))
    }

    /// How many near-ties a port may decide the other way, where the baseline does so with
    /// `baseline_flips`. Both are small counts, and a port's noise may be above the baseline's.
    pub fn most_flips(&self, baseline_flips: usize) -> usize {
        self.flip_factor * (baseline_flips + self.spare_flips)
    }

    /// The default `rtol` where there is no floor.
    pub fn fixed_share(&self, dtype: DType) -> f64 {
        let at = [DType::F64, DType::F32, DType::F16, DType::Bf16].iter().position(|&float| float == dtype);
        match (at, dtype) {
            (Some(at), _) => self.fixed[at],
            // A block's scale is a power of two, and the next one is another scale.
            (None, DType::F8E8M0) => 0.0,
            // FP8 may be one of its few steps off.
            (None, _) => 2.0 * dtype.unit_roundoff(),
        }
    }

    /// `atol` is the same share of the reference's typical element, so that small values are not all equal.
    pub fn fixed_tolerance(&self, dtype: DType, reference: &Tensor) -> Tolerance {
        let share = self.fixed_share(dtype);
        Tolerance { atol: share * typical_magnitude(reference), rtol: share }
    }
}

/// The median size of the elements that are not zero. Neither outliers nor a mask's fill raise it.
fn typical_magnitude(tensor: &Tensor) -> f64 {
    const SAMPLED: usize = 1 << 10;
    // A step that shares no factor with the usual widths visits every channel.
    let step = (tensor.len() / SAMPLED) | 1;
    let sample = (0..tensor.len()).step_by(step).map(|at| tensor.at(at).abs());
    let mut sizes: Vec<f64> = sample.filter(|size| size.is_finite() && *size > 0.0).collect();
    let Some(largest) = sizes.iter().copied().reduce(f64::max) else { return 0.0 };
    let count = sizes.len();
    let mut ranked = |rank: usize| *sizes.select_nth_unstable_by(rank, f64::total_cmp).1;
    // For bell-shaped values the second term is the larger. It counts where most elements are masked.
    let typical = ranked((count - 1) / 2).min(100.0 * ranked(count / 100));
    let is_fill = typical == largest;
    if is_fill { typical.min(1.0) } else { typical }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A released line is never edited: new limits get a new version and a new line.
    const RELEASED: [(u32, &str); 3] =
        [(1, "f1df8893fa20d011"), (2, "94a5ee2473a66525"), (3, "7b690a64481545b0")];

    #[test]
    fn changing_a_limit_changes_the_version() {
        let dtypes = [DType::F32, DType::F16, DType::Bf16];
        // The formulas are limits too, so they are sampled.
        let samples = dtypes
            .map(|dtype| [CONTRACT.least_noise(dtype, 64, 1.0), CONTRACT.limits(dtype).over_rows(1.0, 9.0)]);
        let fingerprint = crate::files::digest::of(format!(
            "{CONTRACT:?}{:.6e}",
            samples.as_flattened().iter().product::<f64>()
        ));
        assert_eq!(RELEASED.last(), Some(&(VERSION, &fingerprint[..16])));
        assert!(RELEASED.is_sorted_by(|a, b| a.0 < b.0));
    }
}
