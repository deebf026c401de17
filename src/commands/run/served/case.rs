//! Judges and explains one case of a server.

use std::cell::Cell;

use super::precision::Precision;
use super::sides::{Against, Given, logprobs};
use super::state::{Progress, ServedRun};
use crate::diagnosis::Diagnosis;
use crate::error::Result;
use crate::judge::{self, Judged, Settings};
use crate::plan::{Breach, BreachKind, CaseReport, Event, Events, Holds, PlannedStage, Role, Status};
use crate::references::oracle::{Replies, ServedCase};

/// Notes how a case goes.
struct Watched<'a> {
    events: &'a dyn Events,
    has_logprobs: bool,
    has_breach: Cell<bool>,
    have_logprobs_passed: Cell<bool>,
}

impl Events for Watched<'_> {
    fn send(&self, mut event: Event) {
        match &mut event {
            Event::Breach(_) => self.has_breach.set(true),
            Event::Stage { report, .. } if report.id == logprobs() => {
                self.have_logprobs_passed.set(report.status == Status::Pass)
            }
            Event::CaseEnded { reason: reason @ None, .. } if !self.has_logprobs => *reason = Some(
                "the server gave no logprobs that name their tokens. Its greedy tokens show no breach, but \
                     most faults leave those as they are. Switch its logprobs on"
                    .into(),
            ),
            // The run's own comes at its end.
            Event::Coverage(_) => return,
            _ => {}
        }
        self.events.send(event);
    }
}

impl ServedRun<'_> {
    pub(super) fn leave_unjudged(&self, case: &ServedCase, reason: &str, progress: &mut Progress) {
        let plan = progress.plan(case, vec![PlannedStage::alone(logprobs())]);
        self.events.send(Event::Planned(CaseReport::planned(&plan)));
        self.events.send(Event::CaseEnded { case: plan.case, reason: Some(reason.into()) });
    }

    pub(super) fn judge_case(
        &self,
        case: &ServedCase,
        replies: &Replies,
        precision: &mut Precision,
        progress: &mut Progress,
    ) -> Result<()> {
        let (args, reporter, given) = (self.args, self.reporter, Given::of(replies)?);
        let own_logprobs = given.logprobs();
        let is_measured =
            own_logprobs.map_or(Ok(false), |actual| precision.measure(replies, actual, reporter))?;
        let reference =
            Against { replies, plan: progress.plan(case, given.stages()), arithmetic: precision.judged_as() };

        let events = Watched {
            events: &self.events,
            has_logprobs: own_logprobs.is_some(),
            has_breach: Cell::new(false),
            have_logprobs_passed: Cell::new(false),
        };
        let explain = |judged: &Judged<'_>, breach: &mut Breach| {
            // The breach stands whatever becomes of the search for its cause.
            if let Err(error) = self.explain(replies, precision, judged, breach) {
                breach.pattern.push(format!("The diagnosis was cut short: {error}"));
            }
            Ok(())
        };
        let settings = Settings {
            below_floor: true,
            explain: (!args.no_diagnosis && !progress.has_breach).then_some(&explain),
            events: &events,
            ..args.verdict.settings(reporter)
        };
        judge::judge(&mut given.port(), &reference, settings)?;
        progress.has_breach |= events.has_breach.get();
        if events.have_logprobs_passed.get() {
            progress.last_scored = Some(reference.plan.case);
        } else if is_measured {
            precision.doubt();
        }
        Ok(())
    }

    fn explain(
        &self,
        replies: &Replies,
        precision: &Precision,
        judged: &Judged<'_>,
        breach: &mut Breach,
    ) -> Result<()> {
        if matches!(judged.output.id.holds, Holds::Named { role: Role::Input, .. }) {
            (breach.kind, breach.cause) = (Some(BreachKind::Function), replies.explain_prompt()?);
            return Ok(());
        }
        if judged.output.id != logprobs() || !judged.assessment.is_own {
            return Ok(());
        }
        let located = replies.locate()?;
        breach.pattern = located.sentences;
        if let Some(inquiry) = judged.expectations.inquire(&judged.assessment.actual)? {
            let (folder, seconds) = (&self.reporter.folder, self.args.diagnosis_seconds);
            Diagnosis { folder, events: self.reporter, seconds }.find_cause(&*inquiry, judged, breach)?;
        }
        if !breach.cause.as_ref().is_some_and(|cause| cause.confirmed) {
            breach.cause = located.suspect.or(breach.cause.take());
        }
        precision.explain(breach);
        Ok(())
    }
}
