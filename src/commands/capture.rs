//! `parity capture`: the oracle's own trace, with inputs to feed a port and names to dump it under.

use std::path::PathBuf;

use clap::Args;

use super::options::{MediaArgs, ModelArgs, OracleArgs, SoundArgs};
use crate::checkpoint::{Checkpoint, Needs};
use crate::error::{Result, refuse};
use crate::files::folders;
use crate::formats::capture;
use crate::plan::request::Request;
use crate::ports::iree::fixture::DEFAULT_GEOMETRY;
use crate::ports::iree::media::decode;
use crate::references::oracle::ModelOracle;
use crate::report::{Progress, say_line};
use crate::tensor::DType;

#[derive(Args)]
pub struct CaptureArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    sound: SoundArgs,
    #[command(flatten)]
    oracle: OracleArgs,
    /// f32, bf16 or f16
    #[arg(long, value_parser = DType::parse_compute, default_value = "f32")]
    dtype: DType,
    /// Write a folder of traces, on the inputs that would expose this model's faults
    #[arg(long)]
    suite: bool,
    /// The .safetensors file to write or, with --suite, the folder; it must be new
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
}

impl CaptureArgs {
    fn checkpoint(&self) -> Result<Checkpoint> {
        self.model.checkpoint(Needs::WeightsForTheOracle, DEFAULT_GEOMETRY, None)
    }
}

pub fn run(args: &CaptureArgs) -> Result<()> {
    if args.suite {
        return suite(args);
    }
    if args.out.exists() {
        refuse!("{} exists. Name a new file, or remove it yourself.", args.out.display());
    }
    if args.out.extension().is_some_and(|extension| extension == "npz" || extension == "npy") {
        refuse!("a capture is a safetensors file. Give --out that extension.");
    }
    let Some(request) = args.sound.request(&args.media)? else {
        refuse!("there is nothing to run. Give --prompt, --image or both, or --audio.")
    };
    request.files().try_for_each(decode::check)?;
    args.oracle.start()?;
    let (checkpoint, progress) = (args.checkpoint()?, Progress::start());
    progress.show("running the oracle");
    let tensors =
        ModelOracle::load(&checkpoint, args.oracle.trust_remote_code)?.capture(&request, args.dtype)?;
    capture::write(&args.out, &tensors)?;
    drop(progress);
    let shown = tensors.iter().filter(|(name, _)| !name.starts_with("step."));
    shown.for_each(|(name, tensor)| say_line(format!("{name:<56} {tensor:?}")));
    say_line(format!("wrote {} tensors to {}", tensors.len(), args.out.display()));
    Ok(())
}

fn suite(args: &CaptureArgs) -> Result<()> {
    folders::refuse_occupied(&args.out)?;
    let request = args.sound.request(&args.media)?;
    request.iter().flat_map(Request::files).try_for_each(decode::check)?;
    args.oracle.start()?;
    let (checkpoint, progress) = (args.checkpoint()?, Progress::start());
    let oracle = ModelOracle::load(&checkpoint, args.oracle.trust_remote_code)?;
    let (cases, notes) = oracle.plan_suite(request.as_ref())?;
    folders::publish(&args.out, false, |draft| {
        cases.iter().enumerate().try_for_each(|(index, case)| {
            progress.show(&format!("running {}", case.purpose));
            let tensors = oracle.capture_case(index, args.dtype).map_err(|error| error.about(&case.name))?;
            capture::write(&draft.join(format!("{}.safetensors", case.name)), &tensors)
        })
    })?;
    drop(progress);
    cases.iter().for_each(|case| say_line(format!("{:<20} {}", case.name, case.purpose)));
    notes.iter().for_each(|note| say_line(format!("note: {note}")));
    say_line(format!("wrote {} traces to {}", cases.len(), args.out.display()));
    Ok(())
}
