//! The rule for discrete choices, such as a router's among experts.
//!
//! Where the truth's margin is within the baseline's error in the scores, either choice is right,
//! and the row is judged under the port's. A port may not need that far more often than the baseline.

use super::assess::Assessment;
use super::contract::CONTRACT;
use crate::error::Result;
use crate::plan::{Breach, Choices, Expectations, Expected, Noise};
use crate::tensor::Tensor;

/// Makes `expected` what the reference computes under the port's side of each near-tie.
pub fn settle(
    reference: &mut dyn Expectations,
    actual: &Tensor,
    expected: &mut Expected,
) -> Result<Option<Choices>> {
    if !expected.has_choices {
        return Ok(None);
    }
    let (choices, pair) = reference.choose_as(actual, CONTRACT.choices)?;
    if let Some(pair) = pair {
        expected.truth = pair.truth;
        expected.noise = Noise::Baseline(pair.baseline);
    }
    Ok((choices != Choices::default()).then_some(choices))
}

/// A case's choices so far. One decode step has too few to tell a rate by.
#[derive(Default)]
pub struct Tally(Choices);

impl Tally {
    pub fn judge(&mut self, choices: Choices, assessment: &mut Assessment) {
        assessment.report.choices = Some(choices);
        let total = &mut self.0;
        total.made += choices.made;
        total.flips += choices.flips;
        total.baseline_flips += choices.baseline_flips;
        if choices.flips == 0 || assessment.breach.is_some() {
            return;
        }
        let is_excessive = |counts: &Choices| counts.flips > CONTRACT.most_flips(counts.baseline_flips);
        let scopes = [(choices, ""), (*total, " so far")];
        if let Some((counts, scope)) = scopes.into_iter().find(|(counts, _)| is_excessive(counts)) {
            // Its values pass under any hypothesis that changes little, so none could be confirmed.
            assessment.is_own = false;
            assessment.fail(Breach::new(format!(
                "is routed otherwise than the reference in {} of {} choices{scope}, and rounding explains about {}. \
                 Each is a near-tie, so look for a small error in the router's scores.",
                counts.flips, counts.made, counts.baseline_flips
            )));
        }
    }

    pub fn note(&self, case: &str) -> Option<String> {
        let Choices { made, flips, baseline_flips } = self.0;
        (flips > 0).then(|| {
            format!(
                "{case}: {flips} of {made} routing choices were near-ties that the port decided the other way, and \
                 were judged under its choice; the baseline would flip {baseline_flips}"
            )
        })
    }
}
