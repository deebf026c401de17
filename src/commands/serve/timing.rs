//! `parity time`: the engine's own speed, for `tools/bench`. It is no part of the public commands.

use std::collections::HashMap;
use std::time::Instant;

use clap::Args;
use serde_json::{Value, json};

use super::InferenceArgs;
use super::worker::{Unwatched, failure};
use crate::commands::options::MediaArgs;
use crate::error::{Result, refuse};
use crate::plan::{Flow, Halt, StageOutput, StageSink};
use crate::ports::iree::decoder::CacheShape;
use crate::ports::iree::engine::Engine;
use crate::ports::iree::{Prepared, buckets};
use crate::report::say;

#[derive(Args, Debug)]
pub struct TimingArgs {
    #[command(flatten)]
    inference: InferenceArgs,
    #[command(flatten)]
    media: MediaArgs,
    /// Time decoding in this many slots, and not the prompt
    #[arg(long)]
    slots: Option<usize>,
    /// End the prompt's timing at this stage
    #[arg(long, default_value = "logits")]
    until: String,
    #[arg(long, default_value_t = 1)]
    rounds: usize,
}

/// Notes when each stage ends.
struct Laps<'a> {
    start: Instant,
    seconds: HashMap<String, f64>,
    until: &'a str,
}

impl StageSink for Laps<'_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<crate::tensor::Tensor>> {
        let name = output.id.to_string();
        self.seconds.insert(name.clone(), self.start.elapsed().as_secs_f64());
        if name == self.until { Err(Halt::Stopped) } else { Ok(None) }
    }
}

fn time_prompt(engine: &mut Engine<'_>, prepared: &Prepared, until: &str) -> Flow<Value> {
    let mut laps = Laps { start: Instant::now(), seconds: HashMap::new(), until };
    match engine.admit(0, prepared, &mut laps) {
        Ok(_) | Err(Halt::Stopped) => Ok(json!(laps.seconds)),
        Err(failed) => Err(failed),
    }
}

fn time_decoding(engine: &mut Engine<'_>, prepared: &Prepared) -> Flow<Value> {
    let sink = &mut Unwatched(&|| false);
    for request in 0..engine.shape.slots {
        engine.admit(request, prepared, sink)?;
    }
    let (start, mut tokens) = (Instant::now(), 0);
    while engine.active() > 0 {
        tokens += engine.step(sink)?.len();
    }
    Ok(json!({"tokens_per_second": tokens as f64 / start.elapsed().as_secs_f64()}))
}

/// Prints a line of JSON for each round. Programs and weights are in place before the first.
pub fn run(args: &TimingArgs) -> Result<()> {
    let Some(request) = args.media.request(1)? else { refuse!("there is nothing to time. Give --prompt.") };
    let (_checkpoint, mut model, _) = args.inference.load()?;
    model.prompter.end_tokens.clear();
    let prepared = model.prepare(&request)?;
    let shape =
        CacheShape { slots: args.slots.unwrap_or(1), context: buckets::rows(prepared.context_needed()) };
    let mut engine = Engine::new(&model, args.inference.port_args.target(), shape, Box::new(|_| ()))?;
    engine.warm_up(&prepared, &|| true)?;
    for _ in 0..args.rounds {
        engine.reset();
        let timed = match args.slots {
            Some(_) => time_decoding(&mut engine, &prepared),
            None => time_prompt(&mut engine, &prepared, &args.until),
        };
        say(format!("{}\n", timed.map_err(failure)?));
    }
    Ok(())
}
