//! Picks the kind of run: a StableHLO module's, which needs no model, or any other.

use super::{RunArgs, against_a_model, stablehlo};
use crate::commands::Context;
use crate::error::Result;
use crate::files::folders;
use crate::host::stopwatch::Stopwatch;
use crate::plan::Report;

pub fn run(args: &RunArgs, context: &Context) -> Result<Report> {
    let stopwatch = Stopwatch::start();
    args.verdict.out.as_deref().map(folders::refuse_occupied).transpose()?;
    match args.runtime().name == crate::ports::stablehlo::RUNTIME.name {
        true => stablehlo::run(args, context, &stopwatch),
        false => against_a_model(args, context, &stopwatch),
    }
}
