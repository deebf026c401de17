//! `summary.md`: short enough for a pull request's comment.

use super::escape::{markdown, markdown_block};
use super::{facts, terminal};
use crate::plan::{CaseReport, Report, Status};

/// The breach and all that is known of it, or else the headline.
pub fn findings(report: &Report) -> String {
    let facts = terminal::labelled(&facts::of_breaches(report, facts::SHORT));
    let remarks: String =
        facts::all_remarks(report).iter().map(|remark| format!("note: {remark}\n")).collect();
    markdown_block(&format!("{}\n{facts}{remarks}", report.headline()))
}

fn row(case: &CaseReport) -> String {
    let count = |status| case.stages.iter().filter(|stage| stage.status == status).count();
    let known =
        case.stages.iter().filter(|stage| stage.status == Status::Fail && stage.known.is_some()).count();
    let known = if known > 0 { format!(" ({known} known)") } else { String::new() };
    let nearest = case
        .stages
        .iter()
        .filter_map(|stage| Some((&stage.name, stage.deciding()?)))
        .max_by(|a, b| a.1.share.0.total_cmp(&b.1.share.0))
        .map(|(stage, deciding)| format!("{}: {}", markdown(stage), deciding.text()));
    format!(
        "| {} | {} | {}{known} | {} | {} |\n",
        markdown(&case.name),
        count(Status::Pass),
        count(Status::Fail),
        count(Status::NotRun),
        nearest.unwrap_or_default()
    )
}

pub fn summary(report: &Report) -> String {
    format!(
        "## parity: {}\n\n{}\n\n{}\n\
         | case | passed | failed | not run | largest share of a limit |\n|---|---:|---:|---:|---|\n{}\n\
         To repeat it:\n\n{}",
        report.state().word(),
        markdown(&report.title),
        findings(report),
        report.cases.iter().map(row).collect::<String>(),
        markdown_block(&report.command)
    )
}
