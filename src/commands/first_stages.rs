//! The stages that need no forward pass: a file's weights and settings, and a capture's identities.
//! They are judged before the model's stages are known, since a runtime may not even load a file
//! whose weights are wrong, and they are reported as the start of the run's first case.

use std::cell::{Cell, RefCell};

use crate::error::Result;
use crate::judge::{self, FixedLimit, Settings};
use crate::plan::{Breach, Coverage, Event, Events, Identity, Port, Reference, Tolerance};
use crate::ports::recorded::Recorded;
use crate::references::identities::Identities;
use crate::report::Reporter;

pub struct FirstStages<'a> {
    pub reporter: &'a Reporter,
    pub case: &'a str,
    keep_going: bool,
    /// Whether the first case has been announced, so that further stages are added to it.
    is_open: Cell<bool>,
    trusted: RefCell<Vec<String>>,
    has_breach: Cell<bool>,
}

impl<'a> FirstStages<'a> {
    pub fn new(reporter: &'a Reporter, case: &'a str, keep_going: bool) -> Self {
        Self {
            reporter,
            case,
            keep_going,
            is_open: Cell::new(false),
            trusted: RefCell::default(),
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
        let requests = reference.plans()?.into_iter().flat_map(|plan| plan.requests);
        self.trusted.borrow_mut().extend(requests.flat_map(|request| request.gaps.trusted));
        self.is_open.set(true);
        Ok(())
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
            Event::Coverage(coverage) => {
                let trusted = [&coverage.trusted[..], &self.trusted.borrow()[..]].concat();
                Event::Coverage(Coverage { trusted, ..coverage })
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
