//! What can be asked of a reference that can be changed, while it stands at one stage.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{BelowFloor, Cause, FittedPlace, Pair, Roundings};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

pub trait Inquiry {
    fn outline(&self) -> Result<Outline>;
    /// Tries some more hypotheses. All calls together take about `seconds` at most.
    fn search(&self, seconds: f64, limits: ShareLimits) -> Result<Searched>;
    /// The stage under one of the hypotheses that came nearest, unless it cannot be computed.
    fn evaluate(&self, finalist: usize) -> Result<Option<Pair>>;
    /// `passing` are the finalists against which the port meets the contract. Under `too_noisy`
    /// the floor is too high to tell.
    fn conclude(&self, passing: &[usize], too_noisy: &[usize]) -> Result<Conclusion>;
    /// The stage's baseline, if the port rounded in these places too.
    fn baseline_under(
        &self,
        modules: &[(String, DType)],
        cache_dtype: Option<DType>,
        roundings: &Roundings,
    ) -> Result<Tensor>;
    /// The stage's inputs and weights, as the reference holds them.
    fn materials(&self) -> Result<Vec<(String, Tensor)>>;
    /// The values inside the stage, if it is a block.
    fn parts(&self) -> Result<BTreeMap<String, Pair>>;
    /// For a stage that has passed: the tests for faults below the floor. `modules` are those that it
    /// answers for, in a trace that is coarse.
    fn shares(&self, limits: ShareLimits, modules: &[String]) -> Result<Shares>;
}

#[derive(Deserialize)]
pub struct Outline {
    pub dump_next: Vec<String>,
    pub heads: Option<usize>,
}

#[derive(Deserialize)]
pub struct Hypothesis {
    pub name: String,
    pub detail: String,
}

#[derive(Deserialize)]
pub struct Searched {
    pub tried: usize,
    /// The name of the latest hypothesis, or `None` once the search has ended.
    pub trying: Option<String>,
    /// At the end, the hypotheses that came nearest.
    pub finalists: Vec<Hypothesis>,
}

#[derive(Deserialize)]
pub struct Conclusion {
    pub cause: Option<Cause>,
    /// The finalists that explain the error.
    pub holding: Vec<usize>,
    /// What kept the search from being whole.
    pub notes: Vec<String>,
    pub failures: Vec<String>,
    pub equivalents: Vec<String>,
    pub place: Option<FittedPlace>,
}

/// When a share shows a fault. A share is 0 for a port without the fault, and 1 for a port with it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ShareLimits {
    /// How many standard errors it must be from 0. To rule a fault out, it must be as far from 1.
    pub standard_errors: f64,
    /// How far it may be from 1 to show the fault, or from 0 to rule it out.
    pub misfit: f64,
    /// How far it must be from 0, and from the baseline's own share.
    pub least_share: f64,
    /// A cheap first look pays for the exact test at this part of that test's limits.
    pub suspicion: f64,
    /// The smallest wrong gain on a module's output, in unit roundoffs of a 16-bit dtype.
    pub least_gain_half: f64,
    /// The same in f32, where the functions of a maths library differ by several roundoffs.
    pub least_gain_f32: f64,
    /// A wrong gain must also move the stage by this many floors.
    pub least_floors: f64,
    /// In one honest row, a gain may stray by this part of the smallest wrong one.
    pub row_scatter: f64,
    /// The wrong gain that a passing report speaks of.
    pub stated_gain: f64,
    /// A replay with nothing changed may be this many floors from the truth.
    pub replay_drift: f64,
    /// `--fast` takes a fault's direction from f32 if that is this many times the port's error.
    pub clear_of_rounding: f64,
    /// In one decode step, a fault of the cache shows if it is this many times the error that it leaves.
    pub lone_row: f64,
    pub schedule: ProbeSchedule,
    pub noise: NoiseModel,
    pub end_to_end: EndToEndLimits,
    pub causes: CauseLimits,
}

/// Which stages are tested for the faults that cost a run of their block.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ProbeSchedule {
    /// After the first layer of its kind, one stage in this many.
    pub stages_per_run: usize,
    /// A trace's stages with fewer elements cost next to nothing, and get `spare_runs` more.
    pub small_stage: usize,
    pub spare_runs: usize,
    /// A decode step with this many times the error of the steps before it is tested for faults of its cache.
    pub stands_out: f64,
}

/// How rounding is taken to scatter, which gives a share its standard error.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct NoiseModel {
    /// A larger stage is measured on every second row, or every third.
    pub most_elements: usize,
    /// One that spans several blocks keeps its rows, and is thinned to no fewer channels than this.
    pub enough_channels: usize,
    /// A channel's noise is taken as ordinary until this many rows say otherwise.
    pub doubting_rows: usize,
    /// Within one row, rounding has few sources: it can lie along any direction with this cosine.
    pub chance_cosine: f64,
    /// With this many rows, their own scatter starts to show that.
    pub few_rows: usize,
    /// An honest error is at least this large in each element, in units of that element's noise.
    pub least_noise: f64,
}

/// For a 16-bit stage that spans several blocks.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct EndToEndLimits {
    /// A pass must rule out this wrong gain on each branch of each block.
    pub gain: f64,
    /// As in [`ShareLimits`]. Every honest habit of the span leaks into each branch's share.
    pub least_gain: f64,
    pub least_floors: f64,
    /// The backward passes of noise that size the faults, in a first step and in each later one.
    pub noise_passes: usize,
    pub later_noise_passes: usize,
    /// How many suspects of a stage get a run of their own, and how many branches that are in doubt.
    pub exact_runs: usize,
}

/// When a cause is confirmed.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CauseLimits {
    /// It must remove all but this part of the squared error that rounding does not account for.
    pub unexplained: f64,
    /// One explanation beats another when the port is this many standard errors nearer to it.
    pub standard_errors: f64,
    /// Explanations within this many floors of each other may differ by an honest port's habits.
    pub habits_half: f64,
    pub habits_f32: f64,
    /// An error of this many floors may be an honest port's.
    pub honest_half: f64,
    pub honest_f32: f64,
    /// Nearer than this many floors, two explanations are one function.
    pub same_floors: f64,
    /// So they are if one has a fitted number, and the sine of the angle between them is below this.
    pub same_sine: f64,
}

#[derive(Deserialize)]
pub struct Shares {
    pub found: Option<BelowFloorFault>,
    /// Whether a fault is suspected, and the reference has no truth to test it by.
    pub is_in_doubt: bool,
    pub tested: BelowFloor,
    /// Why the tests could not be run.
    pub failure: Option<String>,
    /// The stage's blocks in which the steps so far cannot rule out a wrong gain.
    pub open: Vec<OpenBlock>,
}

#[derive(Deserialize)]
pub struct BelowFloorFault {
    /// Only the search for a cause can confirm it.
    pub suspect: Hypothesis,
    pub share: f64,
    pub standard_error: f64,
}

#[derive(Deserialize)]
pub struct OpenBlock {
    pub block: String,
    /// Its branch that is least well tested.
    pub branch: String,
    /// The rows of output so far, and about how many would do, if any number would.
    pub rows: usize,
    pub rows_needed: Option<usize>,
}
