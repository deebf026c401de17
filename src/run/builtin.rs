//! A family's own port, over its cases.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::options::PortKind;
use super::pin::{self, Lock};
use super::qualification::Qualification;
use super::{Context, RunArgs, describe_checkpoint, describe_oracle, warn};
use crate::checkpoint::{Checkpoint, Needs};
use crate::diagnosis::Diagnosis;
use crate::error::{Result, refuse};
use crate::fixture::cases::{self, Case, DEFAULT_NEW_TOKENS, LIFECYCLE};
use crate::fixture::{DEFAULT_GEOMETRY, GOLDEN_GEOMETRY};
use crate::golden::{self, Golden};
use crate::host::stopwatch::Stopwatch;
use crate::judge::contract::Tolerance;
use crate::judge::{CaseJudge, Gate, Judged, Reference, Settings};
use crate::limits;
use crate::oracle::{FamilyOracle, Interpreter, Passes};
use crate::port::decoder::CacheShape;
use crate::port::engine::Engine;
use crate::port::faults::{Fault, Wrapped};
use crate::port::runtime::IREE_VERSION;
use crate::port::schedule::{Action, Schedule};
use crate::port::vision::Geometry;
use crate::port::{Model, Prepared, buckets};
use crate::report::{Breach, CaseReport, Event, Events, Report, Reporter, Verdict};
use crate::stage::{Flow, StageSink, Subject};
use crate::tensor::DType;
use crate::trace::mlx::{self, MlxJob, MlxRun};

/// The gate in common use, which the selftest scores beside the contract.
pub const USUAL_GATE: Tolerance = Tolerance { atol: 0.02, rtol: 0.02 };
const LIFECYCLE_SLOTS: usize = 4;

/// All that is read and checked before anything native runs.
struct Job<'a> {
    args: &'a RunArgs,
    context: &'a Context,
    lock: Option<Lock>,
    checkpoint: Checkpoint,
    model: Model,
    fault: Option<&'static Fault>,
    cases: Vec<(Case, Vec<Prepared>)>,
    cache: CacheShape,
}

enum Port<'m> {
    Iree(Box<Engine<'m>>),
    Mlx(MlxRun),
}

/// The user's own case, or else the built-in ones that are named.
pub fn chosen_cases(model: &Model, media: &super::MediaArgs, names: &[String]) -> Result<Vec<Case>> {
    match media.request(DEFAULT_NEW_TOKENS)? {
        Some(request) => Ok(vec![Case::single("custom", request)]),
        None => {
            cases::select(cases::all(&model.spec, media.max_new_tokens.unwrap_or(DEFAULT_NEW_TOKENS)), names)
        }
    }
}

pub fn run(args: &RunArgs, context: &Context) -> Result<Report> {
    let stopwatch = Stopwatch::start();
    let fault = args.fault.as_deref().map(Fault::named).transpose()?;
    if args.golden && args.port_args.dtype() != DType::F32 {
        refuse!(
            "goldens are f32. Leave out --golden to judge {} against the live oracle.",
            args.port_args.dtype()
        );
    }
    if args.port == PortKind::Mlx && (fault.is_some() || args.golden) {
        refuse!("--fault and --golden are for the IREE port. Leave them out with --port mlx.");
    }
    if !args.golden {
        Interpreter::start_in_background();
    }
    let job = Job::read(args, context, fault)?;
    let (family, dtype) = (job.model.family.name, job.model.dtype);
    let against = if args.golden { "goldens" } else { "Hugging Face eager" };
    let with_fault = fault.map(|fault| format!(" with the fault {}", fault.name)).unwrap_or_default();
    let runtime = if args.port == PortKind::Mlx { "mlx-vlm" } else { "IREE" };
    let title = format!(
        "{}: the {family} port{with_fault} in {dtype} on {runtime}, against {against}",
        job.checkpoint.label
    );
    let header =
        Report { family: Some(family.into()), dtype: Some(dtype.to_string()), title, ..Report::default() };

    let reporter = context.start_report(args.verdict.out.as_deref(), family, header)?;
    let mut qualification = None;
    let outcome = job.judge(&reporter).map(|earned| qualification = earned);
    reporter.send(Event::Provenance("seconds", stopwatch.seconds()));
    let report = reporter.finish(outcome)?;
    if job.may_qualify() {
        match (report.verdict, qualification) {
            (Verdict::Pass, Some(earned)) => {
                earned.record(&job.checkpoint, &job.model, &args.port_args.target())?
            }
            _ => Qualification::revoke(&job.checkpoint, &job.model, &args.port_args.target())?,
        }
    }
    Ok(report)
}

impl<'a> Job<'a> {
    fn read(args: &'a RunArgs, context: &'a Context, fault: Option<&'static Fault>) -> Result<Self> {
        let lock = Lock::find(args.lock.as_deref())?;
        let geometry =
            if args.golden && args.golden_dir.is_none() { GOLDEN_GEOMETRY } else { DEFAULT_GEOMETRY };
        let checkpoint = args.model.checkpoint(Needs::Weights, geometry, lock.as_ref())?;
        let mut model = Model::read(&checkpoint, args.port_args.dtype(), args.model.spec_options())?;
        let mut cases = chosen_cases(&model, &args.media, &args.cases)?;
        if args.port == PortKind::Mlx {
            mlx::check_family(model.family.name)?;
            if args.cases.iter().any(|name| name == LIFECYCLE) {
                refuse!("the lifecycle case checks parity's own engine. Leave it out with --port mlx.");
            }
            cases.retain(|case| !args.cases.is_empty() || ![LIFECYCLE, "video"].contains(&case.name));
        }
        if let Some(pin) =
            lock.as_ref().map(|lock| lock.pin_for(&args.model, &checkpoint)).transpose()?.flatten()
        {
            pin.check_files(&checkpoint)?;
            pin.check_cases(&pin::case_hashes(&cases))?;
        }
        fault.map(|fault| fault.inject(&mut model, &checkpoint)).transpose()?;

        let prepare = |case: Case| {
            case.requests
                .iter()
                .map(|part| model.prepare(&part.request))
                .collect::<Result<Vec<_>>>()
                .map(|prepared| (case, prepared))
        };
        let cases = cases.into_iter().map(prepare).collect::<Result<Vec<_>>>()?;
        let needed =
            cases.iter().flat_map(|(_, prepared)| prepared).map(Prepared::context_needed).max().unwrap_or(1);
        let available = args.context.unwrap_or(limits::CONTEXT_TOKENS);
        if needed > available {
            refuse!(
                "the prompt and its answer need a context of {needed} tokens, and it is {available}. Raise --context, or ask for less."
            );
        }
        let has_lifecycle = cases.iter().any(|(case, _)| case.name == LIFECYCLE);
        let slots = args.slots.unwrap_or(if has_lifecycle { LIFECYCLE_SLOTS } else { 1 });
        let cache = CacheShape { slots, context: args.context.unwrap_or(buckets::rows(needed)) };
        Ok(Self { args, context, lock, checkpoint, model, fault, cases, cache })
    }

    /// Only the sound port's whole case list, against the live oracle and by the contract alone.
    fn may_qualify(&self) -> bool {
        let args = self.args;
        let is_whole =
            self.cases.len() == cases::all(&self.model.spec, 1).len() && self.cases[0].0.name != "custom";
        let decodes_enough = args.media.max_new_tokens.is_none_or(|count| count >= DEFAULT_NEW_TOKENS);
        is_whole
            && decodes_enough
            && args.port == PortKind::Iree
            && self.fault.is_none()
            && !args.golden
            && args.verdict.gate().is_none()
    }

    fn gate(&self) -> Option<Gate> {
        self.args
            .verdict
            .gate()
            .or(self.context.is_scored.then_some(Gate { tolerance: USUAL_GATE, enforced: false }))
    }

    fn start_port<'s>(&'s self, events: &'s Reporter) -> Result<Port<'s>> {
        let (args, model, target) = (self.args, &self.model, self.args.port_args.target());
        if args.port == PortKind::Mlx {
            events.send(Event::Activity("running mlx-vlm".into()));
            let job = MlxJob {
                checkpoint: &self.checkpoint,
                family: model.family.name,
                dtype: model.dtype,
                max_patches: args.model.max_patches,
                end_tokens: &model.prompter.end_tokens,
                requests: self.cases.iter().map(|(case, _)| &case.requests[0].request).collect(),
            };
            let run = job.run()?;
            run.facts
                .changes
                .iter()
                .for_each(|change| events.send(Event::Note(format!("for mlx-vlm: {change}"))));
            events.send(Event::Provenance(
                "port",
                json!({"name": "mlx", "versions": run.facts.versions, "changes": run.facts.changes}),
            ));
            return Ok(Port::Mlx(run));
        }
        let port = json!({
            "name": "iree",
            "version": IREE_VERSION,
            "device": target.device.name(),
            "flags": target.flags(),
            "identity": self.model.identity(&target)?,
            "slots": self.cache.slots,
            "context": self.cache.context,
            "fault": self.fault.map(|fault| fault.name),
            "gate": self.args.verdict.gate().map(|gate| gate.tolerance),
        });
        events.send(Event::Provenance("port", port));
        let on_compile = Box::new(|title: &str| events.send(Event::Activity(format!("compiling {title}"))));
        let engine = Engine::new(model, target, self.cache, on_compile)?;
        engine.compile_ahead(&self.cases[0].1[0], || !args.golden && !Interpreter::is_ready())?;
        Ok(Port::Iree(Box::new(engine)))
    }

    fn describe_inputs(&self, events: &dyn Events) -> Result<()> {
        events.send(Event::Provenance(
            "inputs",
            json!(pin::case_hashes(self.cases.iter().map(|(case, _)| case))),
        ));
        let notes: BTreeSet<&String> = self
            .cases
            .iter()
            .flat_map(|(_, prepared)| prepared)
            .flat_map(|prepared| &prepared.notes)
            .collect();
        notes.into_iter().for_each(|note| warn(note, events));
        describe_checkpoint(&self.checkpoint, events)
    }

    /// The reference, and how it came to be.
    fn reference(&self, events: &dyn Events) -> Result<(Box<dyn Reference>, String)> {
        let (args, family) = (self.args, self.model.family);
        if args.golden {
            let golden = Golden::open(family, args.golden_dir.as_deref())?;
            golden.check_checkpoint(&self.checkpoint, args.model.max_patches)?;
            describe_oracle(&golden.manifest.origin, json!(golden.manifest.oracle), events);
            events.send(Event::Provenance("golden", json!(golden.manifest.digest())));
            return Ok((Box::new(golden), "golden".into()));
        }
        events.send(Event::Activity("importing torch and transformers".into()));
        let versions = &Interpreter::get()?.versions;
        if let Some(pin) =
            self.lock.as_ref().map(|lock| lock.pin_for(&args.model, &self.checkpoint)).transpose()?.flatten()
        {
            pin.check_oracle(versions)?;
        }
        events.send(Event::Activity("loading the oracle".into()));
        let own_goldens = args.golden_dir.as_deref().map(|folder| (folder, &self.checkpoint));
        if let Some(note) =
            golden::notice_moved_oracle(family, own_goldens, args.media.request(1)?, args.trust_remote_code)?
        {
            events.send(Event::Note(note));
        }
        let passes =
            Passes { chained: true, chained_truth: args.verdict.gate().is_some(), unquantised: false };
        let oracle = FamilyOracle::load(
            &self.checkpoint,
            family.name,
            self.model.dtype,
            passes,
            args.model.max_patches,
            args.trust_remote_code,
        )?;
        let origin = oracle.origin().to_owned();
        describe_oracle(&origin, json!(versions), events);
        Ok((Box::new(oracle), origin))
    }

    /// Where a tower's rows lie on the pictures, for the report's page to draw.
    fn layouts(&self, case: &Case, prepared: &[Prepared]) -> Map<String, Value> {
        let layout = |(part, prepared): (&cases::CaseRequest, &Prepared)| {
            let (vision, plan) = self.model.spec.vision.as_ref().zip(prepared.plan.as_ref())?;
            let grids: Vec<_> =
                plan.grids.iter().map(|grid| [grid.frames, grid.height, grid.width]).collect();
            let frames_per_patch = part
                .request
                .video
                .as_ref()
                .and(vision.video.as_ref())
                .map_or(1, |video| video.frames_per_patch);
            let mut layout = json!({"grids": grids, "frames_per_patch": frames_per_patch});
            if let Geometry::Packed(packed) = &vision.tower.geometry {
                layout["merge"] = json!(packed.merge);
                layout["window"] = json!(packed.window.map(|groups| groups * packed.merge));
                layout["window_index"] = json!(plan.window_index);
            }
            Some((part.suffix(), layout))
        };
        case.requests.iter().zip(prepared).filter_map(layout).collect()
    }

    fn judge(&self, reporter: &Reporter) -> Result<Option<Qualification>> {
        let (args, model) = (self.args, &self.model);
        self.describe_inputs(reporter)?;
        let mut port = self.start_port(reporter)?;
        let (reference, origin) = self.reference(reporter)?;
        for (case, prepared) in &self.cases {
            let mut stages = Vec::new();
            for part in &case.requests {
                let names = reference
                    .stage_names(&part.request)
                    .map_err(|error| error.about(format_args!("case {}", case.name)))?;
                stages
                    .extend(names.into_iter().chain(["tokens".to_owned()]).map(|name| name + &part.suffix()));
            }
            let prompt = case.requests[0]
                .request
                .text()
                .chars()
                .take(2000)
                .filter(|_| case.requests.len() == 1)
                .collect();
            reporter.send(Event::Planned(CaseReport {
                prompt,
                layouts: self.layouts(case, prepared),
                ..CaseReport::planned(case.name, stages)
            }));
        }

        let diagnosis = Diagnosis { folder: &reporter.folder, events: reporter, is_trace: false };
        let explain = |judged: &Judged<'_>, breach: &mut Breach| diagnosis.explain(judged, breach);
        let mut settings = Settings {
            keep_going: args.verdict.keep_going || self.context.is_scored,
            keep_tensors: args.verdict.keep_tensors,
            gate: self.gate(),
            end_tokens: &model.prompter.end_tokens,
            spell: &|tokens| model.prompter.decode(tokens),
            explain: (!args.no_diagnosis).then_some(&explain),
            folder: &reporter.folder,
            events: reporter,
        };
        let mut buckets = BTreeSet::new();
        for (index, (case, prepared)) in self.cases.iter().enumerate() {
            let mut judge = CaseJudge::new(case.name, settings);
            for (id, part) in case.requests.iter().enumerate() {
                let least_tokens =
                    if case.actions.contains(&Action::Cancel(id)) { 1 } else { part.request.max_new_tokens };
                judge.add_request(part.suffix(), reference.open(&part.request)?, least_tokens, part.repeats);
            }
            let has_breach = match &mut port {
                Port::Mlx(run) => judge
                    .judge(&mut run.request(index, reference.stage_names(&case.requests[0].request)?)?)?,
                Port::Iree(engine) => {
                    buckets.extend(prepared.iter().flat_map(|prepared| engine.buckets(prepared)));
                    engine.poison_freed_slots = case.name == LIFECYCLE;
                    self.fault.inspect(|fault| fault.wrap_decode(engine));
                    let schedule = Schedule { engine, requests: prepared, actions: &case.actions };
                    judge.judge(&mut WithFault { schedule, fault: self.fault, model })?
                }
            };
            if has_breach {
                settings.explain = None;
                if !args.verdict.keep_going {
                    return Ok(None);
                }
            }
        }
        Ok(Some(Qualification::new(&self.checkpoint, model, origin, buckets)))
    }
}

struct WithFault<'a, 'm> {
    schedule: Schedule<'a, 'm>,
    fault: Option<&'a Fault>,
    model: &'a Model,
}

impl Subject for WithFault<'_, '_> {
    fn run(&mut self, sink: &mut dyn StageSink) -> Flow {
        self.schedule.run(&mut Wrapped {
            fault: self.fault,
            model: self.model,
            listener: sink,
            earlier: Default::default(),
        })
    }
}
