//! `parity run --port openai`: asks a server case after case, and judges each through the usual loop.

mod case;
mod driven;
mod precision;
mod sides;
mod state;

use precision::Precision;
use state::{Progress, ServedRun};

use super::{RunArgs, describe_checkpoint};
use crate::checkpoint::Needs;
use crate::commands::first_stages::FirstStages;
use crate::commands::lock::Lock;
use crate::commands::{Context, weights};
use crate::error::{Error, Result, refuse};
use crate::files::digest;
use crate::host::stopwatch::Stopwatch;
use crate::judge::contract::CONTRACT;
use crate::plan::provenance::{Inputs, PortFacts, Provenance};
use crate::plan::request::Request;
use crate::plan::served::{Abilities, ServedModel};
use crate::plan::weights::WeightFile;
use crate::plan::{Coverage, Event, Events, Report};
use crate::ports::adapter::weights::Shipped;
use crate::ports::iree::fixture::DEFAULT_GEOMETRY;
use crate::ports::iree::media::decode;
use crate::ports::openai::{RUNTIME, Refusal, Server};
use crate::references::oracle::{Demand, ModelOracle, Replies, ServedCase, ServerOracle};

/// The oracle's name for the first case, in which a file's weights are judged.
const FIRST_CASE: &str = "alone";
const USUAL_BUDGET: u32 = 8192;

fn refuse_other_flags(args: &RunArgs) -> Result<()> {
    let flags = [
        ("--case", !args.cases.is_empty()),
        ("--fault", args.fault.is_some()),
        ("--golden", args.golden || args.golden_dir.is_some()),
        ("--slots", args.slots.is_some()),
        ("--context", args.context.is_some()),
        ("--keep-graphs", args.keep_graphs),
        ("--iree-flag", !args.port_args.iree_flags.is_empty()),
        ("--map", args.map.is_some()),
        ("--video", args.media.video.is_some()),
        ("--audio", args.sound.audio.is_some()),
        ("--ray", args.ray.is_some()),
        ("--fast", args.fast),
        ("--step-seconds", args.adapter.live.step_seconds.is_some()),
        // The floor alone lets too much through for a pass to mean anything.
        ("--no-below-floor", args.no_below_floor),
    ];
    if let Some((flag, _)) = flags.iter().find(|(_, is_given)| *is_given) {
        refuse!("{flag} does not apply to a server. Leave it out with --port openai.");
    }
    args.module.check(&RUNTIME)?;
    args.adapter.live.check(&RUNTIME, args.drives_port())?;
    crate::ports::adapter::Options { artifact: None, ..args.adapter.clone() }.check(&RUNTIME)
}

pub fn run(args: &RunArgs, context: &Context, stopwatch: &Stopwatch) -> Result<Report> {
    let server = Server::new(&args.server)?;
    refuse_other_flags(args)?;
    let request = args.media.request(1)?;
    request.iter().flat_map(Request::files).try_for_each(decode::check)?;
    let shipped = args.adapter.artifact.as_deref().map(Shipped::whole).transpose()?;
    args.oracle.start()?;
    let lock = Lock::find(args.lock.as_deref())?;
    let checkpoint = args.model.checkpoint(Needs::Weights, DEFAULT_GEOMETRY, lock.as_ref())?;
    let pin = lock.as_ref().map(|lock| lock.pin_for(args.model.model.as_deref(), &checkpoint));
    let pin = pin.transpose()?.flatten();
    pin.map(|pin| pin.check_files(&checkpoint)).transpose()?;

    let header = Report {
        title: format!("{}: the server at {}, against Hugging Face eager", checkpoint.label, server.url),
        family: checkpoint.model_type().ok(),
        dtype: args.port_args.dtype.map(|dtype| dtype.to_string()),
        require_coverage: args.require_coverage,
        ..Report::default()
    };
    context.report(args.verdict.out.as_deref(), RUNTIME.name, header, |reporter| {
        let events = FirstStages::new(reporter, FIRST_CASE, args.verdict.keep_going);
        let run = ServedRun { args, server: &server, checkpoint: &checkpoint, pin, reporter, events };
        let judged = run.judge(shipped.as_ref(), request.as_ref());
        reporter.send(Event::Provenance(Provenance::Seconds(stopwatch.seconds())));
        judged
    })
}

impl ServedRun<'_> {
    fn judge(&self, shipped: Option<&Shipped>, request: Option<&Request>) -> Result<()> {
        let Self { args, server, checkpoint, reporter, .. } = *self;
        reporter.send(Event::Activity(format!("asking {} for its models", server.url)));
        let model = server.model(&checkpoint.label)?;
        describe_checkpoint(checkpoint, reporter)?;
        let file = shipped.map(|shipped| shipped.read(checkpoint, reporter)).transpose()?;
        file.map(|file| weights::judge(&self.events, file, checkpoint, args.calibrated)).transpose()?;
        if self.events.stops() {
            self.events.end_case();
            return Ok(());
        }

        let oracle = self.open_oracle(file)?;
        reporter.send(Event::Activity("finding out what the server takes".into()));
        let abilities = server.abilities(&model, &oracle.trial_prompts()?)?;
        let budget = args.server.token_budget.unwrap_or(USUAL_BUDGET) as usize;
        oracle.plan(&abilities, request, args.media.max_new_tokens, budget)?;

        let (mut precision, mut progress) =
            (Precision::new(args.port_args.dtype, file, &model), Progress::default());
        let driven = match args.drives_port() {
            true => self.drive(&oracle, &abilities, &mut precision, &mut progress),
            false => Ok(()),
        };
        let asked = driven.and_then(|()| self.ask_all(&oracle, &abilities, &mut precision, &mut progress));
        self.describe(&model, &precision, &mut progress, shipped)?;
        asked?;
        self.conclude(&oracle, &precision, progress)
    }

    fn open_oracle(&self, file: Option<&WeightFile>) -> Result<ServerOracle> {
        let versions = super::reference::start_python(self.args, self.pin, self.reporter)?;
        let model = ModelOracle::load(self.checkpoint, self.args.oracle.trust_remote_code)?;
        let (origin, versions) = (model.origin().to_owned(), versions.clone());
        self.reporter.send(Event::Provenance(Provenance::Oracle { origin, attention: "eager", versions }));
        if let Some(file) = file {
            let mut weights = file.tensors()?;
            let shapes = weights.iter().map(|(name, tensor)| (name.clone(), Some(tensor.shape().to_vec())));
            let loaded = model.parameters(shapes.collect())?;
            weights.retain(|(name, _)| loaded.contains_key(name));
            model.lay_over(&weights)?;
        }
        ServerOracle::new(model, CONTRACT.shares, CONTRACT.server)
    }

    fn ask_all(
        &self,
        oracle: &ServerOracle,
        abilities: &Abilities,
        precision: &mut Precision,
        progress: &mut Progress,
    ) -> Result<()> {
        let stops = |progress: &Progress| {
            progress.has_breach && (self.args.hunt.is_some() || !self.args.verdict.keep_going)
        };
        while !stops(progress)
            && let Some(case) = oracle.next_case(!progress.has_breach)?
        {
            if let Some(replies) = self.ask(oracle, abilities, &case, progress)? {
                self.judge_case(&case, &replies, precision, progress)?;
            }
        }
        Ok(())
    }

    /// `None` if the server has refused what it may refuse.
    fn ask(
        &self,
        oracle: &ServerOracle,
        abilities: &Abilities,
        case: &ServedCase,
        progress: &mut Progress,
    ) -> Result<Option<Replies>> {
        self.reporter.send(Event::Activity(format!("asking the server: {}", case.purpose)));
        let answers = self.server.ask(abilities, &case.questions, case.is_together)?;
        match answers.refusal {
            Some(refusal) => self.refused(case, &refusal, progress).map(|()| None),
            None => oracle.read(answers.replies).map(Some),
        }
    }

    fn refused(&self, case: &ServedCase, refusal: &Refusal, progress: &mut Progress) -> Result<()> {
        let reason = &refusal.reason;
        let is_too_long = case.demand == Demand::LongContext && refusal.is_of_the_input();
        match case.demand {
            _ if is_too_long => progress.unexercised.push(format!("{} ({reason})", case.purpose)),
            Demand::Pictures if self.args.partial => {
                progress.unexercised.push(format!("{} ({reason})", case.purpose))
            }
            Demand::Pictures => self.leave_unjudged(
                case,
                &format!("the model takes pictures, and {reason}. --partial judges its text alone"),
                progress,
            ),
            _ => {
                let (url, purpose) = (&self.server.url, &case.purpose);
                return Err(Error::Environment(format!("{url}{reason}. It was asked for {purpose}.")));
            }
        }
        Ok(())
    }

    fn describe(
        &self,
        model: &ServedModel,
        precision: &Precision,
        progress: &mut Progress,
        shipped: Option<&Shipped>,
    ) -> Result<()> {
        let mut hashes = std::mem::take(&mut progress.questions);
        if let Some(path) = shipped.map(|shipped| &shipped.paths[0]).filter(|path| path.is_file()) {
            hashes.insert("artifact".into(), digest::of_file(path)?);
        }
        self.reporter.send(Event::Provenance(Provenance::Inputs(Inputs::Cases(hashes))));
        self.reporter.send(Event::Provenance(Provenance::Port(PortFacts::Server {
            name: RUNTIME.name,
            url: self.server.url.clone(),
            model: model.name.clone(),
            owner: model.owner.clone(),
            bits: precision.bits(),
            arithmetic: precision.found(),
            weights: precision.weights().map(|format| format.title.clone()),
        })));
        precision.note().into_iter().for_each(|note| self.reporter.send(Event::Note(note)));
        Ok(())
    }

    /// Evidence adds up over the cases, so only now is it known whether it makes a pass.
    fn conclude(&self, oracle: &ServerOracle, precision: &Precision, progress: Progress) -> Result<()> {
        let standing = oracle.standing()?;
        let (tokens, scored) = (standing.tokens, standing.scored_tokens);
        self.reporter
            .send(Event::Note(format!("{tokens} tokens were judged, {scored} of them by their logprobs")));
        self.reporter.send(Event::BelowFloor(standing.tested));
        let unexercised = [standing.unexercised, progress.unexercised].concat();
        let coverage =
            Coverage { unexercised_config: unexercised.clone(), unexercised, ..Coverage::default() };
        self.events.send(Event::Coverage(coverage));
        let shortfall = precision.shortfall().or(standing.shortfall).filter(|_| !progress.has_breach);
        if let (Some(reason), Some(case)) = (shortfall, progress.last_scored) {
            self.reporter.send(Event::Unjudged { case, stage: sides::logprobs(), reason });
        }
        Ok(())
    }
}
