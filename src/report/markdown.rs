//! `summary.md`: short enough for a pull request's comment.

use super::escape::{markdown, markdown_block};
use super::terminal;
use crate::plan::{Report, Status};

/// The breach and all that is known of it, or else the headline.
pub fn findings(report: &Report) -> String {
    let facts = report.first_breach.as_ref().map(terminal::facts).unwrap_or_default();
    let remarks: String =
        terminal::remarks(report).iter().map(|remark| format!("note: {remark}\n")).collect();
    markdown_block(&format!("{}\n{}{remarks}", report.headline(), terminal::labelled(&facts)))
}

pub fn summary(report: &Report) -> String {
    let mut text = format!(
        "## parity: {}\n\n{}\n\n{}\n",
        report.verdict.word(),
        markdown(&report.title),
        findings(report)
    );
    text += "| case | passed | failed | not run | nearest to a limit |\n|---|---:|---:|---:|---|\n";
    for case in &report.cases {
        let [passed, failed, skipped] = [Status::Pass, Status::Fail, Status::NotRun]
            .map(|status| case.stages.iter().filter(|stage| stage.status == status).count());
        let judged = case.stages.iter().filter(|stage| stage.status != Status::NotRun);
        let nearest = judged
            .filter_map(|stage| Some((stage, stage.tightest()?)))
            .max_by(|a, b| (a.1.ratio.0 / a.1.limit).total_cmp(&(b.1.ratio.0 / b.1.limit)));
        let nearest = nearest.map(|(stage, worst)| {
            format!("{}: {} of {:.1}", markdown(&stage.name), worst.ratio.multiple(), worst.limit)
        });
        text += &format!(
            "| {} | {passed} | {failed} | {skipped} | {} |\n",
            markdown(&case.name),
            nearest.unwrap_or_default()
        );
    }
    text + "\nTo repeat it:\n\n" + &markdown_block(&report.command)
}
