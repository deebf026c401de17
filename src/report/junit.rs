//! JUnit XML: a suite for each case, and a test for each stage.

use super::escape::markup;
use super::terminal;
use crate::plan::{CaseReport, Report, StageReport, Status, Verdict};

pub enum Outcome {
    Passed,
    Failed {
        message: String,
        body: String,
    },
    /// The run could not tell.
    Errored(String),
    Skipped(String),
}

pub struct Suite {
    pub name: String,
    pub tests: Vec<(String, Outcome)>,
}

fn case_suite(prefix: &str, report: &Report, case: &CaseReport) -> Suite {
    let test = |stage: &StageReport| {
        let reason = stage.reason.clone().unwrap_or_default();
        let outcome = match (
            stage.status,
            report.breaches().find(|breach| breach.case == case.name && breach.stage == stage.name),
        ) {
            (Status::Pass, _) => Outcome::Passed,
            (Status::NotRun, _) => Outcome::Skipped(reason),
            (Status::Fail, Some(breach)) => Outcome::Failed {
                message: breach.headline(),
                body: terminal::labelled(&terminal::facts(breach)),
            },
            (Status::Fail, None) => Outcome::Failed { message: reason, body: String::new() },
        };
        (stage.name.clone(), outcome)
    };
    Suite { name: format!("{prefix}{}", case.name), tests: case.stages.iter().map(test).collect() }
}

/// An incomplete run gets an error of its own, since skipped tests alone would read as green.
pub fn suites(prefix: &str, report: &Report) -> Vec<Suite> {
    let incomplete = (report.verdict == Verdict::Incomplete).then(|| Suite {
        name: format!("{prefix}run"),
        tests: vec![("verdict".into(), Outcome::Errored(report.headline()))],
    });
    report.cases.iter().map(|case| case_suite(prefix, report, case)).chain(incomplete).collect()
}

fn counts<'s>(suites: impl Iterator<Item = &'s Suite> + Clone) -> String {
    let count = |kind: fn(&Outcome) -> bool| {
        suites.clone().flat_map(|suite| &suite.tests).filter(|(_, outcome)| kind(outcome)).count()
    };
    format!(
        r#"tests="{}" failures="{}" errors="{}" skipped="{}""#,
        count(|_| true),
        count(|outcome| matches!(outcome, Outcome::Failed { .. })),
        count(|outcome| matches!(outcome, Outcome::Errored(_))),
        count(|outcome| matches!(outcome, Outcome::Skipped(_)))
    )
}

pub fn document(suites: &[Suite]) -> String {
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"parity\" {}>\n",
        counts(suites.iter())
    );
    for suite in suites {
        let name = markup(&suite.name);
        xml += &format!("  <testsuite name=\"{name}\" {}>\n", counts(std::iter::once(suite)));
        for (test, outcome) in &suite.tests {
            let inner = match outcome {
                Outcome::Passed => String::new(),
                Outcome::Failed { message, body } => {
                    format!("<failure message=\"{}\">{}</failure>", markup(message), markup(body))
                }
                Outcome::Errored(message) => format!("<error message=\"{}\"/>", markup(message)),
                Outcome::Skipped(message) => format!("<skipped message=\"{}\"/>", markup(message)),
            };
            xml +=
                &format!("    <testcase classname=\"{name}\" name=\"{}\">{inner}</testcase>\n", markup(test));
        }
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}
