//! The oracle as the reference of traces.

use super::endpoint::Endpoint;
use super::lockstep::Lockstep;
use super::messages::{OpenTrace, Survey};
use super::{ModelOracle, Passes};
use crate::error::Result;
use crate::plan::provenance::Provenance;
use crate::plan::{Event, Events, Expectations, Plan, Reference, RequestId, TracedCase};

pub struct TraceOracle {
    plans: Vec<Plan>,
    traces: Vec<Trace>,
    passes: Passes,
    _model: ModelOracle,
}

struct Trace {
    endpoint: Endpoint,
    is_all_f32: bool,
}

impl TraceOracle {
    pub fn new(
        model: ModelOracle,
        cases: &[TracedCase],
        passes: Passes,
        events: &dyn Events,
    ) -> Result<Self> {
        events.send(Event::Activity("finding the trace's tensors in the model".into()));
        let (mut plans, mut traces) = (Vec::new(), Vec::new());
        for (index, case) in cases.iter().enumerate() {
            let is_one_of_several = cases.len() > 1;
            let read = model.read_trace(case).and_then(|trace| Ok((trace.ask(&Survey {})?, trace)));
            let (mut surveyed, trace) =
                read.map_err(|error| if is_one_of_several { error.about(&case.name) } else { error })?;
            for note in surveyed.notes {
                events.send(Event::Note(if is_one_of_several {
                    format!("{}: {note}", case.name)
                } else {
                    note
                }));
            }
            surveyed.proposed_map.into_iter().for_each(|map| events.send(Event::ProposedMap(map)));
            if case.request.as_ref().is_some_and(|request| !request.pictures.is_empty()) {
                events.send(Event::Provenance(Provenance::ProcessorBackend(surveyed.backend)));
            }
            if let Some(row_labels) = surveyed.plan.row_labels.take() {
                events.send(Event::RowLabels { case: index, row_labels });
            }
            plans.push(Plan::single(index, &case.name, surveyed.plan));
            traces.push(Trace { endpoint: trace, is_all_f32: surveyed.is_all_f32 });
        }
        Ok(Self { plans, traces, passes, _model: model })
    }

    fn open_with(&self, plan: &Plan, passes: Passes) -> Result<Box<dyn Expectations + '_>> {
        Ok(Box::new(Lockstep(self.traces[plan.case].endpoint.open(&OpenTrace { passes })?)))
    }
}

impl Reference for TraceOracle {
    fn plans(&self) -> Result<Vec<Plan>> {
        Ok(self.plans.clone())
    }

    fn open(&self, plan: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        self.open_with(plan, self.passes)
    }

    fn by_fast_path(&self, plan: &Plan) -> Option<Box<dyn Reference + '_>> {
        // A 16-bit floor has to be measured: the least noise is far below it.
        let has_fast_path = self.passes.on_demand && self.traces[plan.case].is_all_f32;
        has_fast_path.then(|| Box::new(FastPath(self)) as _)
    }
}

struct FastPath<'a>(&'a TraceOracle);

impl Reference for FastPath<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        self.0.plans()
    }

    fn open(&self, plan: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        self.0.open_with(plan, Passes { fast_path: true, ..Passes::default() })
    }
}
