//! The engine, kept loaded for cases that are made as it goes.

use super::decoder::CacheShape;
use super::engine::Engine;
use super::faults::{Fault, Wrapped};
use super::runtime::Target;
use super::schedule::Schedule;
use super::{FamilyJob, Model, Prepared, buckets};
use crate::error::Result;
use crate::plan::{Case, Event, Events, FamilyCases, Flow, Plan, Port, StageSink};

/// Each length's bucket is compiled, so the usual limit is lower than for other ports.
const USUAL_TOKENS: usize = 520;
const ROOM_FOR_PICTURES: usize = 1024;
const SLOTS: usize = 4;

pub struct LiveEngine<'s> {
    job: &'s FamilyJob,
    fault: Option<&'static Fault>,
    engine: Engine<'s>,
    pub most_tokens: usize,
}

/// The engine, and one case for each plan.
pub struct Scheduled<'e, 's> {
    live: &'e mut LiveEngine<'s>,
    cases: &'e [Case],
    prepared: Vec<Vec<Prepared>>,
}

impl<'s> LiveEngine<'s> {
    pub(super) fn cache_shape(model: &Model, most_tokens: Option<u32>) -> (usize, CacheShape) {
        let most_tokens = most_tokens.map_or(USUAL_TOKENS, |most| most as usize);
        let room = if model.spec.vision.is_some() { ROOM_FOR_PICTURES } else { 1 };
        (most_tokens, CacheShape { slots: SLOTS, context: buckets::rows(most_tokens + room) })
    }

    pub(super) fn new(
        job: &'s FamilyJob,
        fault: Option<&'static Fault>,
        target: Target,
        (most_tokens, shape): (usize, CacheShape),
        events: &'s dyn Events,
    ) -> Result<Self> {
        let on_compile = |title: &str| events.send(Event::Activity(format!("compiling {title}")));
        Ok(Self {
            job,
            fault,
            engine: Engine::new(&job.model, target, shape, Box::new(on_compile))?,
            most_tokens,
        })
    }

    pub fn model(&self) -> &'s Model {
        &self.job.model
    }

    pub fn slots(&self) -> usize {
        self.engine.shape.slots
    }

    pub fn asking<'c>(&self, cases: &'c [Case]) -> FamilyCases<'c>
    where
        's: 'c,
    {
        self.job.model.asking(cases, self.job.max_patches)
    }

    pub fn schedule<'e>(&'e mut self, cases: &'e [Case]) -> Result<Scheduled<'e, 's>> {
        let prepare =
            |case: &Case| case.requests.iter().map(|part| self.job.model.prepare(&part.request)).collect();
        let prepared = cases.iter().map(prepare).collect::<Result<_>>()?;
        Ok(Scheduled { live: self, cases, prepared })
    }
}

impl Port for Scheduled<'_, '_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let LiveEngine { job, fault, engine, .. } = &mut *self.live;
        engine.poison_freed_slots = true;
        fault.inspect(|fault| fault.wrap_decode(engine));
        let mut wrapped =
            Wrapped { fault: *fault, model: &job.model, listener: sink, earlier: Default::default() };
        Schedule { engine, requests: &self.prepared[plan.case], actions: &self.cases[plan.case].actions }
            .run(&mut wrapped)
    }
}
