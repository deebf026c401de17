//! The one line that says how a run ended.

use std::collections::HashMap;

use crate::plan::{Breach, BreachKind, Cause, Num, Outcome, Report, StageReport, Status, Verdict};

/// Beyond this many names, a verdict line gives their number.
const NAMED_IN_A_LINE: usize = 12;

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn named_or_counted(names: &[String], noun: &str) -> String {
    if names.len() <= NAMED_IN_A_LINE { names.join(", ") } else { counted(names.len(), noun) }
}

/// The measure of a stage that is nearest to its limit, or furthest over it.
pub struct Deciding<'s> {
    pub statistic: &'s str,
    /// Of its limit: a stage fails above 1.
    pub share: Num,
}

impl Deciding<'_> {
    pub fn text(&self) -> String {
        self.share.multiple()
    }
}

impl StageReport {
    /// `None` where no number decides: the stage is exact, was not judged, or failed by its shape.
    pub fn deciding(&self) -> Option<Deciding<'_>> {
        let by_floor = self.tightest().map(|worst| Deciding {
            statistic: &worst.name,
            share: Num((worst.ratio.0 / worst.limit).abs()),
        });
        let by_tolerance = self.detail.as_ref().and_then(|detail| {
            let statistic = if detail.is_sampled { "worst sampled element" } else { "worst element" };
            Some(Deciding { statistic, share: detail.share_of_tolerance? })
        });
        by_tolerance.or(by_floor).filter(|deciding| match self.status {
            Status::Pass => true,
            Status::Fail => deciding.share.0 > 1.0 && deciding.share.0.is_finite(),
            Status::NotRun => false,
        })
    }
}

/// A breach, with the stage that it is of.
pub struct Breached<'r> {
    pub breach: &'r Breach,
    pub stage: &'r StageReport,
}

impl Breached<'_> {
    pub fn headline(&self) -> String {
        let breach = self.breach;
        let finding = match &breach.cause {
            Some(Cause { detail, confirmed: true, .. }) => {
                format!("is wrong. Cause (confirmed): {detail}. It {}", breach.message)
            }
            _ => match &breach.whereabouts {
                Some(place) => format!("is wrong. Where: {place}. It {}", breach.message),
                None => breach.message.clone(),
            },
        };
        let search = match (&breach.cause, breach.kind) {
            (Some(Cause { confirmed: true, .. }), _) => String::new(),
            (Some(Cause { detail, .. }), _) => {
                format!(" No cause was confirmed. The nearest: {detail}.")
            }
            (None, Some(BreachKind::Precision)) if breach.mixture.is_some() => {
                let mixture = breach.mixture.as_deref().unwrap_or_default();
                format!(
                    " It is a breach of precision. It passes with this line in a --map file: `{mixture}`."
                )
            }
            (None, Some(BreachKind::Precision)) => {
                " It is a breach of precision: in f32 the same stage passes.".into()
            }
            (None, _) if breach.hypotheses_tried > 0 && breach.whereabouts.is_none() => {
                let noun = if breach.hypotheses_tried == 1 { "hypothesis" } else { "hypotheses" };
                format!(" No cause was confirmed ({} {noun} tried).", breach.hypotheses_tried)
            }
            (None, _) => String::new(),
        };
        let known = self.stage.known.as_ref().map(|reason| format!(" Known: {reason}")).unwrap_or_default();
        let trigger =
            breach.trigger.as_ref().map(|trigger| format!(" The port {trigger}.")).unwrap_or_default();
        let own =
            self.stage.dump_name.as_ref().map(|name| format!(" (`{name}` in the dump)")).unwrap_or_default();
        format!("{}{own} {finding}{search}{trigger}{known}", breach.stage)
    }
}

impl Report {
    /// How the run stands: in its gate if it has one, and otherwise by its own verdict.
    pub fn state(&self) -> Outcome {
        match (&self.standing, self.verdict) {
            (Some(standing), _) => standing.outcome,
            (None, Verdict::Pass) => Outcome::Pass,
            (None, Verdict::Fail) => Outcome::Fail,
            (None, Verdict::Incomplete) => Outcome::Incomplete,
        }
    }

    /// Every breach in the order found, but with the known ones last.
    pub fn breached(&self) -> Vec<Breached<'_>> {
        let mut failed = HashMap::new();
        for case in &self.cases {
            let stages = case.stages.iter().filter(|stage| stage.status == Status::Fail);
            failed.extend(stages.map(|stage| ((&case.name, &stage.name), stage)));
        }
        let mut breached: Vec<_> = self
            .breaches()
            .filter_map(|breach| {
                Some(Breached { breach, stage: failed.get(&(&breach.case, &breach.stage))? })
            })
            .collect();
        breached.sort_by_key(|breached| breached.stage.known.is_some());
        breached
    }

    /// The finding, and how much of the model it speaks for.
    pub fn headline(&self) -> String {
        format!("{} [{}]", self.finding(), self.reach())
    }

    /// As in "14 stages; 34 modules not covered".
    pub fn reach(&self) -> String {
        let (uncovered, trusted) = (&self.coverage.uncovered, &self.coverage.trusted);
        let mut parts = vec![counted(self.count(Status::Pass) + self.count(Status::Fail), "stage")];
        if self.is_partial() {
            parts.insert(0, "partial".into());
        }
        if !uncovered.is_empty() {
            parts.push(format!("{} not covered", counted(uncovered.len(), "module")));
        }
        if !trusted.is_empty() {
            parts.push(format!("taken on trust: {}", named_or_counted(trusted, "input")));
        }
        parts.join("; ")
    }

    /// How the run ended, in a sentence or two.
    pub fn finding(&self) -> String {
        if let Some(headline) = self.standing.as_ref().and_then(|standing| standing.headline.as_ref()) {
            return headline.clone();
        }
        match (self.breached().first(), &self.error) {
            (Some(breached), _) if self.interrupted => {
                format!("The run was interrupted after a breach: {}", breached.headline())
            }
            (Some(breached), Some(error)) => format!("{} Then the run ended: {error}", breached.headline()),
            (Some(breached), None) => breached.headline(),
            (None, _) => self.finding_without_a_breach(),
        }
    }

    fn finding_without_a_breach(&self) -> String {
        let passed = counted(self.count(Status::Pass), "stage");
        let skipped = match self.count(Status::NotRun) {
            1 => "1 was".to_owned(),
            count => format!("{count} were"),
        };
        let coarse = if self.coverage.coarse {
            " The trace is coarse: a 16-bit stage that spans several blocks can hide a fault."
        } else {
            ""
        };
        let first_reason = self
            .stages()
            .find(|stage| stage.status == Status::NotRun)
            .and_then(|stage| Some((&stage.name, stage.reason.as_ref()?)));
        match (self.verdict, &self.error, first_reason) {
            (Verdict::Pass, ..) if self.hunt.is_some() => {
                self.hunt.iter().map(|hunt| hunt.clean_finding()).collect()
            }
            (_, Some(error), _) if self.hunt.is_some() => self
                .hunt
                .iter()
                .map(|hunt| format!("No fault was found in {}, and then {error}", hunt.extent()))
                .collect(),
            (Verdict::Pass, ..) => {
                let partial = self.why_partial().map(|why| format!(" The verdict is partial: {why}."));
                let cases = counted(self.cases.len(), "case");
                let all = if self.count(Status::Pass) == 1 { "The" } else { "All" };
                format!("{all} {passed} of {cases} passed.{}{coarse}", partial.unwrap_or_default())
            }
            (_, Some(error), _) => format!("{passed} passed and {skipped} not run: {error}"),
            (_, None, Some((stage, reason))) => {
                format!("{passed} passed and {skipped} not judged. The first is {stage}: {reason}.")
            }
            (_, None, None) => match self.coverage_shortfall() {
                Some(shortfall) => format!("{passed} passed, but {shortfall}"),
                None => format!("{passed} passed and {skipped} not run."),
            },
        }
    }

    fn why_partial(&self) -> Option<String> {
        match (&self.own_captures[..], &self.coverage.missing_outputs[..]) {
            ([], []) => None,
            ([], outputs) => {
                Some(format!("the trace does not reach {}", named_or_counted(outputs, "output")))
            }
            (_, _) if self.cases.len() == 1 => {
                Some("the trace is parity's own capture, and no port's".into())
            }
            (cases, _) => {
                Some(format!("parity's own capture, and no port, wrote {}", named_or_counted(cases, "trace")))
            }
        }
    }

    /// Why stages that all passed make no pass, and what to do. It follows "but".
    pub fn coverage_shortfall(&self) -> Option<String> {
        let (uncovered, unexercised) = (&self.coverage.uncovered, &self.coverage.unexercised_config);
        match self.why_partial().filter(|_| !self.partial) {
            Some(why) if self.own_captures.is_empty() => {
                Some(format!("{why}. Record that too, or give --partial to judge a part on purpose."))
            }
            Some(why) => Some(format!("{why}. Feed its inputs to your port, and judge what that dumps.")),
            None if !self.require_coverage => None,
            None if !uncovered.is_empty() => Some(format!(
                "--require-coverage is given and nothing checks {}.",
                named_or_counted(uncovered, "module")
            )),
            None if !unexercised.is_empty() => Some(format!(
                "--require-coverage is given and the input does not exercise {}. `parity capture --suite` writes \
                 inputs that do.",
                unexercised.join("; ")
            )),
            None => None,
        }
    }
}
