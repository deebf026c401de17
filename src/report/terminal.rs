//! A report as plain text.

use std::fmt::Write;
use std::path::Path;

use super::escape::terminal as plain;
use super::facts;
use crate::files::text::file_name_for;
use crate::plan::{CaseReport, ElementPair, Holds, Num, Report, StageReport, Status};

pub fn scientific(number: Option<Num>) -> String {
    match number {
        Some(Num(0.0)) => "0".into(),
        Some(Num(number)) => format!("{number:.1e}"),
        None => "-".into(),
    }
}

/// As many digits as an f32 has, and an integer as it is.
pub(super) fn value(Num(number): Num) -> String {
    if number.fract() == 0.0 && number.abs() < 1e16 {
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
        stage.deciding().map_or(stage.own_error.map_or(0.0, |error| error.0), |deciding| deciding.share.0)
    };
    let Some(worst) = stages.iter().max_by(|a, b| share(a).total_cmp(&share(b))) else {
        return String::new();
    };
    let name = match (stages.len(), &worst.label) {
        (1, Some(label)) => format!("{} ({label})", worst.name),
        (1, None) => worst.name.clone(),
        (count, _) => format!("{name} ({count})"),
    };
    let status = match (worst.status, &worst.known) {
        (Status::Pass, _) => "pass",
        (_, Some(_)) => "KNOWN",
        (_, None) => "FAIL",
    };
    let [own, floor, total] = [worst.own_error, worst.noise_floor, worst.total_error].map(scientific);
    let deciding = worst.deciding().filter(|deciding| deciding.share.0 != 0.0);
    let deciding = deciding.map(|deciding| format!("{}, {}", deciding.text(), deciding.statistic));
    let text = format!(
        "  {status:<5} {:<32} {own:>9} {floor:>9} {total:>9}  {}",
        plain(&name),
        deciding.unwrap_or_default()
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
        "\n{:<40} {:>9} {:>9} {:>9}  share of its limit\n",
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

pub fn labelled(facts: &[(&str, String)]) -> String {
    facts.iter().map(|(label, fact)| format!("  {label:<17} {}\n", plain(fact))).collect()
}

pub fn conclusion(report: &Report, folder: &Path) -> String {
    let mut text = "\n".to_owned();
    facts::all_remarks(report).iter().for_each(|remark| text += &format!("note: {}\n", plain(remark)));
    let _ = writeln!(text, "{}  {}", report.state().word(), plain(&report.headline()));
    let mut lines = facts::of_breaches(report, facts::WHOLE);
    let changes = report.standing.iter().flat_map(|standing| &standing.changes);
    lines.extend(changes.map(|change| ("baseline", change.clone())));
    if let Some(breach) = report.breached().first().map(|leading| leading.breach) {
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
    lines.extend(stage.known.clone().map(|reason| ("known", reason)));
    lines.extend(
        stage
            .deciding()
            .map(|deciding| ("share of limit", format!("{}, {}", deciding.text(), deciding.statistic))),
    );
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
            let [actual, reference] =
                pair.exact.clone().unwrap_or_else(|| [pair.actual, pair.reference].map(value));
            format!("{:?}: actual {actual}, reference {reference}", pair.coordinates)
        };
        lines.extend(detail.worst.iter().take(facts::SHORT).map(|worst| ("worst element", pair(worst))));
    }
    let breach = report.breaches().find(|breach| breach.case == case.name && breach.stage == stage.name);
    lines.extend(breach.into_iter().flat_map(|breach| {
        facts::of_breach(breach, facts::WHOLE).into_iter().skip(1).chain(facts::of_search(breach))
    }));
    format!("{} in case {}\n{}", plain(&stage.name), plain(&case.name), labelled(&lines))
}
