//! The judge knows tensors and the numeric contract, and no family. It reads a system under test
//! through [`Port`], and what that should have computed through [`Reference`].

mod agreement;
mod assess;
mod below_floor;
mod case;
mod choices;
pub mod contract;
mod coverage;
mod detail;
mod element;
mod fast_path;
mod keeper;
pub mod metrics;
mod noise;
mod parts;
mod steps;
pub mod tokens;
mod verdict;
mod weight_steps;

use std::collections::HashMap;
use std::path::Path;

pub use assess::{Assessment, FixedLimit, assess};
use case::CaseJudge;
use coverage::Exercised;
pub use noise::RowErrors;
pub use tokens::argmax;
pub use verdict::{Shortfall, Waiver, outcome, shortfall};

use crate::error::Result;
use crate::plan::{
    Breach, Event, Events, Expectations, Expected, Holds, Port, Reference, StageOutput, Vocabulary,
};
use crate::tensor::Tensor;

/// A failing stage, while both sides still stand at it.
pub struct Judged<'a> {
    pub output: &'a StageOutput<'a>,
    pub expected: &'a Expected,
    pub assessment: &'a Assessment,
    pub expectations: &'a dyn Expectations,
    /// The integer stages that this request has passed: its plans.
    pub plans: &'a HashMap<Holds, Tensor>,
    /// Whether it is the run's first breach.
    pub is_first: bool,
}

pub type Explain<'a> = &'a dyn Fn(&Judged<'_>, &mut Breach) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// After a breach, finish its case.
    pub finish_case: bool,
    /// After a case with a breach, judge the later ones.
    pub finish_run: bool,
    pub keep_tensors: bool,
    pub fixed_limit: Option<FixedLimit>,
    /// Test the stages that pass for faults smaller than rounding.
    pub below_floor: bool,
    /// Give up at the first stage that is not a clear pass.
    pub is_fast_path: bool,
    /// Draw the stages that pass too, for a report's page.
    pub draws: bool,
    /// For ports that generate.
    pub vocabulary: Option<&'a dyn Vocabulary>,
    /// Adds a diagnosis to a breach.
    pub explain: Option<Explain<'a>>,
    /// The report's folder, where tensors are kept.
    pub folder: Option<&'a Path>,
    pub events: &'a dyn Events,
}

impl<'a> Settings<'a> {
    /// Stops at the first breach, keeps nothing and explains nothing.
    pub fn plain(events: &'a dyn Events) -> Self {
        Self {
            finish_case: false,
            finish_run: false,
            keep_tensors: false,
            fixed_limit: None,
            below_floor: false,
            is_fast_path: false,
            draws: true,
            vocabulary: None,
            explain: None,
            folder: None,
            events,
        }
    }
}

/// The one judging loop: plans every case, and then judges each stage as the port hands it over.
/// What it finds goes to `settings.events`; [`outcome`] makes a verdict of that.
pub fn judge(port: &mut dyn Port, reference: &dyn Reference, settings: Settings<'_>) -> Result<()> {
    let plans = reference.plans()?;
    let events = &parts::Joined::new(&plans, settings.events);
    let settings = Settings { events, ..settings };
    plans.iter().for_each(|plan| events.send(Event::Planned(events.planned(plan))));
    events.send(Event::Coverage(coverage::of(&plans, None)));

    let (mut has_breach, mut exercised) = (false, Exercised::default());
    let mut open = Vec::new();
    for plan in &plans {
        let ended = match fast_path::pass(plan, port, reference, settings)? {
            Some(ended) => ended,
            None => CaseJudge::new(plan, reference, settings, !has_breach)?.judge(port)?,
        };
        has_breach |= ended.has_breach;
        exercised.add(ended.exercised);
        open.extend(ended.open);
        if has_breach && !settings.finish_run {
            break;
        }
    }
    // A run that was cut short does not show what its input would have reached.
    if !has_breach || settings.finish_run {
        events.send(Event::Coverage(coverage::of(&plans, Some(&exercised))));
    }
    below_floor::withdraw_weak_passes(&plans, &open, events);
    reference.notes()?.into_iter().for_each(|note| events.send(Event::Note(note)));
    Ok(())
}
