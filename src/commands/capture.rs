//! `parity capture`: the oracle's own trace, with inputs to feed a port and names to dump it under.

use std::path::PathBuf;

use clap::Args;

use super::options::{MediaArgs, ModelArgs, OracleArgs};
use crate::error::{Result, refuse};
use crate::formats::safetensors;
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
    oracle: OracleArgs,
    /// f32, bf16 or f16
    #[arg(long, value_parser = DType::parse_compute, default_value = "f32")]
    dtype: DType,
    /// The .safetensors file to write, which must be new
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(args: &CaptureArgs) -> Result<()> {
    if args.out.exists() {
        refuse!("{} exists. Name a new file, or remove it yourself.", args.out.display());
    }
    if args.out.extension().is_some_and(|extension| extension == "npz" || extension == "npy") {
        refuse!("a capture is a safetensors file. Give --out that extension.");
    }
    let Some(request) = args.media.request(1)? else {
        refuse!("there is nothing to run. Give --prompt, --image or both.")
    };
    request.files().try_for_each(decode::check)?;
    args.oracle.start()?;
    let (checkpoint, progress) = (args.model.open()?, Progress::start());
    progress.show("running the oracle");
    let tensors =
        ModelOracle::load(&checkpoint, args.oracle.trust_remote_code)?.capture(&request, args.dtype)?;
    safetensors::write(&args.out, &tensors)?;
    drop(progress);
    let shown = tensors.iter().filter(|(name, _)| !name.starts_with("step."));
    shown.for_each(|(name, tensor)| say_line(format!("{name:<56} {tensor:?}")));
    say_line(format!("wrote {} tensors to {}", tensors.len(), args.out.display()));
    Ok(())
}
