//! `parity run --port stablehlo`: a module's graph against its model, if it has one, and then the
//! device's operations against the graph.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::{Run, RunArgs, describe_checkpoint};
use crate::checkpoint::{Checkpoint, Needs};
use crate::commands::Context;
use crate::commands::lock::{Lock, Pin};
use crate::diagnosis::Diagnosis;
use crate::error::{Result, refuse};
use crate::files::{digest, folders};
use crate::formats::dump;
use crate::host::stopwatch::Stopwatch;
use crate::judge::{self, Judged, Settings};
use crate::operations::{self, Checkpointed, Search, Session};
use crate::plan::provenance::{Inputs, PortFacts, Provenance};
use crate::plan::{Breach, Event, Events, Report, Status};
use crate::ports::iree::fixture::DEFAULT_GEOMETRY;
use crate::ports::stablehlo::{Module, RUNTIME};
use crate::ports::{Job, Started, adapter, trace};
use crate::references::oracle::{Interpreter, ModelOracle};
use crate::report::Reporter;

const GRAPH: &str = "graph";

fn refuse_other_flags(args: &RunArgs) -> Result<()> {
    let media = &args.media;
    let of_engine = args.fault.is_some() || args.slots.or(args.context).is_some() || !args.cases.is_empty();
    let has_request = media.prompt.is_some() || media.video.is_some() || !media.images.is_empty();
    if of_engine || args.golden || args.keep_graphs || has_request || args.map.is_some() {
        refuse!(
            "--port stablehlo runs the module on --inputs. Leave out --case, --fault, --golden, --slots, \
             --context, --keep-graphs, --map, --prompt, --image and --video."
        );
    }
    args.adapter.check(&RUNTIME)
}

pub fn run(args: &RunArgs, context: &Context, stopwatch: &Stopwatch) -> Result<Report> {
    let has_model = args.model.model.is_some() || args.model.family.is_some();
    let module = Module::read(args.adapter.artifact.as_deref(), &args.module, &args.port_args.target())?;
    // The artifact has been read, and is no adapter's.
    let args =
        &RunArgs { adapter: adapter::Options { artifact: None, ..args.adapter.clone() }, ..args.clone() };
    refuse_other_flags(args)?;
    if has_model {
        args.oracle.choose()?;
        Interpreter::start_in_background();
    }
    let lock = has_model.then(|| Lock::find(args.lock.as_deref())).transpose()?.flatten();
    let open_checkpoint = || args.model.checkpoint(Needs::Weights, DEFAULT_GEOMETRY, lock.as_ref());
    let checkpoint = has_model.then(open_checkpoint).transpose()?;
    let weights = checkpoint.as_ref().map(Checkpoint::readable_tensors).transpose()?.unwrap_or_default();
    let session = Session::open(&module, &weights)?;
    if !has_model && args.port_args.dtype.is_some_and(|dtype| dtype != session.facts.dtype) {
        refuse!("the module computes in {}, as its own types say. Leave out --dtype.", session.facts.dtype);
    }

    let against = checkpoint.as_ref().map(|checkpoint| format!("{} and ", checkpoint.label));
    let (path, device) = (module.path.display(), module.device);
    let header = Report {
        title: format!("{path} on IREE's {device}, against {}XLA", against.unwrap_or_default()),
        family: checkpoint.as_ref().and_then(|checkpoint| checkpoint.model_type().ok()),
        dtype: Some(session.facts.dtype.to_string()),
        require_coverage: args.require_coverage,
        ..Report::default()
    };
    context.report(args.verdict.out.as_deref(), RUNTIME.name, header, |reporter| {
        let verdicts = Verdicts { reporter, has_model, open: Cell::new(0), has_breach: Cell::new(false) };
        let judged = (|| {
            if let Some(checkpoint) = &checkpoint {
                let pin = lock
                    .as_ref()
                    .map(|lock| lock.pin_for(args.model.model.as_deref(), checkpoint))
                    .transpose()?;
                let job = args.job(&open_checkpoint)?;
                let graph = Graph { args, context, checkpoint, pin: pin.flatten(), verdicts: &verdicts };
                graph.judge(&session, job, &weights)?;
            }
            describe(&module, &session, reporter);
            if verdicts.has_breach.get() && !args.verdict.keep_going {
                return Ok(());
            }
            let seconds = args.diagnosis_seconds;
            let search = Search { report: &reporter.folder, reproducer: "reproducer", seconds };
            let search = (!args.no_diagnosis && !verdicts.has_breach.get()).then_some(search);
            let events = AfterGraph { verdicts: &verdicts, is_right: verdicts.is_graph_right() };
            let settings = Settings { events: &events, ..args.verdict.settings(reporter) };
            session.judge(usize::from(has_model), settings, search)
        })();
        reporter.send(Event::Provenance(Provenance::Seconds(stopwatch.seconds())));
        judged
    })
}

fn describe(module: &Module, session: &Session, reporter: &Reporter) {
    let mut hashes = BTreeMap::from([
        ("module".to_owned(), digest::of(module.contents.bytes())),
        ("inputs".to_owned(), dump::digest_of(&module.inputs)),
    ]);
    hashes.extend(module.compiled.iter().map(|(_, bytes)| ("vmfb".to_owned(), digest::of(bytes.bytes()))));
    reporter.send(Event::Provenance(Provenance::Inputs(Inputs::Cases(hashes))));
    reporter.send(Event::Provenance(Provenance::Port(PortFacts::Module {
        name: RUNTIME.name,
        device: module.device,
        flags: module.flags.clone(),
        versions: session.facts.versions.clone(),
    })));
}

/// The module's exact evaluation, as a trace of the model.
struct Graph<'a> {
    args: &'a RunArgs,
    context: &'a Context,
    checkpoint: &'a Checkpoint,
    pin: Option<&'a Pin>,
    verdicts: &'a Verdicts<'a>,
}

impl Graph<'_> {
    fn judge(&self, session: &Session, job: Job<'_>, weights: &Checkpointed) -> Result<()> {
        let Self { args, context, checkpoint, pin, verdicts } = *self;
        let reporter = verdicts.reporter;
        pin.map(|pin| pin.check_files(checkpoint)).transpose()?;
        describe_checkpoint(checkpoint, reporter)?;
        reporter.send(Event::Activity("loading the oracle".into()));
        let model = ModelOracle::load(checkpoint, args.oracle.trust_remote_code)?;
        let shapes = weights.iter().map(|(name, tensor)| (name.clone(), Some(tensor.shape().to_vec())));
        let traces = folders::scratch()?;
        let file = traces.path().join(format!("{GRAPH}.safetensors"));
        session.write_trace(&model.parameters(shapes.collect())?, &file, reporter)?;

        let candidate = (trace::RUNTIME.read)(&Job { trace: Some(traces.path()), ..job })?;
        let run = Run { args, context, candidate: &*candidate, pin, reporter, model: Cell::new(Some(model)) };
        let Started { mut port, naming } = candidate.start(reporter, &|| false)?;
        let opened = run.open_reference(&naming)?;
        let diagnosis =
            Diagnosis { folder: &reporter.folder, events: reporter, seconds: args.diagnosis_seconds };
        let explain = |judged: &Judged<'_>, breach: &mut Breach| diagnosis.explain(judged, breach);
        let settings = Settings {
            below_floor: !args.no_below_floor,
            explain: (!args.no_diagnosis).then_some(&explain),
            events: verdicts,
            ..args.verdict.settings(reporter)
        };
        judge::judge(&mut *port, &*opened.reference, settings)
    }
}

/// Follows the graph's case, and says in its breaches that the graph is at fault.
struct Verdicts<'a> {
    reporter: &'a Reporter,
    has_model: bool,
    /// The planned stages that have not passed.
    open: Cell<usize>,
    has_breach: Cell<bool>,
}

impl Verdicts<'_> {
    fn is_graph_right(&self) -> bool {
        self.has_model && self.open.get() == 0 && !self.has_breach.get()
    }
}

impl Events for Verdicts<'_> {
    fn send(&self, mut event: Event) {
        match &mut event {
            Event::Planned(case) => self.open.set(case.stages.len()),
            Event::Stage { report, .. } if report.status == Status::Pass => {
                self.open.set(self.open.get().saturating_sub(1))
            }
            Event::Breach(breach) => {
                self.has_breach.set(true);
                breach.message += " Your graph is another function, from this block on.";
            }
            _ => {}
        }
        self.reporter.send(event);
    }
}

/// The operations' case, which adds to what the graph's has found.
struct AfterGraph<'a> {
    verdicts: &'a Verdicts<'a>,
    is_right: bool,
}

impl Events for AfterGraph<'_> {
    fn send(&self, mut event: Event) {
        match &mut event {
            Event::Coverage(_) if self.verdicts.has_model => return,
            Event::Breach(breach) if self.is_right && breach.case == operations::CASE => {
                let what = if breach.operation.is_some() { "this operation" } else { "it" };
                breach.message += &format!(" Your graph is right, and this device computes {what} wrongly.");
            }
            _ => {}
        }
        self.verdicts.reporter.send(event);
    }
}
