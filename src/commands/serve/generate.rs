//! `parity generate`: one request, streamed to stdout.

use clap::Args;
use serde_json::json;

use super::InferenceArgs;
use super::text::TextStream;
use super::worker::{Unwatched, failure};
use crate::commands::options::MediaArgs;
use crate::commands::process::end_if_weights_changed;
use crate::error::{Result, refuse};
use crate::limits;
use crate::ports::iree::buckets;
use crate::ports::iree::decoder::CacheShape;
use crate::ports::iree::engine::Engine;
use crate::report::{Progress, escape, say, tell};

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

pub fn run(args: &GenerateArgs) -> Result<()> {
    let Some(request) = args.media.request(DEFAULT_NEW_TOKENS)? else {
        refuse!("there is nothing to answer. Give --prompt.")
    };
    let (_checkpoint, model, _) = args.inference.load()?;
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
    let sink = &mut Unwatched(&|| {
        show("reading the prompt");
        false
    });
    let mut output = engine.admit(0, &prepared, sink).map_err(failure)?;
    progress.take();

    let mut text = TextStream::default();
    loop {
        end_if_weights_changed();
        let new = text.push(&model.prompter, output.token, output.finish.is_some());
        let is_read =
            args.json || say(new.split('\t').map(escape::terminal_lines).collect::<Vec<_>>().join("\t"));
        if output.finish.is_some() || !is_read {
            break;
        }
        output = engine.step(sink).map_err(failure)?[0];
    }
    let answer = json!({"tokens": text.tokens, "text": model.prompter.decode(&text.tokens), "prompt_tokens": prepared.ids.len()});
    say(if args.json { format!("{answer}\n") } else { "\n".into() });
    Ok(())
}
