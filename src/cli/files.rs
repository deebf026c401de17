//! The commands that write a file or a folder for later use.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use crate::checkpoint::Needs;
use crate::error::{Result, refuse};
use crate::files::folders;
use crate::fixture::{DEFAULT_GEOMETRY, Fixture, GOLDEN_GEOMETRY};
use crate::formats::safetensors;
use crate::golden::{self, Golden};
use crate::oracle::{Interpreter, ModelOracle};
use crate::port::Model;
use crate::port::families::Family;
use crate::port::media::decode;
use crate::report::{Progress, escape, say};
use crate::run::builtin::chosen_cases;
use crate::run::pin::{self, Lock, Pin};
use crate::run::{MediaArgs, ModelArgs};
use crate::tensor::DType;

fn say_line(line: String) {
    say(escape::terminal(&line) + "\n");
}

#[derive(Args)]
pub struct OracleArgs {
    /// Run the checkpoint's own modelling code as the oracle
    #[arg(long)]
    trust_remote_code: bool,
    /// The oracle's Python environment, of the same Python version
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl OracleArgs {
    fn start(&self) -> Result<()> {
        self.python.as_deref().map(Interpreter::choose).transpose()?;
        Interpreter::start_in_background();
        Ok(())
    }
}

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

pub fn capture(args: &CaptureArgs) -> Result<()> {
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

#[derive(Args)]
pub struct FixtureArgs {
    #[arg(long, value_name = "F")]
    family: String,
    /// `parity families` lists each family's geometries
    #[arg(long, default_value = DEFAULT_GEOMETRY, value_name = "NAME")]
    geometry: String,
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// The checkpoint's folder, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn fixture(args: &FixtureArgs) -> Result<()> {
    let fixture = Fixture { family: Family::named(&args.family)?, geometry: &args.geometry, seed: args.seed };
    folders::refuse_occupied(&args.out)?;
    let progress = Progress::start();
    progress.show("writing seeded weights");
    folders::publish(&args.out, false, |draft| fixture.write(draft, true))?;
    drop(progress);
    say_line(format!("wrote a seeded {} checkpoint to {}", fixture.family.name, args.out.display()));
    Ok(())
}

#[derive(Args)]
pub struct PinArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    oracle: OracleArgs,
    /// The lock file; its other models stay as they are
    #[arg(long, default_value = pin::DEFAULT_FILE, value_name = "FILE")]
    lock: PathBuf,
}

pub fn pin(args: &PinArgs) -> Result<()> {
    args.oracle.start()?;
    let checkpoint = args.model.open()?;
    let mut cases = Vec::new();
    // A model with no built-in family has no cases, and can still be pinned for its traces.
    if Family::of(&checkpoint).is_ok() {
        let model = Model::read(&checkpoint, DType::F32, args.model.spec_options())?;
        cases.extend(chosen_cases(&model, &MediaArgs::default(), &[])?.into_iter().chain(chosen_cases(
            &model,
            &args.media,
            &[],
        )?));
    }
    let pin = Pin::new(&checkpoint, pin::case_hashes(&cases), &Interpreter::get()?.versions)?;
    let change = Lock::update(&args.lock, &args.model, &checkpoint, pin)?;
    let change = change.map(|(name, change)| format!("; {name} {change}")).unwrap_or_default();
    say_line(format!("pinned {} in {}{change}", checkpoint.label, args.lock.display()));
    Ok(())
}

#[derive(Args)]
pub struct GoldenArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    oracle: OracleArgs,
}

#[derive(Subcommand)]
pub enum GoldenCommand {
    /// Record the live oracle on a checkpoint's cases
    #[command(after_help = "Example:\n  parity golden record --model DIR --case multi_window --out goldens")]
    Record {
        #[command(flatten)]
        args: GoldenArgs,
        /// A built-in case; may be repeated [default: all]
        #[arg(long = "case", conflicts_with_all = ["images", "video", "prompt"], value_name = "NAME")]
        cases: Vec<String>,
        /// The goldens' folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Replace the goldens that are there, and show what changed
        #[arg(long)]
        overwrite: bool,
    },
    /// Check that the live oracle still agrees with goldens
    #[command(after_help = "Example:\n  parity golden check --family qwen2_5_vl")]
    Check {
        #[command(flatten)]
        args: GoldenArgs,
        /// Your own goldens [default: the family's built-in ones]
        #[arg(long, value_name = "DIR")]
        golden_dir: Option<PathBuf>,
    },
}

pub fn golden(command: &GoldenCommand) -> Result<()> {
    let (GoldenCommand::Record { args, .. } | GoldenCommand::Check { args, .. }) = command;
    args.oracle.start()?;
    let is_built_in = matches!(command, GoldenCommand::Check { golden_dir: None, .. });
    let checkpoint = args.model.checkpoint(
        Needs::Weights,
        if is_built_in { GOLDEN_GEOMETRY } else { DEFAULT_GEOMETRY },
        None,
    )?;
    let (options, trust) = (args.model.spec_options(), args.oracle.trust_remote_code);
    let model = Model::read(&checkpoint, DType::F32, options)?;
    match command {
        GoldenCommand::Record { cases, out, overwrite, .. } => {
            golden::record(
                &checkpoint,
                &model,
                options,
                &chosen_cases(&model, &args.media, cases)?,
                out,
                *overwrite,
                trust,
            )?
            .into_iter()
            .for_each(say_line);
            say_line(format!("wrote goldens to {}", out.display()));
        }
        GoldenCommand::Check { golden_dir, .. } => {
            let agreed = golden::check(
                &Golden::open(model.family, golden_dir.as_deref())?,
                &checkpoint,
                args.media.request(1)?,
                trust,
            )?;
            say_line(format!("the oracle agrees with {agreed} recorded stages"));
        }
    }
    Ok(())
}
