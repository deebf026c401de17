//! The candidate of `parity compare`: a dump whose tensors are read one at a time.

use std::collections::HashMap;

use crate::files::text;
use crate::formats::dump::{Dump, DumpCase, Entry};
use crate::plan::{Event, Events, Flow, Plan, Port, StageOutput, StageSink};

pub struct DumpPort<'a> {
    pub dump: &'a Dump,
    /// The names of the reference's cases.
    pub cases: Vec<Option<String>>,
    pub events: &'a dyn Events,
}

impl DumpPort<'_> {
    fn warn_of_extra(&self, kind: &str, mut names: Vec<&str>) {
        if names.is_empty() {
            return;
        }
        names.sort_unstable_by(|a, b| text::natural_order(a, b));
        self.events.send(Event::Warning(format!(
            "{} of the candidate's {kind} are not in the reference and were not compared: {}",
            names.len(),
            text::some_of(&names)
        )));
    }
}

impl Port for DumpPort<'_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let name = &self.cases[plan.case];
        let is_lone_pair = self.cases.len() == 1 && self.dump.cases.len() == 1;
        let is_match = |case: &DumpCase, name: &Option<String>| {
            case.name == *name || is_lone_pair && (case.name.is_none() || name.is_none())
        };
        if plan.case == 0 {
            let extra =
                self.dump.cases.iter().filter(|case| !self.cases.iter().any(|name| is_match(case, name)));
            let extra: Vec<&str> = extra.filter_map(|case| case.name.as_deref()).collect();
            self.warn_of_extra("cases", extra);
        }
        let case = self.dump.cases.iter().find(|case| is_match(case, name));
        let mut unmatched: HashMap<&str, &Entry> =
            case.iter().flat_map(|case| &case.entries).map(|entry| (entry.name.as_str(), entry)).collect();
        let pairs: Vec<_> =
            plan.stages().map(|stage| (stage.id.clone(), unmatched.remove(&*stage.id.to_string()))).collect();
        self.warn_of_extra("tensors", unmatched.into_keys().collect());
        for (stage, entry) in pairs {
            let Some(entry) = entry else {
                sink.missing(stage)?;
                continue;
            };
            let output = StageOutput::new(stage, self.dump.load(entry)?);
            sink.stage(StageOutput { reload: Some(entry.load.clone()), ..output })?;
        }
        Ok(())
    }
}
