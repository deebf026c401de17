//! What is known of a breach or a run beyond its headline, as every writer words it.

use super::terminal::{scientific, value};
use crate::plan::{BelowFloor, Breach, BreachKind, Num, Report, Status, TestedFault};

/// How many items of a list are named where a reader cannot expand it.
pub const SHORT: usize = 8;
pub const WHOLE: usize = usize::MAX;

pub type Fact = (&'static str, String);

fn some(names: &[String], limit: usize) -> String {
    let more = if names.len() > limit { format!(" and {} more", names.len() - limit) } else { String::new() };
    format!("{}{more}", names[..names.len().min(limit)].join(", "))
}

pub fn of_breach(breach: &Breach, limit: usize) -> Vec<Fact> {
    let mut facts = vec![("case", breach.case.clone())];
    if let (Some(index), Some(actual), Some(reference)) = (breach.flat_index, breach.actual, breach.reference)
    {
        let [actual, reference] = breach.exact.clone().unwrap_or_else(|| [actual, reference].map(value));
        let place = format!("flat index {index} at {:?}", breach.coordinates);
        facts.push(("first bad", format!("{place}: actual {actual}, reference {reference}")));
    }
    facts.extend(breach.max_absolute.map(|largest| ("largest error", value(largest))));
    facts.extend(
        breach.mismatches.zip(breach.elements).map(|(bad, all)| ("mismatches", format!("{bad} of {all}"))),
    );
    facts.extend(breach.kind.map(|kind| match kind {
        BreachKind::Function => ("kind", "a wrong function".into()),
        BreachKind::Precision => ("kind", "too little precision".into()),
    }));
    facts.extend(breach.equivalents.iter().take(limit).map(|other| ("equivalent to", other.clone())));
    facts.extend(breach.part.clone().map(|part| ("first wrong part", part)));
    // The model itself is a module too, and its path is empty.
    let span: Vec<&String> = breach.span.iter().filter(|module| !module.is_empty()).collect();
    if let (false, [first, .., last]) = (breach.dump_next.is_empty(), &span[..]) {
        facts.push(("span", format!("{} modules, from {first} to {last}", span.len())));
    }
    facts.extend(breach.pattern.iter().map(|finding| ("pattern", finding.clone())));
    let dump_next: Vec<String> = breach.dump_next.iter().filter(|name| !name.is_empty()).cloned().collect();
    facts.extend((!dump_next.is_empty()).then(|| ("dump next", some(&dump_next, limit))));
    facts
}

/// What the search for a cause tried in vain. The page folds it away.
pub fn of_search(breach: &Breach) -> Vec<Fact> {
    let is_confirmed = breach.cause.as_ref().is_some_and(|cause| cause.confirmed);
    let verdict = |holds| if holds { "fits" } else { "does not fit" };
    let tried = breach.evidence.iter().filter(|_| !is_confirmed).map(|tried| {
        ("tried", format!("{} ({}, {})", tried.detail, verdict(tried.holds), tried.ratio.multiple()))
    });
    tried.chain(breach.failures.iter().take(SHORT).map(|failure| ("raised", failure.clone()))).collect()
}

/// The leading breach in full, and a line for each of up to `limit` others.
pub fn of_breaches(report: &Report, limit: usize) -> Vec<Fact> {
    let breached = report.breached();
    let Some((leading, others)) = breached.split_first() else { return Vec::new() };
    let mut facts = [of_breach(leading.breach, SHORT), of_search(leading.breach)].concat();
    facts.extend(others.iter().take(limit).map(|other| {
        let label = if other.stage.known.is_some() { "known" } else { "also wrong" };
        (label, format!("{}: {}", other.breach.case, other.headline()))
    }));
    if others.len() > limit {
        facts.push(("in all", format!("{} breaches, which report.html lists", breached.len())));
    }
    facts
}

/// What a verdict does not say by itself, apart from its coverage.
pub fn remarks(report: &Report) -> Vec<String> {
    let loss = report.stages().filter_map(|stage| Some((&stage.name, stage.quantisation_loss?))).last();
    let loss = loss.map(|(stage, loss)| {
        format!("quantising the weights moves {stage} by {}; this does not gate", scientific(Some(loss)))
    });
    let misses = report
        .stages()
        .filter_map(|stage| {
            Some((stage.gate.as_ref()?.reference_misses.filter(|&misses| misses > 0)?, &stage.name))
        })
        .max();
    let misses = misses.map(|(misses, stage)| {
        format!("under --atol and --rtol, the reference misses its own truth in {misses} elements of {stage}")
    });
    let notes = report.notes.iter().cloned().chain(report.hunt.iter().flat_map(|hunt| hunt.remarks()));
    notes.chain(loss).chain(agreement(report)).chain(misses).chain(how_to_go_on(report)).collect()
}

fn how_to_go_on(report: &Report) -> Option<String> {
    let has_stopped =
        report.first_breach.is_some() && report.error.is_none() && report.count(Status::NotRun) > 0;
    (has_stopped && !report.command.split(' ').any(|word| word == "--keep-going"))
        .then(|| "the run stopped at its first breach; --keep-going judges the rest too".into())
}

/// With how far the verdict reaches, for which the page has lists.
pub fn all_remarks(report: &Report) -> Vec<String> {
    let coverage = &report.coverage;
    let mut remarks = remarks(report);
    if !coverage.uncovered.is_empty() {
        remarks.push(format!("not covered: {}", some(&coverage.uncovered, SHORT)));
    }
    if !coverage.unexercised.is_empty() {
        remarks.push(format!("the input is too small to exercise: {}", coverage.unexercised.join("; ")));
    }
    // A breach's own cause may have been ruled out in the stages before it.
    if report.first_breach.is_none() {
        remarks.extend(below_the_floor(&report.below_floor));
    }
    remarks
}

/// A fault that only some stages were large enough to test is ruled out in those alone.
fn below_the_floor(BelowFloor { ruled_out, too_small }: &BelowFloor) -> Vec<String> {
    let stages_with = |faults: &[TestedFault], fault: &TestedFault| {
        faults.iter().find(|other| other.detail == fault.detail).map(|other| other.stages)
    };
    let with_reach = |fault: &TestedFault| match stages_with(too_small, fault) {
        Some(untested) => {
            format!("{} (in {} of {} stages)", fault.detail, fault.stages, fault.stages + untested)
        }
        None => fault.detail.clone(),
    };
    let untested = too_small.iter().filter(|fault| stages_with(ruled_out, fault).is_none());
    let lists: [(&str, Vec<String>); 2] = [
        ("ruled out below the noise floor", ruled_out.iter().map(with_reach).collect()),
        ("too small to test on this input", untested.map(|fault| fault.detail.clone()).collect()),
    ];
    let filled = lists.into_iter().filter(|(_, faults)| !faults.is_empty());
    filled.map(|(title, faults)| format!("{title}: {}", some(&faults, SHORT))).collect()
}

/// Over the last logits of every step.
fn agreement(report: &Report) -> Option<String> {
    let mut by_step = std::collections::BTreeMap::new();
    for (index, case) in report.cases.iter().enumerate() {
        by_step.extend(
            case.stages.iter().filter_map(|stage| Some(((index, stage.id.step), stage.agreement.as_ref()?))),
        );
    }
    let positions: usize = by_step.values().map(|step| step.positions).sum();
    let same: usize = by_step.values().map(|step| step.same_top_token).sum();
    let total: f64 = by_step.values().map(|step| step.kl_divergence.0 * step.positions as f64).sum();
    let mean = scientific(Some(Num(total / positions as f64)));
    (positions > 0).then(|| {
        format!("the logits' mean KL divergence is {mean}, and the top token is the same at {same} of {positions} positions; this does not gate")
    })
}
