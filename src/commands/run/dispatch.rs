//! Picks the kind of run: a StableHLO module's, which needs no model, a server's, or any other.

use super::{RunArgs, against_a_model, served, stablehlo};
use crate::commands::Context;
use crate::error::Result;
use crate::files::folders;
use crate::host::stopwatch::Stopwatch;
use crate::plan::Report;
use crate::ports;

pub fn run(args: &RunArgs, context: &Context) -> Result<Report> {
    let stopwatch = Stopwatch::start();
    args.verdict.out.as_deref().map(folders::refuse_occupied).transpose()?;
    args.server.check(args.runtime())?;
    match args.runtime().name {
        name if name == ports::stablehlo::RUNTIME.name && args.hunt.is_none() => {
            stablehlo::run(args, context, &stopwatch)
        }
        name if name == ports::openai::RUNTIME.name => served::run(args, context, &stopwatch),
        _ => against_a_model(args, context, &stopwatch),
    }
}
