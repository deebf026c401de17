//! JUnit XML, as Jenkins' junit-10 schema has it: a suite for each case, and a test for each stage.

use std::collections::HashMap;
use std::time::Duration;

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::escape::terminal_lines as visible;
use super::headline::Breached;
use super::{facts, terminal};
use crate::plan::{CaseReport, Outcome, Report, StageReport, Status};

/// A known breach is skipped, since it is neither right nor news. Its `type` tells the states apart.
fn status(outcome: Outcome, message: &str) -> TestCaseStatus {
    let mut status = match outcome {
        Outcome::Pass => TestCaseStatus::success(),
        Outcome::Known => TestCaseStatus::skipped(),
        Outcome::Stale | Outcome::Fail => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Outcome::Incomplete | Outcome::Refused | Outcome::Broken => {
            TestCaseStatus::non_success(NonSuccessKind::Error)
        }
    };
    status.set_type(outcome.word()).set_message(visible(message));
    status
}

fn stage_status(stage: &StageReport, breached: Option<&Breached<'_>>) -> TestCaseStatus {
    let reason = stage.reason.as_deref().unwrap_or_default();
    let failure = if stage.known.is_some() { Outcome::Known } else { Outcome::Fail };
    match (stage.status, breached) {
        (Status::Pass, _) => TestCaseStatus::success(),
        (Status::NotRun, _) => {
            let mut skipped = TestCaseStatus::skipped();
            skipped.set_message(visible(reason));
            skipped
        }
        (Status::Fail, None) => status(failure, reason),
        (Status::Fail, Some(breached)) => {
            let mut failed = status(failure, &breached.headline());
            failed.set_description(terminal::labelled(&facts::of_breach(breached.breach, facts::SHORT)));
            failed
        }
    }
}

fn test(name: &str, status: TestCaseStatus, seconds: f64) -> TestCase {
    let mut test = TestCase::new(visible(name), status);
    test.set_time(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    test
}

fn suite(name: &str, tests: impl IntoIterator<Item = TestCase>) -> TestSuite {
    let mut suite = TestSuite::new(visible(name));
    for mut test in tests {
        test.set_classname(suite.name.clone());
        suite.add_test_case(test);
    }
    suite.set_time(suite.test_cases.iter().filter_map(|test| test.time).sum());
    suite
}

pub fn case_suites(prefix: &str, report: &Report) -> Vec<TestSuite> {
    let breached = report.breached();
    let by_place: HashMap<_, _> =
        breached.iter().map(|one| ((&one.breach.case, &one.breach.stage), one)).collect();
    let case_suite = |case: &CaseReport| {
        let tests = case.stages.iter().map(|stage| {
            let breached = by_place.get(&(&case.name, &stage.name)).copied();
            test(&stage.name, stage_status(stage, breached), stage.seconds)
        });
        suite(&format!("{prefix}{}", case.name), tests)
    };
    report.cases.iter().map(case_suite).collect()
}

/// One test that stands for a whole run.
pub fn outcome_suite(name: &str, test_name: &str, outcome: Outcome, headline: &str) -> TestSuite {
    suite(name, [test(test_name, status(outcome, headline), 0.0)])
}

/// Where the stages alone would misstate the run, as skipped tests read as green, it gets a test too.
pub fn of_run(report: &Report) -> String {
    let mut suites = case_suites("", report);
    if !matches!(report.state(), Outcome::Pass | Outcome::Fail) {
        suites.push(outcome_suite("run", "verdict", report.state(), &report.headline()));
    }
    document(suites)
}

pub fn document(suites: Vec<TestSuite>) -> String {
    let mut root = quick_junit::Report::new("parity");
    root.set_time(suites.iter().filter_map(|suite| suite.time).sum()).add_test_suites(suites);
    let xml = root.to_string().expect("writing valid text to memory cannot fail");
    // quick-junit counts skipped tests on the root too, where the schema has no such attribute.
    xml.replacen(&format!(" skipped=\"{}\"", root.skipped), "", 1)
}

/// Keeps a suite apart from those of the same name in other gates.
pub fn prefix(suite: &mut TestSuite, title: &str) {
    suite.name = format!("{}/{}", visible(title), suite.name.as_str()).into();
    suite.test_cases.iter_mut().for_each(|test| test.classname = Some(suite.name.clone()));
}
