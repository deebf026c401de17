//! `parity weights`, and the same check where it comes first in a run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;

use super::Context;
use super::first_stages::FirstStages;
use super::lock::Lock;
use super::options::ModelArgs;
use super::run::describe_checkpoint;
use crate::checkpoint::{Checkpoint, Needs};
use crate::diagnosis;
use crate::error::Result;
use crate::files::text::file_name_for;
use crate::formats::safetensors;
use crate::judge::contract::CONTRACT;
use crate::judge::{Judged, Settings};
use crate::plan::weights::{WeightFile, weight_stage};
use crate::plan::{Breach, Event, Events, Report};
use crate::ports::adapter::weights::{Shipped, WeightPort};
use crate::ports::iree::fixture::DEFAULT_GEOMETRY;
use crate::references::weights::CheckpointWeights;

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
        let stages = FirstStages::new(reporter, CASE, args.keep_going);
        let reference =
            reference(&stages, shipped.read(&checkpoint, reporter)?, &checkpoint, args.calibrated);
        judge_against(&stages, &CheckpointWeights { is_run: false, ..reference })?;
        stages.end_case();
        Ok(())
    })
}

fn reference<'a>(
    stages: &FirstStages<'a>,
    file: &'a WeightFile,
    checkpoint: &'a Checkpoint,
    is_calibrated: bool,
) -> CheckpointWeights<'a> {
    let limits = CONTRACT.quantised_weights;
    CheckpointWeights { checkpoint, file, case: stages.case, is_calibrated, is_run: true, limits }
}

/// Judges the file that a run is about to use.
pub fn judge(
    stages: &FirstStages<'_>,
    file: &WeightFile,
    checkpoint: &Checkpoint,
    is_calibrated: bool,
) -> Result<()> {
    judge_against(stages, &reference(stages, file, checkpoint, is_calibrated))
}

fn judge_against(stages: &FirstStages<'_>, reference: &CheckpointWeights<'_>) -> Result<()> {
    let (reporter, case, file) = (stages.reporter, stages.case, reference.file);
    let explain = |judged: &Judged<'_>, breach: &mut Breach| {
        // The weights before this one are in the two files already, and as large as the model.
        if judged.is_first {
            let folder = reporter.folder.join("tensors").join(file_name_for(case));
            let pair =
                [("actual", judged.output.tensor.clone()), ("reference", judged.expected.truth.clone())];
            safetensors::write(&folder.join(format!("{}.safetensors", file_name_for(&breach.stage))), &pair)?;
        }
        diagnosis::weights::explain(reference, judged, breach)
    };
    let amend = |breach: &mut Breach| {
        if file.missing.iter().any(|name| weight_stage(name).to_string() == breach.stage) {
            breach.cause = Some(diagnosis::weights::missing());
        }
    };
    reporter.send(Event::Note(formats_note(file)));
    let settings = Settings { explain: Some(&explain), ..Settings::plain(reporter) };
    stages.leave_unjudged(&file.unread);
    stages.judge(&mut WeightPort(file), reference, settings, &amend)
}

fn formats_note(file: &WeightFile) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    file.weights.iter().for_each(|weight| *counts.entry(&weight.format).or_default() += 1);
    let formats: Vec<String> = counts.iter().map(|(format, count)| format!("{count} as {format}")).collect();
    format!("the file's {} weights are judged by their formats: {}", file.weights.len(), formats.join(", "))
}
