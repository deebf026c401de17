//! Opens the reference that fits a port's names and the flags.

use super::{Run, RunArgs};
use crate::commands::golden;
use crate::commands::lock::Pin;
use crate::error::{Result, refuse};
use crate::host::python::Versions;
use crate::plan::provenance::Provenance;
use crate::plan::{Event, Events, FamilyCases, Naming, Reference, TracedCases};
use crate::ports::iree::families::Family;
use crate::references::golden::{Golden, GoldenReference};
use crate::references::oracle::{Cluster, FamilyOracle, Interpreter, Passes, TraceOracle};

pub struct Opened<'a> {
    pub reference: Box<dyn Reference + 'a>,
    /// `native`, `assembled`, `remote code` or `golden`.
    pub origin: String,
    /// Declared last, so that it outlives the reference.
    _cluster: Option<Cluster>,
}

impl Run<'_> {
    pub(super) fn open_reference<'a>(&self, naming: &Naming<'a>) -> Result<Opened<'a>> {
        if self.args.fast {
            let note =
                "--fast left out total error, cosine and quantisation loss, except at stages near a limit";
            self.reporter.send(Event::Note(note.into()));
        }
        match naming {
            Naming::Family(_) if self.args.ray.is_some() => refuse!(
                "--ray needs every stage's input at the start, as a trace has them, and this port runs in step with the oracle. Leave out --ray."
            ),
            Naming::Family(asked) if self.args.golden => self.goldens(*asked),
            Naming::Family(asked) => self.family_oracle(*asked),
            Naming::Modules(traces) => self.trace_oracle(traces),
        }
    }

    fn goldens<'a>(&self, asked: FamilyCases<'a>) -> Result<Opened<'a>> {
        let golden = Golden::open(asked.family, self.args.golden_dir.as_deref())?;
        golden.check_checkpoint(self.candidate.checkpoint(), asked.max_patches)?;
        self.describe_oracle(&golden.manifest.origin, &golden.manifest.oracle);
        self.reporter.send(Event::Provenance(Provenance::Golden(golden.manifest.digest())));
        Ok(Opened {
            reference: Box::new(GoldenReference { golden, asked }),
            origin: "golden".into(),
            _cluster: None,
        })
    }

    fn family_oracle<'a>(&self, asked: FamilyCases<'a>) -> Result<Opened<'a>> {
        let oracle = self.load_family_oracle(asked)?;
        Ok(Opened { origin: oracle.origin().to_owned(), reference: Box::new(oracle), _cluster: None })
    }

    pub(super) fn load_family_oracle<'a>(&self, asked: FamilyCases<'a>) -> Result<FamilyOracle<'a>> {
        let (args, checkpoint, versions) = (self.args, self.candidate.checkpoint(), self.start_python()?);
        let trust = args.oracle.trust_remote_code;
        let own_goldens = args.golden_dir.as_deref().map(|folder| (folder, checkpoint));
        // The built-in goldens say nothing of a checkpoint's own code.
        let runs_own_code =
            trust && checkpoint.has_own_code() && !Family::named(asked.family)?.has_native_oracle;
        if own_goldens.is_some() || !runs_own_code {
            let agreement =
                golden::notice_moved_oracle(asked.family, own_goldens, args.media.request(1)?, trust)?;
            agreement.into_iter().for_each(|note| self.reporter.send(Event::Note(note)));
        }

        let oracle = FamilyOracle::load(checkpoint, asked, self.passes(), trust)?;
        self.describe_oracle(oracle.origin(), versions);
        Ok(oracle)
    }

    fn trace_oracle<'a>(&self, traces: &TracedCases<'_>) -> Result<Opened<'a>> {
        let versions = self.start_python()?;
        let cluster = self.args.ray.as_deref().map(Cluster::join).transpose()?;
        if let Some(Cluster { workers }) = &cluster {
            self.reporter.send(Event::Activity(format!("starting {workers} Ray workers")));
        }
        let model = self.take_model()?;
        let origin = model.origin().to_owned();
        self.describe_oracle(&origin, versions);
        traces.weights.as_deref().map(|weights| model.lay_over(weights)).transpose()?;
        let passes = Passes { unquantised: traces.weights.is_some(), ..self.passes() };
        let oracle = TraceOracle::new(model, &traces.cases, passes, self.reporter)?;
        Ok(Opened { reference: Box::new(oracle), origin, _cluster: cluster })
    }

    pub(super) fn passes(&self) -> Passes {
        let is_gated = self.args.verdict.tolerance().is_some();
        Passes {
            chained: true,
            chained_truth: is_gated,
            unquantised: false,
            on_demand: self.args.fast,
            fast_path: false,
            fused: !is_gated && !self.context.is_scored,
        }
    }

    pub(super) fn start_python(&self) -> Result<&'static Versions> {
        start_python(self.args, self.pin, self.reporter)
    }

    fn describe_oracle(&self, origin: &str, versions: &Versions) {
        let facts =
            Provenance::Oracle { origin: origin.into(), attention: "eager", versions: versions.clone() };
        self.reporter.send(Event::Provenance(facts));
        if origin == "assembled" {
            let note = "this oracle is assembled from transformers' parts, and has not been run against the published checkpoint's own code";
            self.reporter.send(Event::Note(note.into()));
        }
    }
}

pub(super) fn start_python(
    args: &RunArgs,
    pin: Option<&Pin>,
    reporter: &dyn Events,
) -> Result<&'static Versions> {
    reporter.send(Event::Activity("importing torch and transformers".into()));
    let interpreter = Interpreter::get()?;
    let device = args.oracle_device.as_deref().unwrap_or("cpu");
    interpreter.use_device(device)?;
    if device != "cpu" {
        reporter.send(Event::Note(format!("the oracle's products ran on {device}, with TF32 off")));
    }
    let versions = &interpreter.versions;
    pin.map(|pin| pin.check_oracle(versions)).transpose()?;
    reporter.send(Event::Activity("loading the oracle".into()));
    Ok(versions)
}
