//! `parity golden`: records goldens from the live oracle, and checks that it still agrees with them.

mod check;
mod record;
mod requests;

use std::path::PathBuf;

pub use check::notice_moved_oracle;
use clap::{Args, Subcommand};

use super::options::{MediaArgs, ModelArgs, OracleArgs};
use crate::checkpoint::Needs;
use crate::error::Result;
use crate::ports::iree::Model;
use crate::ports::iree::fixture::{self, DEFAULT_GEOMETRY, GOLDEN_GEOMETRY};
use crate::references::golden::Golden;
use crate::report::say_line;
use crate::tensor::DType;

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

pub fn run(command: &GoldenCommand) -> Result<()> {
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
            record::record(
                &checkpoint,
                &model,
                options,
                &fixture::cases::chosen(
                    &model.spec,
                    args.media.request(1)?,
                    args.media.max_new_tokens,
                    cases,
                )?,
                out,
                *overwrite,
                trust,
            )?
            .into_iter()
            .for_each(say_line);
            say_line(format!("wrote goldens to {}", out.display()));
        }
        GoldenCommand::Check { golden_dir, .. } => {
            let agreed = check::check(
                &Golden::open(model.family.name, golden_dir.as_deref())?,
                &checkpoint,
                args.media.request(1)?,
                trust,
            )?;
            say_line(format!("the oracle agrees with {agreed} recorded stages"));
        }
    }
    Ok(())
}
