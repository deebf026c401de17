//! A report as plain text.

use std::fmt::Write;
use std::path::Path;

use super::escape::terminal as plain;
use crate::files::text::file_name_for;
use crate::plan::{Breach, BreachKind, CaseReport, ElementPair, Holds, Num, Report, StageReport, Status};

pub fn scientific(number: Option<Num>) -> String {
    match number {
        Some(Num(0.0)) => "0".into(),
        Some(Num(number)) => format!("{number:.1e}"),
        None => "-".into(),
    }
}

/// As many digits as an f32 has, and an integer as it is.
fn value(Num(number): Num) -> String {
    if number.fract() == 0.0 && number.abs() < 1e15 {
        format!("{number}")
    } else {
        format!("{:?}", number as f32)
    }
}

/// Stages that differ only in a number share a line, and so do all decode steps.
fn fold_name(stage: &StageReport) -> String {
    match &stage.id.holds {
        Holds::Named { .. } if stage.id.step > 0 => "step.*".into(),
        _ if stage.id.step > 0 => "decode.*".into(),
        holds if holds.is_cache() => "kv.*".into(),
        _ => {
            let starred = |part| if str::parse::<u32>(part).is_ok() { "*" } else { part };
            stage.id.to_string().split('.').map(starred).collect::<Vec<_>>().join(".")
        }
    }
}

fn line(name: &str, stages: &[&StageReport]) -> String {
    let share = |stage: &StageReport| {
        stage
            .tightest()
            .map_or(stage.own_error.map_or(0.0, |error| error.0), |worst| worst.ratio.0 / worst.limit)
    };
    let Some(worst) = stages.iter().max_by(|a, b| share(a).total_cmp(&share(b))) else {
        return String::new();
    };
    let name = match (stages.len(), &worst.label) {
        (1, Some(label)) => format!("{} ({label})", worst.name),
        (1, None) => worst.name.clone(),
        (count, _) => format!("{name} ({count})"),
    };
    let status = if worst.status == Status::Pass { "pass" } else { "FAIL" };
    let numbers = [worst.own_error, worst.noise_floor, worst.total_error].map(scientific);
    let ratio = worst
        .tightest()
        .filter(|worst| worst.ratio.0 != 0.0)
        .map(|worst| format!("{} of {:.1}, {}", worst.ratio.multiple(), worst.limit, worst.name))
        .unwrap_or_default();
    let text = format!(
        "  {status}  {:<32} {:>9} {:>9} {:>9}  {ratio}",
        plain(&name),
        numbers[0],
        numbers[1],
        numbers[2]
    );
    format!("{}\n", text.trim_end())
}

/// A folded line shows its stage that came nearest to a limit.
pub fn case(case: &CaseReport) -> String {
    let mut groups: Vec<(String, Vec<&StageReport>)> = Vec::new();
    for stage in case.stages.iter().filter(|stage| stage.status != Status::NotRun) {
        let name = if stage.status == Status::Pass { fold_name(stage) } else { format!("{} ", stage.name) };
        match groups.iter_mut().rev().take(64).find(|(known, _)| *known == name) {
            Some((_, members)) => members.push(stage),
            None => groups.push((name, vec![stage])),
        }
    }
    let mut text = format!(
        "\n{:<40} {:>9} {:>9} {:>9}  nearest limit\n",
        format!("case {}", plain(&case.name)),
        "own",
        "floor",
        "total"
    );
    groups.iter().for_each(|(name, members)| text += &line(name, members));

    let skipped: Vec<&StageReport> =
        case.stages.iter().filter(|stage| stage.status == Status::NotRun).collect();
    let mut reasons: Vec<&str> = skipped.iter().filter_map(|stage| stage.reason.as_deref()).collect();
    reasons.sort_unstable();
    reasons.dedup();
    for reason in reasons {
        let stages: Vec<_> = skipped.iter().filter(|stage| stage.reason.as_deref() == Some(reason)).collect();
        let more = if stages.len() > 1 { format!(" and {} more", stages.len() - 1) } else { String::new() };
        let _ = writeln!(text, "  not run: {}{more}: {}", plain(&stages[0].name), plain(reason));
    }
    if let [answer] = &case.answers[..] {
        let _ = writeln!(text, "  answer: \"{}\"", plain(&answer.text));
    }
    text
}

pub(super) fn some(names: &[String], limit: usize) -> String {
    let more = if names.len() > limit { format!(" and {} more", names.len() - limit) } else { String::new() };
    format!("{}{more}", names[..names.len().min(limit)].join(", "))
}

/// What is known of a breach, as labelled lines.
pub fn facts(breach: &Breach) -> Vec<(&'static str, String)> {
    let mut facts = vec![("case", breach.case.clone())];
    if let (Some(index), Some(actual), Some(reference)) = (breach.flat_index, breach.actual, breach.reference)
    {
        facts.push((
            "first bad",
            format!(
                "flat index {index} at {:?}: actual {}, reference {}",
                breach.coordinates,
                value(actual),
                value(reference)
            ),
        ));
    }
    facts.extend(breach.max_absolute.map(|largest| ("largest error", value(largest))));
    facts.extend(
        breach.mismatches.zip(breach.elements).map(|(bad, all)| ("mismatches", format!("{bad} of {all}"))),
    );
    facts.extend(breach.kind.map(|kind| {
        (
            "kind",
            if kind == BreachKind::Function { "a wrong function" } else { "too little precision" }.into(),
        )
    }));
    facts.extend(breach.part.clone().map(|part| ("first wrong part", part)));
    if let (false, [first, .., last]) = (breach.dump_next.is_empty(), &breach.span[..]) {
        facts.push(("span", format!("{} modules, from {first} to {last}", breach.span.len())));
    }
    facts.extend(breach.pattern.iter().map(|finding| ("pattern", finding.clone())));
    if !breach.cause.as_ref().is_some_and(|cause| cause.confirmed) {
        let verdict = |holds| if holds { "fits" } else { "does not fit" };
        facts.extend(breach.evidence.iter().map(|tried| {
            ("tried", format!("{} ({}, {})", tried.detail, verdict(tried.holds), tried.ratio.multiple()))
        }));
    }
    facts.extend((!breach.dump_next.is_empty()).then(|| ("dump next", some(&breach.dump_next, 8))));
    facts
}

pub fn labelled(facts: &[(&str, String)]) -> String {
    facts.iter().map(|(label, fact)| format!("  {label:<17} {}\n", plain(fact))).collect()
}

/// Notes and coverage: what a verdict does not say by itself.
pub fn remarks(report: &Report) -> Vec<String> {
    let coverage = &report.coverage;
    let uncovered =
        (!coverage.uncovered.is_empty()).then(|| format!("not covered: {}", some(&coverage.uncovered, 6)));
    let unexercised = (!coverage.unexercised.is_empty())
        .then(|| format!("the input is too small to exercise: {}", coverage.unexercised.join("; ")));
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
    report.notes.iter().cloned().chain(uncovered).chain(unexercised).chain(loss).chain(misses).collect()
}

pub fn conclusion(report: &Report, folder: &Path) -> String {
    let mut text = "\n".to_owned();
    remarks(report).iter().for_each(|remark| text += &format!("note: {}\n", plain(remark)));
    let _ = writeln!(text, "{}  {}", report.verdict.word(), plain(&report.headline()));
    let mut lines = report.first_breach.as_ref().map(facts).unwrap_or_default();
    lines.extend(
        report
            .later_breaches
            .iter()
            .map(|breach| ("also wrong", format!("{}: {}", breach.case, breach.headline()))),
    );
    if let Some(breach) = &report.first_breach {
        let tensors = folder.join("tensors").join(file_name_for(&breach.case));
        lines.extend(tensors.exists().then(|| ("tensors", tensors.display().to_string())));
        lines.extend(
            breach
                .reproducer
                .as_ref()
                .map(|name| ("reproducer", folder.join(file_name_for(name)).display().to_string())),
        );
    }
    lines.push(("report", folder.join("report.html").display().to_string()));
    text + &labelled(&lines)
}

/// A finished report, as its run printed it.
pub fn summary(report: &Report, folder: &Path) -> String {
    let ran =
        report.cases.iter().filter(|case| case.stages.iter().any(|stage| stage.status != Status::NotRun));
    format!("{}\n{}{}", plain(&report.title), ran.map(case).collect::<String>(), conclusion(report, folder))
}

pub fn stage(report: &Report, case: &CaseReport, stage: &StageReport) -> String {
    let status = match stage.status {
        Status::Pass => "pass",
        Status::Fail => "fail",
        Status::NotRun => "not run",
    };
    let mut lines = vec![("status", status.to_owned())];
    lines.extend(stage.reason.clone().map(|reason| ("reason", reason)));
    lines.extend(
        [
            ("own error", stage.own_error),
            ("noise floor", stage.noise_floor),
            ("total error", stage.total_error),
        ]
        .map(|(label, number)| (label, scientific(number))),
    );
    lines.extend(stage.statistics.iter().map(|statistic| {
        (statistic.name.as_str(), format!("{} (limit {:.2})", statistic.ratio.multiple(), statistic.limit))
    }));
    if let Some(detail) = &stage.detail {
        lines.push(("tensor", format!("{} {:?}", detail.dtype, detail.shape)));
        let pair = |pair: &ElementPair| {
            format!(
                "{:?}: actual {}, reference {}",
                pair.coordinates,
                value(pair.actual),
                value(pair.reference)
            )
        };
        lines.extend(detail.worst.iter().map(|worst| ("worst element", pair(worst))));
    }
    let breach = report.breaches().find(|breach| breach.case == case.name && breach.stage == stage.name);
    lines.extend(breach.into_iter().flat_map(|breach| facts(breach).into_iter().skip(1)));
    format!("{} in case {}\n{}", plain(&stage.name), plain(&case.name), labelled(&lines))
}
