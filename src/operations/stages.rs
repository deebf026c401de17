//! A module's operations and results as one case of the judging loop.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::link::Message;
use super::session::{Session, both_sides, stage_named};
use crate::error::Result;
use crate::files::text::file_name_for;
use crate::formats::safetensors;
use crate::judge::{self, Judged, Settings};
use crate::plan::{Breach, BreachKind, Cause, Event, Events, Evidence, Expectations, Expected, Flow, Plan};
use crate::plan::{
    PlannedStage, Port, Reference, RequestId, RequestPlan, StageOutput, StageReport, StageSink,
};

pub const CASE: &str = "operations";
const USUAL_SECONDS: u32 = 300;

/// Where and for how long to look for a breach's cause.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    pub report: &'a Path,
    /// The reproducer's folder, within the report's.
    pub reproducer: &'a str,
    pub seconds: Option<u32>,
}

/// What a stage is in the module. A result is no one operation.
#[derive(Clone, Default, Deserialize)]
struct Place {
    name: String,
    operation: Option<String>,
    source: Option<String>,
    /// As in "stablehlo.sine at model.py:12, in round 3".
    title: String,
}

#[derive(Deserialize)]
struct Skipped {
    name: String,
    reason: String,
}

#[derive(Deserialize)]
struct Explanation {
    operation: Option<String>,
    source: Option<String>,
    /// Follows the breach's message.
    finding: Option<String>,
    remarks: Vec<String>,
    hypotheses_tried: usize,
    evidence: Vec<Evidence>,
    kinds: HashMap<String, BreachKind>,
    has_reproducer: bool,
}

struct Stages<'a> {
    session: &'a Session,
    plan: Plan,
    events: &'a dyn Events,
    /// The stage that the device has just handed over.
    place: RefCell<Place>,
    expected: RefCell<Option<Expected>>,
    has_failed: Cell<bool>,
}

impl Session {
    /// Judges each operation from the device's own operands, and then the untouched module's results.
    /// `case` is this case's place in the report.
    pub fn judge(&self, case: usize, settings: Settings<'_>, search: Option<Search<'_>>) -> Result<()> {
        let events = settings.events;
        let names: Vec<String> = self.ask("plan", (), events)?.body()?;
        let stages = names.iter().map(|name| PlannedStage::alone(stage_named(name))).collect();
        let plan = Plan::single(case, CASE, RequestPlan { stages, ..RequestPlan::default() });
        let (place, expected, has_failed) = Default::default();
        let stages = Stages { session: self, plan, events, place, expected, has_failed };
        let report = settings.folder;
        let explain = |judged: &Judged<'_>, breach: &mut Breach| {
            stages.locate(breach);
            events.send(Event::Breach(Box::new(breach.clone())));
            let kept = report.map_or(Ok(()), |report| keep(report, judged, breach));
            let search = search.filter(|_| judged.is_first && judged.assessment.is_own);
            // The breach stands whatever becomes of the search for its cause.
            if let Err(error) = kept.and_then(|()| search.map_or(Ok(()), |it| stages.explain(it, breach))) {
                breach.pattern.push(format!("The diagnosis was cut short: {error}"));
            }
            Ok(())
        };
        // Holding every operation's tensors in case one fails would fill the disk.
        let folder = report.filter(|_| settings.keep_tensors);
        judge::judge(&mut &stages, &stages, Settings { explain: Some(&explain), folder, ..settings })
    }
}

fn keep(report: &Path, judged: &Judged<'_>, breach: &Breach) -> Result<()> {
    let file = format!("tensors/{CASE}/{}.safetensors", file_name_for(&breach.stage));
    let sides = [("actual", judged.output.tensor.clone()), ("reference", judged.expected.truth.clone())];
    safetensors::write(&report.join(file), &sides)
}

impl Stages<'_> {
    fn locate(&self, breach: &mut Breach) {
        let Place { operation, source, title, .. } = self.place.borrow().clone();
        self.has_failed.set(true);
        (breach.operation, breach.source) = (operation, source);
        breach.message = format!("({title}) {}", breach.message);
    }

    fn explain(&self, search: Search<'_>, breach: &mut Breach) -> Result<()> {
        let folder = search.report.join(search.reproducer);
        let request =
            json!({"folder": folder.to_string_lossy(), "seconds": search.seconds.unwrap_or(USUAL_SECONDS)});
        let answer = self.session.ask("explain", request, self.events)?;
        let found: Explanation = answer.body()?;
        breach.operation = found.operation.or(breach.operation.take());
        breach.source = found.source.or(breach.source.take());
        found.finding.into_iter().for_each(|finding| breach.message += &format!(" {finding}"));
        breach.pattern.extend(found.remarks);
        breach.hypotheses_tried = found.hypotheses_tried;
        let holding: Vec<&Evidence> = found.evidence.iter().filter(|evidence| evidence.holds).collect();
        if let Some(Evidence { name, detail, .. }) = holding.first() {
            let confirmed = holding.len() == 1;
            breach.cause = Some(Cause { name: name.clone(), detail: detail.clone(), confirmed });
            breach.kind = found.kinds.get(name).copied().filter(|_| confirmed);
        }
        breach.evidence = found.evidence;
        if found.has_reproducer {
            safetensors::write(&folder.join("inputs.safetensors"), &answer.tensors)?;
            breach.reproducer = Some(search.reproducer.to_owned());
        }
        Ok(())
    }

    fn hand_over(&self, message: &Message, sink: &mut dyn StageSink) -> Flow {
        let place: Place = message.body()?;
        let id = stage_named(&place.name);
        let (actual, mut expected) = both_sides(id.clone(), message)?;
        // A result's own error is its total error, which `--atol` and `--rtol` gate.
        expected.chained = place.operation.is_none().then(|| expected.truth.clone());
        self.place.replace(place);
        self.expected.replace(Some(expected));
        sink.stage(StageOutput::new(id, actual)).map(drop)
    }
}

impl Port for &Stages<'_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let mut message = self.session.ask("run", (), self.events)?;
        while message.kind != "ended" {
            if message.kind == "skipped" {
                let Skipped { name, reason } = message.body()?;
                let mut report = StageReport::not_run(&stage_named(&name));
                report.skip(&reason);
                self.events.send(Event::Stage { case: plan.case, report: Box::new(report) });
            } else {
                self.hand_over(&message, sink)?;
            }
            message = self.session.ask("next", self.has_failed.take(), self.events)?;
        }
        Ok(())
    }
}

impl Reference for Stages<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        Ok(vec![self.plan.clone()])
    }

    fn open(&self, _: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        Ok(Box::new(self))
    }
}

impl Expectations for &Stages<'_> {
    fn next(&mut self) -> Result<Option<Expected>> {
        Ok(self.expected.take())
    }
}
