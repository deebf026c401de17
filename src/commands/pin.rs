//! `parity pin`: records a checkpoint, its cases and the oracle's versions in a lock file.

use std::path::PathBuf;

use clap::Args;

use super::lock::{self, Lock, Pin};
use super::options::{MediaArgs, ModelArgs, OracleArgs};
use crate::error::Result;
use crate::plan::Case;
use crate::ports::iree::Model;
use crate::ports::iree::families::Family;
use crate::ports::iree::fixture::cases;
use crate::references::oracle::Interpreter;
use crate::report::say_line;
use crate::tensor::DType;

#[derive(Args)]
pub struct PinArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    oracle: OracleArgs,
    /// The lock file; its other models stay as they are
    #[arg(long, default_value = lock::DEFAULT_FILE, value_name = "FILE")]
    lock: PathBuf,
}

pub fn run(args: &PinArgs) -> Result<()> {
    args.oracle.start()?;
    let checkpoint = args.model.open()?;
    let mut cases = Vec::new();
    // A model with no built-in family has no cases, and can still be pinned for its traces.
    if Family::of(&checkpoint).is_ok() {
        let model = Model::read(&checkpoint, DType::F32, args.model.spec_options())?;
        cases.extend(cases::all(&model.spec, 1));
        cases.extend(args.media.request(1)?.map(|request| Case::single("custom", request)));
    }
    let pin = Pin::new(&checkpoint, Case::hashes(&cases), &Interpreter::get()?.versions)?;
    let change = Lock::update(&args.lock, args.model.model.as_deref(), &checkpoint, pin)?;
    let change = change.map(|(name, change)| format!("; {name} {change}")).unwrap_or_default();
    say_line(format!("pinned {} in {}{change}", checkpoint.label, args.lock.display()));
    Ok(())
}
