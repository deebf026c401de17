//! The inference path in service: `parity generate` and `parity serve`, on the engine that `run` verifies.

mod answer;
mod choice;
mod compile;
pub mod generate;
mod guard;
mod http;
pub mod openai;
mod rules;
mod text;
pub mod timing;
mod worker;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use clap::Args;

use crate::checkpoint::Checkpoint;
use crate::commands::options::{ModelArgs, PortArgs, positive_number};
use crate::error::{Error, Result, refuse};
use crate::files::text::shell_word;
use crate::limits;
use crate::ports::iree::Model;
use crate::ports::iree::decoder::CacheShape;
use crate::ports::iree::qualification::Qualification;
use crate::report::tell;

#[derive(Args, Debug)]
pub struct InferenceArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    port_args: PortArgs,
    /// Run although no passing `parity run` has qualified this model
    #[arg(long)]
    unqualified: bool,
}

#[derive(Args, Debug)]
pub struct ServeArgs {
    #[command(flatten)]
    inference: InferenceArgs,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// The TCP port; 0 takes any free one
    #[arg(long, default_value_t = 8000, value_name = "N")]
    port: u16,
    /// Requests that decode at once
    #[arg(long, default_value_t = 4, value_parser = positive_number(limits::SLOTS), value_name = "N")]
    slots: usize,
    /// Tokens in each slot, for prompt and answer together
    #[arg(long, default_value_t = 2048, value_parser = positive_number(limits::CONTEXT_TOKENS), value_name = "N")]
    context: usize,
    /// Requests that may wait for a slot; more get a 429
    #[arg(long, default_value_t = 64, value_parser = positive_number(4096), value_name = "N")]
    queue: usize,
    /// The most tokens that one picture may become [default: whatever fits the context]
    #[arg(long, value_parser = positive_number(limits::CONTEXT_TOKENS), value_name = "N")]
    max_image_tokens: Option<usize>,
}

impl InferenceArgs {
    fn run_command(&self) -> String {
        let words = [self.model.words(), self.port_args.words()].concat();
        format!("parity run {}", words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" "))
    }

    /// Fails closed. The record is `None` only under `--unqualified`.
    fn load(&self) -> Result<(Checkpoint, Model, Option<Qualification>)> {
        let checkpoint = self.model.open()?;
        let model = Model::read(&checkpoint, self.port_args.dtype(), self.model.spec_options())?;
        checkpoint.shards()?.warnings.iter().for_each(|warning| tell(format!("warning: {warning}")));
        if self.unqualified {
            return Ok((checkpoint, model, None));
        }
        let Some(record) = Qualification::find(&checkpoint, &model, &self.port_args.target())? else {
            refuse!(
                "no passing run has qualified {} in {} with these files, flags and device. Qualify it with\n\n    {}\n\nor pass --unqualified.",
                checkpoint.label,
                model.dtype,
                self.run_command()
            );
        };
        Ok((checkpoint, model, Some(record)))
    }
}

/// `is_draining` turns true when no new request may be taken.
pub fn serve(args: &ServeArgs, is_draining: fn() -> bool) -> Result<()> {
    let (checkpoint, mut model, record) = args.inference.load()?;
    // Each request says what ends it, so the engine stops only at a length.
    let rules = Arc::new(rules::Rules::read(&checkpoint, std::mem::take(&mut model.prompter.end_tokens))?);
    let guard = guard::ContextGuard::new(&model, args.context, args.max_image_tokens)?;
    guard.advice(&model).into_iter().for_each(|advice| tell(format!("warning: {advice}")));
    let (model, shape) = (Arc::new(model), CacheShape { slots: args.slots, context: args.context });
    let qualify =
        format!("{} --slots {} --context {}", args.inference.run_command(), args.slots, args.context);
    let (queue, worker) = worker::start(
        model.clone(),
        args.inference.port_args.target(),
        shape,
        record.map(|record| (record.buckets, qualify)),
    )?;

    let service = http::Service {
        model,
        name: checkpoint.label.clone(),
        rules,
        guard,
        queue,
        slots: args.slots,
        queue_limit: args.queue,
        is_draining,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(2).build();
    let runtime =
        runtime.map_err(|cause| Error::Environment(format!("cannot start the server: {cause}.")))?;
    runtime.block_on(http::listen(service, SocketAddr::new(args.host, args.port)))?;
    drop(runtime);
    worker.join().map_err(|_| Error::Environment("the engine stopped unexpectedly.".into()))
}
