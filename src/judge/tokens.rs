//! The rule for tokens: the argmax of the port's own logits, and the truth's unless it is a near-tie.

use super::assess::Assessment;
use super::contract::CONTRACT;
use super::metrics::Difference;
use crate::plan::Tolerance;
use crate::plan::{Breach, Num, StageId, StageReport, Status, TokenMargin, TokenStep};
use crate::plan::{Expected, Noise};
use crate::tensor::{DType, Tensor};

/// The lowest id wins a tie.
pub fn argmax(logits: &[f64]) -> u32 {
    (0..logits.len())
        .rev()
        .filter(|&id| !logits[id].is_nan())
        .max_by(|&a, &b| logits[a].partial_cmp(&logits[b]).unwrap_or(std::cmp::Ordering::Equal))
        .unwrap_or(0) as u32
}

/// Why the token is wrong, if it loses to the truth's by more than a near-tie.
fn objection(margin: &TokenMargin) -> Option<String> {
    let TokenMargin { index, token, best, shortfall, .. } = *margin;
    let rounding = CONTRACT.least_noise(margin.dtype, 1, margin.best_score.powi(2)).sqrt();
    let allowed = CONTRACT.choices.near_tie * margin.noise.max(rounding);
    let is_near_tie = shortfall <= allowed;
    (!is_near_tie).then(|| {
        format!(
            "has token {token} at index {index}, where the reference prefers {best} by {shortfall:.2e}; a near-tie is {allowed:.2e} at most."
        )
    })
}

/// Fails a trace's tokens that follow the port's own logits, and are not the truth's.
pub fn hold_to_truth(margins: &[TokenMargin], assessment: &mut Assessment) {
    let mut wrong = margins.iter().filter_map(|margin| Some((margin, objection(margin)?)));
    let Some((first, problem)) = wrong.next().filter(|_| assessment.report.status == Status::Pass) else {
        return;
    };
    // The fault is in logits that passed, so no rule of choosing can be its cause.
    assessment.is_own = false;
    assessment.fail(Breach {
        flat_index: Some(first.index),
        coordinates: assessment.actual.coordinates(first.index),
        actual: Some(Num(first.token.into())),
        reference: Some(Num(first.best.into())),
        mismatches: Some(1 + wrong.count()),
        elements: Some(assessment.actual.len()),
        ..Breach::new(problem)
    });
}

/// One step's logits, kept until the port says which token it took.
pub struct Logits {
    own_best: u32,
    truth: Vec<f64>,
    chained_best: Option<u32>,
    noise: f64,
    dtype: DType,
    passed: bool,
}

impl Logits {
    pub fn new(actual: &Tensor, expected: &Expected, passed: bool) -> Self {
        let truth = expected.truth.to_f64();
        let noise = match &expected.noise {
            Noise::Baseline(baseline) => {
                Difference::of(baseline, &expected.truth, Tolerance::EXACT).max_absolute
            }
            Noise::Recorded { max_absolute, .. } => *max_absolute,
            Noise::Unknown => 0.0,
        };
        let chained_best = expected.chained.as_ref().map(|chained| argmax(&chained.to_f64()));
        Self {
            own_best: argmax(&actual.to_f64()),
            truth,
            chained_best,
            noise,
            dtype: expected.dtype.unwrap_or(DType::F32),
            passed,
        }
    }
}

#[derive(Default)]
pub struct Tokens {
    pub steps: Vec<TokenStep>,
    /// What both sides went on from. Only a golden makes these differ from the port's choices.
    pub followed: Vec<u32>,
    problem: Option<(usize, String)>,
    inherited: bool,
}

impl Tokens {
    pub fn add(&mut self, logits: Logits, token: u32) {
        let (truth, at) = (&logits.truth, self.steps.len());
        let reference = argmax(truth);
        let runner_up = truth
            .iter()
            .enumerate()
            .filter(|(id, _)| *id != reference as usize)
            .map(|(_, &logit)| logit)
            .fold(f64::NEG_INFINITY, f64::max);
        let best_score = truth[reference as usize];
        let shortfall = best_score - truth.get(token as usize).copied().unwrap_or(f64::NEG_INFINITY);
        let Logits { noise, dtype, .. } = logits;
        let objection = objection(&TokenMargin {
            index: at,
            token,
            best: reference,
            best_score,
            shortfall,
            noise,
            dtype,
        });
        let near_tie = token != reference && objection.is_none();
        let problem = if token != logits.own_best {
            Some(format!(
                "has token {token} at step {at}, where the argmax of the port's own logits is {}.",
                logits.own_best
            ))
        } else {
            objection.filter(|_| logits.passed && token != reference)
        };
        self.problem = self.problem.take().or(problem.map(|problem| (at, problem)));
        self.inherited |= !logits.passed;
        let margin = Num(best_score - runner_up);
        self.steps.push(TokenStep {
            token,
            reference,
            chained: logits.chained_best,
            margin,
            near_tie,
            text: String::new(),
            reference_text: String::new(),
        });
    }

    /// `listed` is what the port says that it produced. `may_end` allows it to stop without an end token.
    pub fn verdict(
        &self,
        stage: &StageId,
        listed: &[u32],
        end_tokens: &[u32],
        may_end: bool,
    ) -> (StageReport, Option<Breach>) {
        let mut report = StageReport::not_run(stage);
        let last = listed.len().saturating_sub(1);
        let ended = listed.iter().position(|token| end_tokens.contains(token));
        let problem = self.problem.clone().or_else(|| match ended {
            _ if listed != self.followed || listed.is_empty() => {
                Some((0, format!("lists {listed:?}, and the steps chose {:?}.", self.followed)))
            }
            Some(at) if at < last => Some((at, format!("goes on after the end token at step {at}."))),
            None if !may_end => Some((last, "stops before an end token or the limit.".to_owned())),
            _ => None,
        });
        let Some((at, problem)) = problem else {
            let ties = self.steps.iter().filter(|step| step.near_tie).count();
            let tied =
                (ties > 0).then(|| format!("{ties} of {} tokens differ as near-ties", self.steps.len()));
            // Wrong logits are their own stage's breach. Choosing rightly from them is all that is left.
            let inherited = self.inherited.then(|| "chosen rightly from logits that did not pass".to_owned());
            (report.status, report.reason) = (Status::Pass, inherited.or(tied));
            let share = |differing: usize| Some(Num(differing as f64 / self.steps.len() as f64));
            let is_apart = |step: &&TokenStep| step.chained.is_some_and(|chained| chained != step.token);
            let apart = self.steps.iter().filter(is_apart).count();
            (report.own_error, report.noise_floor, report.total_error) =
                (share(ties), Some(Num(0.0)), share(apart));
            return (report, None);
        };
        let step = self.steps.get(at);
        let breach = Breach {
            flat_index: Some(at),
            coordinates: vec![at],
            actual: step.map(|step| Num(step.token.into())),
            reference: step.map(|step| Num(step.reference.into())),
            mismatches: Some(self.steps.iter().filter(|step| step.token != step.reference).count().max(1)),
            elements: Some(listed.len()),
            ..Breach::new(problem)
        };
        (report.status, report.reason) = (Status::Fail, Some(breach.message.clone()));
        (report, Some(breach))
    }
}
