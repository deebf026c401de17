//! The candidate of `parity compare`: a dump whose tensors are read one at a time.

use std::collections::HashMap;

use crate::formats::dump::{Dump, Entry};
use crate::plan::{Event, Events, Flow, Plan, Port, StageOutput, StageSink};

pub struct DumpPort<'a> {
    pub dump: &'a Dump,
    /// The names of the reference's cases.
    pub cases: Vec<Option<String>>,
    pub events: &'a dyn Events,
}

impl Port for DumpPort<'_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let name = &self.cases[plan.case];
        let is_lone_pair = self.cases.len() == 1 && self.dump.cases.len() == 1;
        let mut cases = self.dump.cases.iter();
        let case =
            cases.find(|case| case.name == *name || is_lone_pair && (case.name.is_none() || name.is_none()));
        let mut unmatched: HashMap<&str, &Entry> =
            case.iter().flat_map(|case| &case.entries).map(|entry| (entry.name.as_str(), entry)).collect();
        let pairs: Vec<_> =
            plan.stages().map(|stage| (stage.id.clone(), unmatched.remove(&*stage.id.to_string()))).collect();
        if let Some(first) = unmatched.keys().min() {
            self.events.send(Event::Warning(format!(
                "{} of the candidate's tensors, such as {first}, are not in the reference and were not compared",
                unmatched.len()
            )));
        }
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
