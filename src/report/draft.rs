//! Gathers a run's events into its report.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use crate::plan::{
    Breach, CaseReport, Event, Events, Holds, Report, RowLabels, StageId, StageReport, Status,
};

/// A report that is still being filled.
#[derive(Default)]
pub struct Draft {
    pub report: Report,
    dump_names: Vec<BTreeMap<String, String>>,
    /// Where each stage that is still open stands in its case's list.
    places: HashMap<(usize, StageId), usize>,
    /// Each with its case, which may not have been planned yet.
    backdrops: Vec<(usize, RowLabels)>,
    provisional: Vec<(CaseReport, Breach)>,
}

/// Puts decode steps before their request's tokens, and says why the rest was not run.
fn close(case: &mut CaseReport, reason: &str) {
    case.stages.sort_by_key(|stage| (stage.id.request, stage.id.holds == Holds::Tokens));
    for stage in case.stages.iter_mut().filter(|stage| stage.status == Status::NotRun) {
        stage.reason.get_or_insert_with(|| reason.to_owned());
    }
}

impl Draft {
    pub fn new(report: Report) -> Self {
        Self { report, ..Self::default() }
    }

    pub fn apply(&mut self, event: Event) {
        let report = &mut self.report;
        match event {
            Event::Activity(_) | Event::Notice(_) => {}
            Event::Note(note) | Event::Warning(note) => report.notes.push(note),
            Event::Provenance(fact) => {
                if let Value::Object(entry) = json!(fact) {
                    report.provenance.extend(entry);
                }
            }
            Event::BelowFloor(tested) => report.below_floor.add(tested),
            Event::ProposedMap(map) => drop(report.proposed_map.get_or_insert(map)),
            Event::DumpNames(names) => self.dump_names = names,
            Event::Coverage(coverage) => report.coverage = coverage,
            Event::Planned(mut planned) => {
                let (case, stages) = (report.cases.len(), std::mem::take(&mut planned.stages));
                report.cases.push(planned);
                self.plan(case, stages);
            }
            Event::PlanGrew { case, stages } => self.plan(case, stages),
            Event::Layouts { case, layouts } => report.cases[case].layouts = layouts,
            Event::RowLabels { case, row_labels } => self.backdrops.push((case, row_labels)),
            Event::Stage { case, report: stage } => {
                let place = self.places[&(case, stage.id.clone())];
                let planned = &mut report.cases[case].stages[place];
                let dump_name = self.dump_names.get(case).and_then(|names| names.get(&stage.name)).cloned();
                *planned = StageReport { modules: std::mem::take(&mut planned.modules), dump_name, ..*stage };
            }
            Event::Unjudged { case, stage, reason } => {
                report.cases[case].stages[self.places[&(case, stage)]].skip(&reason)
            }
            Event::Answer { case, answer } => {
                let case = &mut report.cases[case];
                if case.answers.is_empty() {
                    case.tokens = answer.steps.iter().map(|step| step.token).collect();
                }
                case.answers.push(answer);
            }
            Event::Breach(breach) => self.add_breach(*breach),
            Event::Hunt(hunt) => report.hunt = Some(*hunt),
            Event::Provisional(failed) => self.provisional = failed,
            Event::ComputesIn(dtype) => report.dtype = Some(dtype.to_string()),
            Event::BreachMoved { case, from, to } => self.move_breach(case, from, to),
            Event::CaseEnded { case, reason } => {
                close(&mut report.cases[case], reason.as_deref().unwrap_or("the port never gave it"))
            }
        }
    }

    fn plan(&mut self, case: usize, stages: Vec<StageReport>) {
        let listed = &mut self.report.cases[case].stages;
        for stage in stages {
            self.places.insert((case, stage.id.clone()), listed.len());
            listed.push(stage);
        }
    }

    fn add_breach(&mut self, breach: Breach) {
        self.provisional.clear();
        let report = &mut self.report;
        let is_same = |other: &&mut Breach| other.case == breach.case && other.stage == breach.stage;
        let is_first = report.first_breach.is_none();
        match report.first_breach.iter_mut().chain(report.later_breaches.last_mut()).find(is_same) {
            Some(known) => *known = breach,
            None if is_first => report.first_breach = Some(breach),
            None => report.later_breaches.push(breach),
        }
    }

    fn move_breach(&mut self, case: usize, from: StageId, to: StageId) {
        let (report, places) = (&mut self.report, [from, to].map(|stage| self.places[&(case, stage)]));
        let Ok([from, to]) = report.cases[case].stages.get_disjoint_mut(places) else { return };
        let Some(breach) = report.later_breaches.last_mut().or(report.first_breach.as_mut()) else { return };
        breach.message =
            format!("hands on a wrong choice of experts, so that {} {}", from.name, breach.message);
        breach.stage.clone_from(&to.name);
        (to.status, to.reason) = (Status::Fail, Some(breach.message.clone()));
        to.statistics = std::mem::take(&mut from.statistics);
        from.skip(&format!("it depends on {}, which failed", to.name));
    }

    /// Ends the run. The verdict stays `incomplete` until the judge gives another.
    pub fn close(&mut self, error: Option<String>) {
        for (mut case, mut breach) in std::mem::take(&mut self.provisional) {
            if self.report.cases.iter().any(|known| known.name == case.name) {
                case.name += "-as-found";
                breach.case.clone_from(&case.name);
            }
            self.report.cases.push(case);
            self.add_breach(breach);
        }
        let report = &mut self.report;
        if report.hunt.is_some() {
            // The cases are a few of the hunt's inputs, and its edges say what all of them left out.
            report.coverage.unexercised.clear();
            report.coverage.unexercised_config.clear();
        }
        if let Some((breach, hunt)) = report.first_breach.as_mut().zip(report.hunt.as_mut()) {
            breach.trigger = hunt.trigger.take();
        }
        let reason = match (&report.first_breach, &error) {
            (Some(breach), None) => format!("the run stopped at {} of case {}", breach.stage, breach.case),
            _ => "the run ended before it".to_owned(),
        };
        report.cases.iter_mut().for_each(|case| close(case, &reason));
        for (case, row_labels) in self.backdrops.drain(..) {
            if let Some(case) = report.cases.get_mut(case) {
                case.backdrops.push(row_labels);
            }
        }
        report.error = error;
    }
}

/// For a run that writes no folder.
impl Events for RefCell<Draft> {
    fn send(&self, event: Event) {
        self.borrow_mut().apply(event);
    }
}
