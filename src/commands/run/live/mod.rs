//! Drives a live port: through a hunt, a saved input, or the suite. What comes of that is then judged as any run is.

mod built_in;
mod calls;
mod patience;
mod requests;
mod stepped;
mod suite;

use std::cell::RefCell;
use std::path::Path;

use super::{Run, RunArgs};
use crate::commands::first_stages::FirstStages;
use crate::error::{Result, refuse};
use crate::formats::safetensors;
use crate::hunt::{self, Attempt, Budget, Care, Ending, Failure, Input, Space, Subject, Symptom};
use crate::judge::{self, Settings};
use crate::plan::request::Picture;
use crate::plan::{
    Breach, CaseReport, Event, Events, Port, Reference, Report, StageId, StageReport, Status, Vocabulary,
};
use crate::ports::live::{Feature, Live};
use crate::ports::trace::map::without_step;
use crate::report::{Draft, Reporter};
use crate::tensor::Tensor;

pub(super) type Named = Vec<(String, Tensor)>;

pub(super) const SMALLEST: &str = "smallest";

impl RunArgs {
    pub(super) fn check_live(&self) -> Result<()> {
        self.adapter.live.check(self.runtime(), self.drives_port())?;
        if self.drives_port() && (self.golden || self.ray.is_some() || self.slots.or(self.context).is_some())
        {
            refuse!(
                "--golden, --ray, --slots and --context do not go with --inputs or --port python. Leave them out."
            );
        }
        let has_request = self.sound.request(&self.media)?.is_some() || !self.cases.is_empty();
        if self.drives_port() && self.module.inputs.is_some() && has_request {
            refuse!(
                "--inputs has all that the port is given. Leave out --prompt, --image, --video, --audio and --case."
            );
        }
        Ok(())
    }
}

impl Run<'_> {
    pub(super) fn drive(&self, events: &FirstStages<'_>) -> Result<()> {
        match self.candidate.live(self.reporter)? {
            Live::Steps(port) => self.drive_steps(*port, events),
            Live::Engine(engine) => self.drive_engine(*engine, events),
        }
    }

    fn saved_inputs(&self) -> Option<&Path> {
        self.args.module.inputs.as_deref()
    }
}

/// Keeps the smallest failure so far in the report's folder.
pub(super) fn hunt(
    subject: &mut dyn Subject,
    space: &Space,
    budget: Budget,
    reporter: &Reporter,
) -> Result<Ending> {
    let file = reporter.folder.join(format!("{SMALLEST}.safetensors"));
    let mut keep = |failure: &Failure| {
        reporter.send(Event::Provisional(vec![(failure.case.clone(), failure.breach.clone())]));
        safetensors::write(&file, &failure.trace)
    };
    hunt::hunt(subject, space, budget, reporter, &mut keep)
}

/// Takes out of `space` what the port or its user rules out, and says so.
pub(super) fn narrow(space: &mut Space, args: &RunArgs, of_the_port: &[Feature], events: &dyn Events) {
    let is_news = |feature: &&Feature| **feature != Feature::Pictures || !space.picture_sizes.is_empty();
    let lacking: Vec<&Feature> =
        args.adapter.live.without.iter().chain(of_the_port).filter(is_news).collect();
    for feature in &lacking {
        match feature {
            Feature::Batches => space.most_sequences = 1,
            Feature::Padding => space.can_pad = false,
            Feature::Chunks => space.can_chunk = false,
            Feature::Decode => (space.can_decode, space.can_chunk) = (false, false),
            Feature::Pictures => space.picture_sizes.clear(),
            Feature::SpecialTokens => space.special_tokens.clear(),
        }
    }
    let names: Vec<String> = lacking.iter().map(ToString::to_string).collect();
    if !names.is_empty() {
        events.send(Event::Note(format!("no input had {}", names.join(", or "))));
    }
}

/// Gathers a report that is never written.
#[derive(Default)]
struct Quiet(RefCell<Draft>);

impl Events for Quiet {
    fn send(&self, event: Event) {
        // Whether a few tokens vouch for every block is asked of the report's own cases.
        if !matches!(event, Event::Unjudged { .. }) {
            self.0.send(event);
        }
    }
}

/// The one judging loop, with nothing kept and nothing explained.
pub(super) fn judge_quietly(
    port: &mut dyn Port,
    reference: &dyn Reference,
    vocabulary: Option<&dyn Vocabulary>,
    care: Care,
) -> Result<Report> {
    let events = Quiet::default();
    let settings =
        Settings { below_floor: care.below_floor, vocabulary, draws: false, ..Settings::plain(&events) };
    judge::judge(port, reference, settings)?;
    Ok(events.0.into_inner().report)
}

/// `trace` is asked for only of a failure.
pub(super) fn attempt_of(mut report: Report, answer: String, trace: impl FnOnce() -> Named) -> Attempt {
    let Some(breach) = report.first_breach.take() else {
        let is_whole = report.count(Status::NotRun) == 0 && report.coverage.missing_outputs.is_empty();
        return if is_whole { Attempt::Passed(answer) } else { Attempt::Unjudged };
    };
    let case = report.cases.swap_remove(0);
    let stage = case.stages.iter().find(|stage| stage.status == Status::Fail).cloned().unwrap_or_default();
    let is_below_floor = breach.cause.is_some();
    let is_by_statistics = is_below_floor || stage.own_error.is_some_and(|error| error.0.is_finite());
    let excess = match stage.tightest().filter(|_| is_by_statistics) {
        Some(worst) => (worst.ratio.0 / worst.limit).abs(),
        None => f64::INFINITY,
    };
    let symptom = Symptom::Breach(without_step(&stage.id.holds.in_prompt().to_string()).to_owned());
    Attempt::Failed(Box::new(Failure {
        symptom,
        excess,
        is_below_floor,
        answer,
        case,
        breach,
        trace: trace(),
    }))
}

/// The case of a port that crashed or hung before this stage.
pub(super) fn never_given(case: &str, id: &StageId, reason: &str) -> (CaseReport, Breach) {
    let message = format!("was never given: {reason}.");
    let stage =
        StageReport { status: Status::Fail, reason: Some(message.clone()), ..StageReport::not_run(id) };
    let breach = Breach::new(message).placed(case, &stage.name);
    (CaseReport { name: case.to_owned(), stages: vec![stage], ..CaseReport::default() }, breach)
}

fn pictures_of(input: &Input) -> Vec<Picture> {
    let png = |(at, [height, width]): (usize, &[usize; 2])| {
        let picture = image::RgbImage::from_raw(*width as u32, *height as u32, input.pixels(at));
        let mut file = std::io::Cursor::new(Vec::new());
        let written = picture.map(|picture| picture.write_to(&mut file, image::ImageFormat::Png));
        written.expect("it has a value for each pixel").expect("a vector takes any write");
        Picture { name: format!("picture {}", at + 1), bytes: file.into_inner().into() }
    };
    input.pictures.iter().enumerate().map(png).collect()
}
