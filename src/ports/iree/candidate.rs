//! The engine as a system under test.

use super::decoder::CacheShape;
use super::engine::Engine;
use super::faults::{Fault, Wrapped};
use super::fixture::cases::{self, DEFAULT_NEW_TOKENS, LIFECYCLE};
use super::qualification::Qualification;
use super::runtime::{IREE_VERSION, Target};
use super::schedule::Schedule;
use super::{FamilyJob, LiveEngine, Prepared, buckets};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::limits;
use crate::plan::provenance::{PortFacts, Provenance};
use crate::plan::{Case, Event, Events, Flow, Plan, Port, StageSink, Tolerance};
use crate::ports::live::Live;
use crate::ports::{Candidate, FamilyCases, Heading, Job, Runtime, Started};

pub const RUNTIME: Runtime = Runtime { name: "iree", read };
const LIFECYCLE_SLOTS: usize = 4;

pub struct Options<'a> {
    pub target: Target,
    pub fault: Option<&'a str>,
    pub slots: Option<usize>,
    pub context: Option<usize>,
}

struct Iree {
    job: FamilyJob,
    target: Target,
    fault: Option<&'static Fault>,
    cache: CacheShape,
    tolerance: Option<Tolerance>,
    /// Only the sound port's whole case list, against the live oracle and by the contract alone.
    may_qualify: bool,
    max_tokens: Option<u32>,
}

fn cache_shape(job: &FamilyJob, options: &Options<'_>) -> Result<CacheShape> {
    let needed = job.prepared.iter().flatten().map(Prepared::context_needed).max().unwrap_or(1);
    let available = options.context.unwrap_or(limits::CONTEXT_TOKENS);
    if needed > available {
        refuse!(
            "the prompt and its answer need a context of {needed} tokens, and it is {available}. Raise --context, or ask for less."
        );
    }
    let has_lifecycle = job.cases.iter().any(|case| case.name == LIFECYCLE);
    let slots = options.slots.unwrap_or(if has_lifecycle { LIFECYCLE_SLOTS } else { 1 });
    Ok(CacheShape { slots, context: options.context.unwrap_or(buckets::rows(needed)) })
}

fn read(asked: &Job<'_>) -> Result<Box<dyn Candidate>> {
    let fault = asked.iree.fault.map(Fault::named).transpose()?;
    let job = FamilyJob::read(asked, fault, |_| true)?;
    let is_whole = asked.request.is_none() && job.cases.len() == cases::all(&job.model.spec, 1).len();
    let decodes_enough = asked.max_new_tokens.is_none_or(|count| count >= DEFAULT_NEW_TOKENS);
    Ok(Box::new(Iree {
        target: asked.iree.target.clone(),
        fault,
        cache: cache_shape(&job, &asked.iree)?,
        tolerance: asked.tolerance,
        max_tokens: asked.adapter.live.max_tokens,
        may_qualify: is_whole
            && decodes_enough
            && fault.is_none()
            && !asked.is_replay
            && !asked.is_driven
            && asked.tolerance.is_none(),
        job,
    }))
}

impl Iree {
    fn describe(&self, cache: CacheShape, events: &dyn Events) -> Result<()> {
        let Self { job, target, .. } = self;
        events.send(Event::Provenance(Provenance::Port(PortFacts::Iree {
            name: RUNTIME.name,
            version: IREE_VERSION,
            device: target.device.name(),
            flags: target.flags(),
            identity: job.model.identity(target)?,
            slots: cache.slots,
            context: cache.context,
            fault: self.fault.map(|fault| fault.name),
            gate: self.tolerance,
        })));
        Ok(())
    }
}

impl Candidate for Iree {
    fn checkpoint(&self) -> &Checkpoint {
        &self.job.checkpoint
    }

    fn heading(&self) -> Heading {
        let with_fault = self.fault.map(|fault| format!(" with the fault {}", fault.name));
        self.job.heading(&with_fault.unwrap_or_default(), "IREE")
    }

    fn cases(&self) -> &[Case] {
        &self.job.cases
    }

    fn start<'s>(&'s self, events: &'s dyn Events, has_time: &dyn Fn() -> bool) -> Result<Started<'s>> {
        let Self { job, target, cache, .. } = self;
        // Revoked first, so that a run that fails, breaks or is killed leaves no qualification.
        if self.may_qualify {
            Qualification::revoke(&job.checkpoint, &job.model, target)?;
        }
        job.describe_inputs(events);
        self.describe(*cache, events)?;
        let on_compile = |title: &str| events.send(Event::Activity(format!("compiling {title}")));
        let engine = Engine::new(&job.model, target.clone(), *cache, Box::new(on_compile))?;
        engine.precompiler().compile(&job.model, &job.prepared[0][0], &on_compile, has_time)?;
        engine.warm_up(&job.prepared[0][0], has_time)?;
        Ok(Started { port: Box::new(Running { iree: self, engine, events }), naming: job.naming() })
    }

    fn live<'s>(&'s self, events: &'s dyn Events) -> Result<Live<'s>> {
        let sizes = LiveEngine::cache_shape(&self.job.model, self.max_tokens);
        self.describe(sizes.1, events)?;
        Ok(Live::Engine(Box::new(LiveEngine::new(
            &self.job,
            self.fault,
            self.target.clone(),
            sizes,
            events,
        )?)))
    }

    fn passed(&self, origin: &str) -> Result<()> {
        let FamilyJob { checkpoint, model, prepared, .. } = &self.job;
        if !self.may_qualify {
            return Ok(());
        }
        let buckets = prepared.iter().flatten().flat_map(|prepared| prepared.buckets(self.cache)).collect();
        Qualification::new(checkpoint, model, origin.to_owned(), buckets).record(
            checkpoint,
            model,
            &self.target,
        )
    }
}

struct Running<'s> {
    iree: &'s Iree,
    engine: Engine<'s>,
    events: &'s dyn Events,
}

impl Port for Running<'_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let (Iree { job, fault, .. }, engine) = (self.iree, &mut self.engine);
        let case = &job.cases[plan.case];
        job.describe_layouts(plan.case, self.events);
        engine.poison_freed_slots = case.name == LIFECYCLE;
        fault.inspect(|fault| fault.wrap_decode(engine));
        let mut wrapped =
            Wrapped { fault: *fault, model: &job.model, listener: sink, earlier: Default::default() };
        Schedule { engine, requests: &job.prepared[plan.case], actions: &case.actions }.run(&mut wrapped)
    }
}
