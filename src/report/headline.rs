//! The one line that says how a run ended.

use super::terminal::some;
use crate::plan::{Breach, BreachKind, Cause, Report, Status, Verdict};

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Report {
    /// The outcome, and how much of the model it speaks for.
    pub fn headline(&self) -> String {
        format!("{} [{}]", self.outcome(), self.reach())
    }

    /// As in "14 stages; 34 modules not covered".
    pub fn reach(&self) -> String {
        let (uncovered, trusted) = (&self.coverage.uncovered, &self.coverage.trusted);
        let mut parts = vec![counted(self.count(Status::Pass) + self.count(Status::Fail), "stage")];
        if !uncovered.is_empty() {
            parts.push(format!("{} not covered", counted(uncovered.len(), "module")));
        }
        if !trusted.is_empty() {
            parts.push(format!("taken on trust: {}", some(trusted, 6)));
        }
        parts.join("; ")
    }

    /// The outcome in a sentence or two.
    fn outcome(&self) -> String {
        let (passed, skipped) = (self.count(Status::Pass), self.count(Status::NotRun));
        let cases =
            if self.cases.len() == 1 { "1 case".to_owned() } else { format!("{} cases", self.cases.len()) };
        let coarse = if self.coverage.coarse {
            " The trace is coarse: a 16-bit stage that spans several blocks can hide a fault."
        } else {
            ""
        };
        let first_reason = self
            .stages()
            .find(|stage| stage.status == Status::NotRun)
            .and_then(|stage| Some((&stage.name, stage.reason.as_ref()?)));
        match (&self.first_breach, self.verdict, &self.error, first_reason) {
            (Some(breach), ..) => breach.headline(),
            (None, Verdict::Pass, ..) => format!("All {passed} stages of {cases} passed.{coarse}"),
            (None, _, Some(error), _) => {
                format!("{passed} stages passed and {skipped} were not run: {error}")
            }
            (None, _, None, Some((stage, reason))) => format!(
                "{passed} stages passed and {skipped} were not judged. The first is {stage}: {reason}."
            ),
            (None, _, None, None) if self.require_coverage && !self.coverage.uncovered.is_empty() => format!(
                "{passed} stages passed, but --require-coverage is given and nothing checks {}.",
                some(&self.coverage.uncovered, 3)
            ),
            (None, _, None, None) => format!("{passed} stages passed and {skipped} were not run."),
        }
    }
}

impl Breach {
    pub fn headline(&self) -> String {
        let cause = match (&self.cause, self.kind) {
            (Some(Cause { detail, confirmed: true, .. }), _) => format!(" Cause (confirmed): {detail}."),
            (Some(Cause { detail, .. }), _) => {
                format!(" No cause was confirmed, since several fit. The nearest: {detail}.")
            }
            (None, Some(BreachKind::Precision)) => {
                " It is a breach of precision: in f32 the same stage passes.".into()
            }
            (None, _) if self.hypotheses_tried > 0 => {
                format!(" No cause was confirmed ({} hypotheses tried).", self.hypotheses_tried)
            }
            (None, _) => String::new(),
        };
        format!("{} {}{cause}", self.stage, self.message)
    }
}
