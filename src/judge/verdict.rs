//! The one verdict function. Each planned stage is judged, or waived by name, or makes the run
//! `incomplete`.

use std::collections::HashSet;

use crate::plan::{CaseReport, Holds, Outcome, Report, StageReport, Status};

/// A gate's entry for a breach that is known. It goes by the names that its author read in a report.
pub trait Waiver {
    fn covers(&self, case: &str, stage: &str) -> bool;
}

/// The first thing that keeps a run from passing.
pub enum Shortfall<'r> {
    Breach {
        case: &'r CaseReport,
        stage: &'r StageReport,
    },
    /// The run was cut off, or had nothing to judge.
    Unfinished,
    Unjudged {
        case: &'r CaseReport,
        stage: &'r StageReport,
    },
    /// Every stage passed, but the stages or the input do not reach far enough.
    Uncovered,
    /// The waiver at this place in the list has nothing to excuse.
    Stale(usize),
}

/// Tokens that arrived and did not fail are the argmax of the port's own logits. All that is open
/// about them is those logits, which answer for themselves.
fn follows_its_own_logits(case: &CaseReport, stage: &StageReport) -> bool {
    stage.id.holds == Holds::Tokens && case.answers.iter().any(|answer| answer.stage == stage.name)
}

pub fn shortfall<'r>(report: &'r Report, waivers: &[&dyn Waiver]) -> Option<Shortfall<'r>> {
    let with_status = |status: Status| {
        let stages = report.cases.iter().flat_map(|case| case.stages.iter().map(move |stage| (case, stage)));
        stages.filter(move |(_, stage)| stage.status == status)
    };
    let is_waived = |&(case, stage): &(&CaseReport, &StageReport)| {
        waivers.iter().any(|waiver| waiver.covers(&case.name, &stage.name))
    };
    if report.interrupted {
        return Some(Shortfall::Unfinished);
    }
    if let Some((case, stage)) = with_status(Status::Fail).find(|failed| !is_waived(failed)) {
        return Some(Shortfall::Breach { case, stage });
    }
    let has_empty_case = report.cases.is_empty() || report.cases.iter().any(|case| case.stages.is_empty());
    if report.error.is_some() || has_empty_case {
        return Some(Shortfall::Unfinished);
    }
    // A waiver excuses what a known breach left unjudged, and never a port that gave nothing.
    let breached: HashSet<&str> = with_status(Status::Fail).map(|(case, _)| case.name.as_str()).collect();
    let is_excused = |open: &(&CaseReport, &StageReport)| {
        breached.contains(open.0.name.as_str()) && (is_waived(open) || follows_its_own_logits(open.0, open.1))
    };
    if let Some((case, stage)) = with_status(Status::NotRun).find(|open| !is_excused(open)) {
        return Some(Shortfall::Unjudged { case, stage });
    }
    let has_gaps = !report.coverage.uncovered.is_empty() || !report.coverage.unexercised_config.is_empty();
    if report.is_partial() && !report.partial || report.require_coverage && has_gaps {
        return Some(Shortfall::Uncovered);
    }
    let excuses_something = |waiver: &&dyn Waiver| {
        let mut open = with_status(Status::Fail).chain(with_status(Status::NotRun));
        open.any(|(case, stage)| waiver.covers(&case.name, &stage.name))
    };
    waivers.iter().position(|waiver| !excuses_something(waiver)).map(Shortfall::Stale)
}

pub fn outcome(report: &Report, waivers: &[&dyn Waiver]) -> Outcome {
    match shortfall(report, waivers) {
        Some(Shortfall::Breach { .. }) => Outcome::Fail,
        Some(Shortfall::Stale(_)) => Outcome::Stale,
        Some(Shortfall::Unfinished | Shortfall::Unjudged { .. } | Shortfall::Uncovered) => {
            Outcome::Incomplete
        }
        None if report.count(Status::Fail) > 0 => Outcome::Known,
        None => Outcome::Pass,
    }
}
