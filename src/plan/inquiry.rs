//! What can be asked of a reference that can be changed, while it stands at one stage.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{BelowFloor, Cause, Pair, Roundings};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

pub trait Inquiry {
    fn outline(&self) -> Result<Outline>;
    /// Tries some more hypotheses. All calls together take about `seconds` at most.
    fn search(&self, seconds: f64) -> Result<Searched>;
    /// The stage under one of the hypotheses that came nearest, unless it cannot be computed.
    fn evaluate(&self, finalist: usize) -> Result<Option<Pair>>;
    /// `passing` are the finalists against which the port meets the contract.
    fn conclude(&self, passing: &[usize]) -> Result<Conclusion>;
    /// The stage's baseline, if the port rounded in these places too.
    fn baseline_under(&self, cache_dtype: Option<DType>, roundings: &Roundings) -> Result<Tensor>;
    /// The stage's inputs and weights, as the reference holds them.
    fn materials(&self) -> Result<Vec<(String, Tensor)>>;
    /// The values inside the stage, if it is a block.
    fn parts(&self) -> Result<BTreeMap<String, Pair>>;
    /// For a stage that has passed: the tests for faults below the floor.
    fn shares(&self, limits: ShareLimits) -> Result<Shares>;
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
}

/// When a share shows a fault. A share is 0 for a port without the fault, and 1 for a port with it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ShareLimits {
    /// How many standard errors it must be from 0. To rule a fault out, it must be as far from 1.
    pub standard_errors: f64,
    /// How far it may be from 1 to show the fault, or from 0 to rule it out.
    pub misfit: f64,
    /// The smallest wrong gain on a module's output, in unit roundoffs of a 16-bit dtype.
    pub least_gain_half: f64,
    /// The same in f32, where the functions of a maths library differ by several roundoffs.
    pub least_gain_f32: f64,
}

#[derive(Deserialize)]
pub struct Shares {
    pub found: Option<FaintFault>,
    /// Whether a fault is suspected, and the reference has no truth to test it by.
    pub is_in_doubt: bool,
    pub tested: BelowFloor,
    /// The tests that could not be run.
    pub notes: Vec<String>,
}

#[derive(Deserialize)]
pub struct FaintFault {
    pub cause: Cause,
    pub share: f64,
    pub standard_error: f64,
}
