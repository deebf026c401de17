//! How one run stands in a gate: the one verdict function, given the gate's known breaches.

use std::collections::HashSet;

use super::bounds;
use crate::error::Error;
use crate::judge::{self, Shortfall, Waiver};
use crate::plan::{GateResult, KnownBreach, Num, Outcome, Report, Sources, Status};

/// An entry, less the breaches that have outgrown what was accepted.
struct Bounded<'a> {
    entry: &'a KnownBreach,
    outgrown: &'a HashSet<(String, String)>,
}

impl Waiver for Bounded<'_> {
    fn covers(&self, case: &str, stage: &str) -> bool {
        self.entry.names(case, stage) && !self.outgrown.contains(&(case.to_owned(), stage.to_owned()))
    }
}

fn with_waivers<T>(report: &Report, known: &[KnownBreach], judge: impl FnOnce(&[&dyn Waiver]) -> T) -> T {
    let outgrown = &report.outgrown(known);
    let bounded: Vec<_> = known.iter().map(|entry| Bounded { entry, outgrown }).collect();
    judge(&bounded.iter().map(|waiver| waiver as &dyn Waiver).collect::<Vec<_>>())
}

pub fn outcome(report: &Report, known: &[KnownBreach]) -> Outcome {
    with_waivers(report, known, |waivers| judge::outcome(report, waivers))
}

pub(super) fn unfinished(run: &str, known_breaches: Vec<KnownBreach>, sources: Sources) -> GateResult {
    let outcome = Outcome::Incomplete;
    GateResult { run: run.to_owned(), outcome, headline: None, known_breaches, sources, changes: Vec::new() }
}

pub fn outcome_of_error(error: &Error) -> Outcome {
    if matches!(error, Error::Input(_)) { Outcome::Refused } else { Outcome::Broken }
}

/// A stored run is judged again, and stands no better than it did.
pub fn outcome_of_stored(report: &Report) -> Outcome {
    match &report.standing {
        Some(standing) => outcome(report, &standing.known_breaches).max(standing.outcome),
        None => judge::outcome(report, &[]),
    }
}

/// Only where the run's own headline would not say what keeps the gate from passing.
fn headline(report: &Report, known: &[KnownBreach]) -> Option<String> {
    match with_waivers(report, known, |waivers| judge::shortfall(report, waivers))? {
        Shortfall::Breach { case, stage } => bounds::how_it_differs(report, known, &case.name, &stage.name),
        Shortfall::Stale(at) => Some(format!(
            "The known breach at {} no longer happens. Remove its entry ({}).",
            known[at].stage, known[at].reason
        )),
        Shortfall::Unjudged { stage, .. } if report.first_breach.is_some() => Some(format!(
            "{} was not judged: {}. Mend the known breach, or list what it leaves unjudged as known too.",
            stage.name,
            stage.reason.as_deref().unwrap_or_default()
        )),
        Shortfall::Uncovered if report.first_breach.is_some() => {
            report.coverage_shortfall().map(|shortfall| format!("Every breach is known, but {shortfall}"))
        }
        _ => None,
    }
}

pub(super) fn settle(report: &mut Report, standing: GateResult, least: Outcome) {
    let known = &standing.known_breaches;
    let outcome = outcome(report, known).max(least);
    let (outcome, headline) = match bounds::what_to_mend(report, known) {
        Some(advice) if outcome == Outcome::Known => (Outcome::Incomplete, Some(advice)),
        _ => (outcome, headline(report, known)),
    };
    report.standing = Some(GateResult { outcome, headline, ..standing });
    report.mark_known();
}

/// For a run whose report lists no waivers, but whose gate recorded every breach in it as known.
pub fn waive_recorded_breaches(report: &mut Report, run: &str, reason: &str) {
    let mut known = Vec::new();
    for case in &report.cases {
        known.extend(case.stages.iter().filter(|stage| stage.status == Status::Fail).map(|stage| {
            KnownBreach {
                run: run.to_owned(),
                case: Some(case.name.clone()),
                stage: stage.name.clone(),
                reason: reason.to_owned(),
                at_most: Some(Num(f64::INFINITY)),
                cause: None,
            }
        }));
    }
    settle(report, unfinished(run, known, Sources::default()), Outcome::Known);
}
