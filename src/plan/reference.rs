//! What the judge needs from a reference: the live oracle, a golden, or a file.

use serde::{Deserialize, Serialize};

use super::weights::Steps;
use super::{Choices, Inquiry, Plan, RequestId, StageId};
use crate::error::Result;
use crate::tensor::{DType, Loader, Tensor};

/// `|actual - reference| <= atol + rtol * |reference|`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tolerance {
    pub atol: f64,
    pub rtol: f64,
}

impl Tolerance {
    pub const EXACT: Self = Self { atol: 0.0, rtol: 0.0 };
}

/// When a discrete choice, of a token or of an expert, may fall either way.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ChoiceLimits {
    /// The truth's margin is within this many of the baseline's largest errors in the scores.
    pub near_tie: f64,
    /// A port may apply a penalty in its own dtype. Scores this many of its gaps apart are then equal.
    pub tie_roundings: f64,
    /// A router's error is read from at least this many of a row's best scores.
    pub least_scores: usize,
    /// A stage that runs again keeps a choice up to this many near-ties from its own best.
    pub replay_reach: f64,
}

/// How a token that the port chose stands by the truth's scores.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct TokenMargin {
    /// Its place among the port's tokens.
    pub index: usize,
    pub token: u32,
    /// The truth's choice.
    pub best: u32,
    pub best_score: f64,
    /// By how much the port's token loses to that.
    pub shortfall: f64,
    /// The baseline's largest error in the scores.
    pub noise: f64,
    pub dtype: DType,
}

/// Which of a router's experts were given a token.
#[derive(Clone, Debug, Deserialize)]
pub struct ExpertUse {
    pub router: String,
    pub is_used: Vec<bool>,
}

/// What an honest implementation adds to a stage.
#[derive(Clone)]
pub enum Noise {
    /// The stage in the port's dtype, from the port's own input.
    Baseline(Tensor),
    /// What a baseline showed when a golden was recorded.
    Recorded { squared_row_errors: Vec<f64>, max_absolute: f64 },
    /// Nothing is known, so only a fixed tolerance can judge.
    Unknown,
}

/// The reference's side of one stage.
#[derive(Clone)]
pub struct Expected {
    pub stage: StageId,
    /// The stage in higher precision, from the port's own input.
    pub truth: Tensor,
    pub noise: Noise,
    /// The reference's own run, undisturbed.
    pub chained: Option<Tensor>,
    pub chained_truth: Option<Tensor>,
    pub unquantised: Option<Tensor>,
    /// One flag for each row that is padding. Those rows are zero in the tensors above.
    pub masked_rows: Option<Tensor>,
    /// The modules that ran since the last stage.
    pub span: Vec<String>,
    /// The coarsest dtype that the port computes the stage in.
    pub dtype: Option<DType>,
    /// Whether the port rounds some of the stage's activations to 8 bits or fewer.
    pub is_quantised: bool,
    /// Whether floats too must be equal, as those that an operation only moves must.
    pub is_exact: bool,
    /// Whether its floor follows the size of its operands, and so still judges where they cancel.
    pub may_cancel: bool,
    /// The most terms that a linear layer, a convolution or attention adds up in the stage.
    pub longest_sum: usize,
    /// Whether the stage may rest on a discrete choice, such as a router's.
    pub has_choices: bool,
    /// Of the routers that ran since the last stage.
    pub experts: Vec<ExpertUse>,
    /// For a trace's tokens, unless they were sampled.
    pub margins: Vec<TokenMargin>,
    /// Present where the truth can be read again, so that nobody need hold it.
    pub reload: Option<Loader>,
    /// Present where the stage is a quantised weight.
    pub steps: Option<Steps>,
}

impl Expected {
    pub fn new(stage: StageId, truth: Tensor, noise: Noise) -> Self {
        Self {
            stage,
            truth,
            noise,
            chained: None,
            chained_truth: None,
            unquantised: None,
            masked_rows: None,
            span: Vec::new(),
            dtype: None,
            is_quantised: false,
            is_exact: false,
            may_cancel: false,
            longest_sum: 0,
            has_choices: false,
            experts: Vec::new(),
            margins: Vec::new(),
            reload: None,
            steps: None,
        }
    }
}

pub struct Pair {
    pub truth: Tensor,
    pub baseline: Tensor,
}

/// What a port is judged against, for a list of cases.
pub trait Reference {
    /// One for each case.
    fn plans(&self) -> Result<Vec<Plan>>;
    fn open(&self, plan: &Plan, request: RequestId) -> Result<Box<dyn Expectations + '_>>;

    /// A cheaper reference for this case, whose truth is also its baseline. The port may be run twice then.
    fn by_fast_path(&self, _plan: &Plan) -> Option<Box<dyn Reference + '_>> {
        None
    }

    /// What it noticed while its cases were judged.
    fn notes(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// One request's stages, in order. Each is computed only when it is asked for.
pub trait Expectations {
    fn next(&mut self) -> Result<Option<Expected>>;

    /// The current stage under the choices that the port's tensor shows, if those are near-ties and
    /// not the truth's own.
    fn choose_as(&mut self, _tensor: &Tensor, _limits: ChoiceLimits) -> Result<(Choices, Option<Pair>)> {
        Ok((Choices::default(), None))
    }

    /// Fills in the current stage's chained runs, where the reference makes them only on demand.
    fn add_totals(&self, _expected: &mut Expected) -> Result<()> {
        Ok(())
    }

    /// The port's tensor for the current stage. A reference that cannot go on from it answers
    /// with the tensor that the port must go on from.
    fn supply(&mut self, _tensor: &Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// The port's next token. The answer is the token that both sides go on from.
    fn token(&mut self, token: u32) -> Result<u32> {
        Ok(token)
    }

    /// The current stage again, as if the port computed in f32.
    fn in_f32(&self) -> Result<Option<Pair>> {
        Ok(None)
    }

    /// Opens the current stage to questions, where the reference can be changed.
    fn inquire(&self, _tensor: &Tensor) -> Result<Option<Box<dyn Inquiry>>> {
        Ok(None)
    }
}
