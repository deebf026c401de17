//! `parity twin`: a small checkpoint that stands in for a large one.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};

use crate::error::Result;
use crate::files::folders;
use crate::ports::adapter::twin::Original;
use crate::report::{Progress, say_line};

#[derive(Args)]
#[command(group(ArgGroup::new("original").required(true).args(["model", "architecture"])))]
pub struct TwinArgs {
    /// A checkpoint folder, or a hub id with an optional @revision; its weights are not read
    #[arg(long)]
    model: Option<PathBuf>,
    /// In place of a model, a config's `model_type`, with a made-up tokenizer
    #[arg(long, value_name = "MODEL_TYPE")]
    architecture: Option<String>,
    /// The hidden size, which the other sizes follow. llama.cpp's K types need a multiple of 256
    #[arg(long, value_parser = width_parser(), default_value = "256", value_name = "N")]
    width: usize,
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// The twin's folder, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

fn width_parser() -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(["64", "128", "256", "512"]).try_map(|width| width.parse::<usize>())
}

pub fn run(args: &TwinArgs) -> Result<()> {
    folders::refuse_occupied(&args.out)?;
    let original = match &args.model {
        Some(model) => Original::of_model(model)?,
        None => Original::of_architecture(args.architecture.as_deref().unwrap_or_default().trim()),
    };
    let progress = Progress::start();
    progress.show("writing seeded weights");
    let mut record = None;
    folders::publish(&args.out, false, |draft| {
        original.job(args.width, args.seed, draft).run().map(|written| record = Some(written))
    })?;
    drop(progress);
    let (weights, changes) = record.map(|record| (record.weights, record.changes)).unwrap_or_default();
    say_line(format!(
        "wrote a twin of {} to {}, with {:.1} million seeded weights. In config.json, {}",
        original.label,
        args.out.display(),
        weights as f64 / 1e6,
        if changes.is_empty() { "nothing is changed." } else { "these are changed:" }
    ));
    changes.iter().for_each(|change| say_line(format!("  {change}")));
    Ok(())
}
