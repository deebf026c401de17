//! The stages that need no forward pass: a file's weights and settings, and a capture's identities.
//! They are judged before the model's stages are known, since a runtime may not even load a file
//! whose weights are wrong, and they are reported as the start of the run's first case.

use std::cell::{Cell, RefCell};

use crate::error::Result;
use crate::judge::{self, FixedLimit, Settings};
use crate::plan::weights::Unread;
use crate::plan::{Breach, Coverage, Event, Events, Identity, Port, Reference, StageReport, Tolerance};
use crate::ports::recorded::Recorded;
use crate::references::identities::Identities;
use crate::report::Reporter;

pub struct FirstStages<'a> {
    pub reporter: &'a Reporter,
    pub case: &'a str,
    keep_going: bool,
    /// Whether the first case has been announced, so that further stages are added to it.
    is_open: Cell<bool>,
    has_begun: Cell<bool>,
    /// What these stages leave open, which stays so whatever the model's stages cover.
    gaps: RefCell<Coverage>,
    unread: RefCell<Vec<StageReport>>,
    has_breach: Cell<bool>,
}

impl<'a> FirstStages<'a> {
    pub fn new(reporter: &'a Reporter, case: &'a str, keep_going: bool) -> Self {
        Self {
            reporter,
            case,
            keep_going,
            is_open: Cell::new(false),
            has_begun: Cell::new(false),
            gaps: RefCell::default(),
            unread: RefCell::default(),
            has_breach: Cell::new(false),
        }
    }

    /// `amend` sees every breach, also of a stage that the port lacks.
    pub fn judge(
        &self,
        port: &mut dyn Port,
        reference: &dyn Reference,
        settings: Settings<'_>,
        amend: &dyn Fn(&mut Breach),
    ) -> Result<()> {
        let events = KeptOpen { stages: self, amend };
        judge::judge(
            port,
            reference,
            Settings { finish_case: self.keep_going, events: &events, ..settings },
        )?;
        let mut gaps = self.gaps.borrow_mut();
        for request in reference.plans()?.into_iter().flat_map(|plan| plan.requests) {
            gaps.trusted.extend(request.gaps.trusted);
            gaps.uncovered.extend(request.gaps.uncovered);
        }
        self.is_open.set(true);
        Ok(())
    }

    /// Has the case begin with stages that are never run, so that it cannot pass.
    pub fn leave_unjudged(&self, unread: &[Unread]) {
        let stage = |unread: &Unread| StageReport {
            reason: Some(unread.reason.clone()),
            ..StageReport::not_run(&unread.stage())
        };
        self.unread.borrow_mut().extend(unread.iter().map(stage));
    }

    /// What was not read may be the true cause of any breach.
    fn withhold_cause(&self, breach: &mut Breach) {
        if let (Some(unread), Some(cause)) = (self.unread.borrow().first(), &mut breach.cause) {
            cause.confirmed = false;
            breach.pattern.push(format!("No cause is confirmed while {} is unread.", unread.name));
        }
    }

    pub fn judge_identities(&self, identities: &[Identity]) -> Result<()> {
        if identities.is_empty() {
            return Ok(());
        }
        let mut port = Recorded(|_| {
            Ok(identities.iter().map(|identity| (identity.name.clone(), identity.actual.clone())).collect())
        });
        let settings = Settings {
            fixed_limit: Some(FixedLimit { tolerance: Tolerance::EXACT, enforced: true }),
            ..Settings::plain(self)
        };
        let amend = |breach: &mut Breach| {
            breach.pattern = vec!["The capture's own other arrays say what it must be.".into()]
        };
        self.judge(&mut port, &Identities { identities, case: self.case }, settings, &amend)
    }

    /// Whether the run ends here.
    pub fn stops(&self) -> bool {
        self.has_breach.get() && !self.keep_going
    }

    pub fn end_case(&self) {
        self.reporter.send(Event::CaseEnded { case: 0, reason: Some("the run stopped before it".into()) });
    }
}

impl Events for FirstStages<'_> {
    fn send(&self, event: Event) {
        self.reporter.send(match event {
            Event::Planned(case) if self.is_open.replace(false) => {
                Event::PlanGrew { case: 0, stages: case.stages }
            }
            Event::Planned(mut case) if !self.has_begun.replace(true) => {
                case.stages.splice(..0, self.unread.borrow().iter().cloned());
                Event::Planned(case)
            }
            Event::Coverage(mut coverage) => {
                coverage.trusted.extend_from_slice(&self.gaps.borrow().trusted);
                coverage.uncovered.extend_from_slice(&self.gaps.borrow().uncovered);
                Event::Coverage(coverage)
            }
            Event::Breach(mut breach) => {
                self.withhold_cause(&mut breach);
                Event::Breach(breach)
            }
            other => other,
        });
    }
}

/// Leaves the case open when its last stage so far has been judged.
struct KeptOpen<'a> {
    stages: &'a FirstStages<'a>,
    amend: &'a dyn Fn(&mut Breach),
}

impl Events for KeptOpen<'_> {
    fn send(&self, mut event: Event) {
        if let Event::Breach(breach) = &mut event {
            self.stages.has_breach.set(true);
            (self.amend)(breach);
        }
        if !matches!(event, Event::CaseEnded { .. }) {
            self.stages.send(event);
        }
    }
}
