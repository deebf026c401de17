//! `parity generate`: one request, streamed to stdout.

use std::sync::Arc;

use clap::Args;
use serde_json::json;

use super::InferenceArgs;
use super::answer::Answer;
use super::choice::Preferences;
use super::rules::Rules;
use super::worker::failure;
use crate::commands::options::MediaArgs;
use crate::commands::process::end_if_weights_changed;
use crate::error::{Result, refuse};
use crate::limits;
use crate::plan::{Flow, RequestId, StageOutput, StageSink};
use crate::ports::iree::buckets;
use crate::ports::iree::decoder::CacheShape;
use crate::ports::iree::engine::Engine;
use crate::report::{Progress, escape, say, tell};
use crate::tensor::Tensor;

const DEFAULT_NEW_TOKENS: usize = 128;

#[derive(Args, Debug)]
pub struct GenerateArgs {
    #[command(flatten)]
    inference: InferenceArgs,
    #[command(flatten)]
    media: MediaArgs,
    /// Print the tokens and the text as JSON, at the end
    #[arg(long)]
    json: bool,
}

/// Hands the answer its logits, if it needs them, and takes its choice.
struct Choosing<'a> {
    answer: Answer,
    on_stage: &'a dyn Fn(),
}

impl StageSink for Choosing<'_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        self.answer.see(&output);
        Ok(None)
    }

    fn token(&mut self, _: RequestId, token: u32) -> Flow<u32> {
        Ok(self.answer.choose().unwrap_or(token))
    }

    fn wants(&mut self, _: RequestId) -> Flow<bool> {
        (self.on_stage)();
        Ok(self.answer.needs_logits())
    }
}

pub fn run(args: &GenerateArgs) -> Result<()> {
    let Some(request) = args.media.request(DEFAULT_NEW_TOKENS)? else {
        refuse!("there is nothing to answer. Give --prompt.")
    };
    let (checkpoint, model, _) = args.inference.load()?;
    let rules = Arc::new(Rules::read(&checkpoint, model.prompter.end_tokens.clone())?);
    let prepared = model.prepare(&request)?;
    prepared.notes.iter().for_each(|note| tell(format!("warning: {note}")));
    let shape = CacheShape {
        slots: 1,
        context: buckets::rows(prepared.context_needed()).min(limits::CONTEXT_TOKENS),
    };

    let progress = std::cell::RefCell::new(Some(Progress::start()));
    let show = |activity: &str| progress.borrow().iter().for_each(|progress| progress.show(activity));
    let mut engine = Engine::new(
        &model,
        args.inference.port_args.target(),
        shape,
        Box::new(|title| show(&format!("compiling {title}"))),
    )?;
    let answer = Answer::new(&prepared.ids, rules, Preferences::default(), Vec::new());
    let sink = &mut Choosing { answer, on_stage: &|| show("reading the prompt") };
    let mut output = engine.admit(0, &prepared, sink).map_err(failure)?;
    progress.take();

    loop {
        end_if_weights_changed();
        let new = sink.answer.push(&model.prompter, output.token, output.finish.is_some()).text;
        let is_read =
            args.json || say(new.split('\t').map(escape::terminal_lines).collect::<Vec<_>>().join("\t"));
        if output.finish.is_some() || !is_read {
            break;
        }
        output = engine.step(sink).map_err(failure)?[0];
    }
    let tokens = sink.answer.tokens();
    let answer =
        json!({"tokens": tokens, "text": model.prompter.decode(tokens), "prompt_tokens": prepared.ids.len()});
    say(if args.json { format!("{answer}\n") } else { "\n".into() });
    Ok(())
}
