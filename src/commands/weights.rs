//! `parity weights`, and the same check where it comes first in a run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;

use super::Context;
use super::lock::Lock;
use super::options::ModelArgs;
use super::run::describe_checkpoint;
use crate::checkpoint::{Checkpoint, Needs};
use crate::diagnosis;
use crate::error::Result;
use crate::files::text::file_name_for;
use crate::formats::safetensors;
use crate::judge::{self, Judged, Settings};
use crate::plan::weights::{WeightFile, weight_stage};
use crate::plan::{Breach, Coverage, Event, Events, Reference, Report};
use crate::ports::adapter::weights::{Shipped, WeightPort};
use crate::ports::iree::fixture::DEFAULT_GEOMETRY;
use crate::references::weights::CheckpointWeights;
use crate::report::Reporter;

const CASE: &str = "weights";

#[derive(Args, Debug)]
pub struct WeightsArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// A GGUF, ONNX or safetensors file, or a folder of safetensors shards
    file: PathBuf,
    /// The weights were moved on purpose, as GPTQ and AWQ move them
    #[arg(long)]
    calibrated: bool,
    /// After a breach, go on, and list every wrong weight
    #[arg(long)]
    keep_going: bool,
    /// The report's folder, which must be new or empty [default: a new one under reports/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: &WeightsArgs, context: &Context) -> Result<Report> {
    let shipped = Shipped::whole(&args.file)?;
    let checkpoint = args.model.checkpoint(Needs::Weights, DEFAULT_GEOMETRY, Lock::find(None)?.as_ref())?;
    let header = Report {
        title: format!(
            "{}: the weights of {}, against the checkpoint's",
            checkpoint.label,
            args.file.display()
        ),
        family: checkpoint.model_type().ok(),
        ..Report::default()
    };
    context.report(args.out.as_deref(), CASE, header, |reporter| {
        describe_checkpoint(&checkpoint, reporter)?;
        let check = WeightCheck {
            file: shipped.read(&checkpoint, reporter)?,
            checkpoint: &checkpoint,
            is_calibrated: args.calibrated,
            keep_going: args.keep_going,
        };
        let events = WeightsFirst::new(reporter);
        if events.judge(&check, CASE)? {
            events.end_case();
        }
        Ok(())
    })
}

pub struct WeightCheck<'a> {
    pub file: &'a WeightFile,
    pub checkpoint: &'a Checkpoint,
    pub is_calibrated: bool,
    pub keep_going: bool,
}

/// Makes a file's weights the first stages of a run's first case. They are judged before the
/// model's stages are known, since a runtime may not even load a file whose weights are wrong.
pub struct WeightsFirst<'a> {
    reporter: &'a Reporter,
    /// Whether the first case holds the weights, and waits for the model's stages.
    is_open: Cell<bool>,
    /// The weights that nothing checks.
    trusted: RefCell<Vec<String>>,
}

impl<'a> WeightsFirst<'a> {
    pub fn new(reporter: &'a Reporter) -> Self {
        Self { reporter, is_open: Cell::new(false), trusted: RefCell::default() }
    }

    /// Says whether the run is to go on.
    pub fn judge(&self, check: &WeightCheck<'_>, case: &str) -> Result<bool> {
        let WeightCheck { file, checkpoint, is_calibrated, keep_going } = *check;
        let reference = CheckpointWeights { checkpoint, file, case, is_calibrated };
        let explain = |judged: &Judged<'_>, breach: &mut Breach| {
            // The weights before this one are in the two files already, and as large as the model.
            if judged.is_first {
                let folder = self.reporter.folder.join("tensors").join(file_name_for(case));
                let pair =
                    [("actual", judged.output.tensor.clone()), ("reference", judged.expected.truth.clone())];
                safetensors::write(
                    &folder.join(format!("{}.safetensors", file_name_for(&breach.stage))),
                    &pair,
                )?;
            }
            diagnosis::weights::explain(&reference, judged, breach)
        };
        self.reporter.send(Event::Note(formats_note(file)));
        let events = DuringWeights { reporter: self.reporter, file, has_breach: Cell::new(false) };
        let settings =
            Settings { finish_case: keep_going, explain: Some(&explain), ..Settings::plain(&events) };
        judge::judge(&mut WeightPort(file), &reference, settings)?;

        let requests = reference.plans()?.into_iter().flat_map(|plan| plan.requests);
        self.trusted.replace(requests.flat_map(|request| request.gaps.trusted).collect());
        self.is_open.set(true);
        let goes_on = keep_going || !events.has_breach.get();
        if !goes_on {
            self.end_case();
        }
        Ok(goes_on)
    }

    fn end_case(&self) {
        self.reporter.send(Event::CaseEnded { case: 0, reason: Some("the run stopped before it".into()) });
    }
}

fn formats_note(file: &WeightFile) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    file.weights.iter().for_each(|weight| *counts.entry(&weight.format).or_default() += 1);
    let formats: Vec<String> = counts.iter().map(|(format, count)| format!("{count} as {format}")).collect();
    format!("the file's {} weights are judged by their formats: {}", file.weights.len(), formats.join(", "))
}

impl Events for WeightsFirst<'_> {
    fn send(&self, event: Event) {
        self.reporter.send(match event {
            Event::Planned(case) if self.is_open.replace(false) => {
                Event::PlanGrew { case: 0, stages: case.stages }
            }
            Event::Coverage(coverage) => {
                let trusted = [&coverage.trusted[..], &self.trusted.borrow()[..]].concat();
                Event::Coverage(Coverage { trusted, ..coverage })
            }
            other => other,
        });
    }
}

/// Keeps the case open when the last weight has been judged.
struct DuringWeights<'a> {
    reporter: &'a Reporter,
    file: &'a WeightFile,
    has_breach: Cell<bool>,
}

impl Events for DuringWeights<'_> {
    fn send(&self, mut event: Event) {
        if let Event::Breach(breach) = &mut event {
            self.has_breach.set(true);
            if self.file.missing.iter().any(|name| weight_stage(name).to_string() == breach.stage) {
                breach.cause = Some(diagnosis::weights::missing());
            }
        }
        if !matches!(event, Event::CaseEnded { .. }) {
            self.reporter.send(event);
        }
    }
}
