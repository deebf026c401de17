//! `parity run`: puts a system under test, a reference and the judge together.

mod args;
mod changes;
mod describe;
mod dispatch;
mod guide;
mod live;
mod reference;
mod reproducer_weights;
mod served;
mod stablehlo;
mod watching;

use std::cell::Cell;

pub use args::{RunArgs, runtime_parser};
pub(super) use describe::describe_checkpoint;
pub use dispatch::run;
pub use watching::watch;

use super::Context;
use super::first_stages::FirstStages;
use super::lock::{Lock, Pin};
use super::weights;
use crate::checkpoint::{Checkpoint, Needs};
use crate::diagnosis::Diagnosis;
use crate::error::{Result, refuse};
use crate::host::stopwatch::Stopwatch;
use crate::judge::{self, FixedLimit, Judged, Settings};
use crate::operations::{self, KeepingGraphs};
use crate::plan::provenance::Provenance;
use crate::plan::{
    Breach, Case, Event, Events, Naming, Port, Reference, Report, Tolerance, Verdict, Vocabulary,
};
use crate::ports::iree::fixture::{DEFAULT_GEOMETRY, GOLDEN_GEOMETRY};
use crate::ports::{Candidate, Started};
use crate::references::oracle::{Interpreter, ModelOracle};
use crate::report::{Reporter, tell};
use crate::tensor::DType;

/// The gate in common use, which the selftest scores beside the contract.
const USUAL_GATE: Tolerance = Tolerance { atol: 0.02, rtol: 0.02 };

fn against_a_model(args: &RunArgs, context: &Context, stopwatch: &Stopwatch) -> Result<Report> {
    if args.golden && args.port_args.dtype() != DType::F32 {
        refuse!(
            "goldens are f32. Leave out --golden to judge {} against the live oracle.",
            args.port_args.dtype()
        );
    }
    args.oracle.choose()?;
    if args.reference.is_some() {
        Interpreter::leave_out_transformers();
    }
    if !args.golden {
        Interpreter::start_in_background();
    }

    let lock = Lock::find(args.lock.as_deref())?.filter(|_| args.reference.is_none());
    let geometry = if args.golden && args.golden_dir.is_none() { GOLDEN_GEOMETRY } else { DEFAULT_GEOMETRY };
    let needs = if args.trace.is_some() { Needs::WeightsForTheOracle } else { Needs::Weights };
    let open_checkpoint = || match &args.reference {
        Some(function) => Checkpoint::of_function(function),
        None => args.model.checkpoint(needs, geometry, lock.as_ref()),
    };
    let candidate = (args.runtime().read)(&args.job(&open_checkpoint)?)?;
    let checkpoint = candidate.checkpoint();
    let pin = lock
        .as_ref()
        .map(|lock| lock.pin_for(args.model.model.as_deref(), checkpoint))
        .transpose()?
        .flatten();
    if let Some(pin) = pin {
        pin.check_files(checkpoint)?;
        pin.check_cases(&Case::hashes(candidate.cases()))?;
    }

    let heading = candidate.heading();
    let against = match &args.reference {
        Some(_) => "the module in eager torch",
        None if args.golden => "goldens",
        None => "Hugging Face eager",
    };
    let header = Report {
        title: format!("{}: {}, against {against}", checkpoint.label, heading.subject),
        family: Some(heading.family),
        dtype: Some(heading.dtype.to_string()),
        require_coverage: args.require_coverage,
        partial: args.partial,
        own_captures: candidate.own_captures(),
        ..Report::default()
    };
    let mut origin = String::new();
    let report = context.report(args.verdict.out.as_deref(), &heading.short_name, header, |reporter| {
        let run = Run { args, context, candidate: &*candidate, pin, reporter, model: Cell::new(None) };
        let judged = run.judge().map(|used| origin = used);
        reporter.send(Event::Provenance(Provenance::Seconds(stopwatch.seconds())));
        judged
    })?;
    if let (Some(map), false) = (&report.proposed_map, context.is_quiet) {
        tell(format!(
            "\nThe trace's values fit the model in another layout. If that is the port's, pass this with --map:\n\n{map}"
        ));
    }
    // The verdict stands whatever becomes of the record of it.
    if report.verdict == Verdict::Pass
        && let Err(error) = candidate.passed(&origin)
    {
        tell(format!("warning: {error}"));
    }
    Ok(report)
}

struct Run<'a> {
    args: &'a RunArgs,
    context: &'a Context,
    candidate: &'a dyn Candidate,
    pin: Option<&'a Pin>,
    reporter: &'a Reporter,
    /// Loaded early, where a port asks about the model.
    model: Cell<Option<ModelOracle>>,
}

impl Run<'_> {
    /// Gives the reference's origin.
    fn judge(&self) -> Result<String> {
        let Self { args, candidate, reporter, .. } = *self;
        describe_checkpoint(candidate.checkpoint(), reporter)?;
        let events = FirstStages::new(reporter, candidate.first_case(), args.verdict.keep_going);
        if let Some(file) = candidate.weights(reporter)? {
            weights::judge(&events, file, candidate.checkpoint(), args.calibrated)?;
        }
        events.judge_identities(candidate.identities())?;
        if events.stops() {
            events.end_case();
            return Ok(String::new());
        }
        candidate.consult(self)?;
        if args.drives_port() {
            return self.drive(&events).map(|()| String::new());
        }
        self.judge_started(candidate.start(reporter, &|| !args.golden && !Interpreter::is_ready())?, &events)
    }

    fn judge_started(
        &self,
        Started { mut port, naming }: Started<'_>,
        events: &dyn Events,
    ) -> Result<String> {
        if self.args.keep_graphs {
            port = Box::new(KeepingGraphs::new(port, &self.reporter.folder));
        }
        let opened = self.open_reference(&naming)?;
        let vocabulary = match naming {
            Naming::Family(asked) => Some(asked.vocabulary),
            Naming::Modules(_) => None,
        };
        self.judge_against(&mut *port, &*opened.reference, vocabulary, events)?;
        Ok(opened.origin)
    }

    fn judge_against(
        &self,
        port: &mut dyn Port,
        reference: &dyn Reference,
        vocabulary: Option<&dyn Vocabulary>,
        events: &dyn Events,
    ) -> Result<()> {
        let Self { args, context, candidate, reporter, .. } = *self;
        let diagnosis =
            Diagnosis { folder: &reporter.folder, events: reporter, seconds: args.diagnosis_seconds };
        let explain = |judged: &Judged<'_>, breach: &mut Breach| {
            diagnosis.explain(judged, breach)?;
            operations::name_operation(judged, &reporter.folder, args.diagnosis_seconds, reporter, breach);
            let Some(folder) = breach.reproducer.as_ref().map(|name| reporter.folder.join(name)) else {
                return Ok(());
            };
            reproducer_weights::supply(&folder, judged, candidate.checkpoint(), args.reproducer_weights)
        };
        let scored = context.is_scored.then_some(FixedLimit { tolerance: USUAL_GATE, enforced: false });
        let settings = args.verdict.settings(reporter);
        let settings = Settings {
            finish_case: settings.finish_case || context.is_scored,
            fixed_limit: settings.fixed_limit.or(scored),
            vocabulary,
            below_floor: !args.no_below_floor,
            explain: (!args.no_diagnosis).then_some(&explain),
            events,
            ..settings
        };
        judge::judge(port, reference, settings)
    }
}
