//! The one verdict function, with and without a gate's known breaches.

use proptest::prelude::*;

use crate::commands::gate::review;
use crate::plan::Status::{Fail, NotRun, Pass};
use crate::plan::{Answer, CaseReport, KnownBreach, Outcome, Report, StageId, StageReport, Status};

const STAGES: [&str; 4] = ["position_ids", "text.layer.0", "logits", "tokens"];

fn case(name: &str, statuses: [Status; 4]) -> CaseReport {
    let stage = |(name, status)| StageReport {
        status,
        ..StageReport::not_run(&StageId::from_stored_name(name).unwrap())
    };
    CaseReport {
        name: name.into(),
        stages: STAGES.into_iter().zip(statuses).map(stage).collect(),
        ..CaseReport::default()
    }
}

fn report(statuses: [Status; 4]) -> Report {
    Report { cases: vec![case("first", statuses)], ..Report::default() }
}

fn outcome(report: &Report, waived: &[&str]) -> Outcome {
    let known =
        |stage: &&str| KnownBreach { run: "*".into(), stage: (*stage).into(), ..KnownBreach::default() };
    let known: Vec<KnownBreach> = waived.iter().map(known).collect();
    review::outcome(report, &known)
}

#[test]
fn what_a_known_breach_leaves_unjudged_must_be_waived_too() {
    let report = report([Fail, NotRun, NotRun, NotRun]);
    assert_eq!(outcome(&report, &[]), Outcome::Fail);
    assert_eq!(outcome(&report, &["position_ids"]), Outcome::Incomplete);
    assert_eq!(outcome(&report, &["position_ids", "text.*", "logits"]), Outcome::Incomplete);
    assert_eq!(outcome(&report, &["position_ids", "text.*", "logits", "tokens"]), Outcome::Known);
}

#[test]
fn tokens_that_arrived_are_excused_with_their_logits() {
    let mut report = report([Pass, Pass, Fail, NotRun]);
    assert_eq!(outcome(&report, &["logits"]), Outcome::Incomplete);
    let answer = Answer {
        stage: "tokens".into(),
        text: String::new(),
        reference_text: String::new(),
        steps: Vec::new(),
    };
    report.cases[0].answers.push(answer);
    assert_eq!(outcome(&report, &["logits"]), Outcome::Known);
    assert_eq!(outcome(&report, &["logits", "tokens"]), Outcome::Known);
    report.cases[0].stages[3].status = Fail;
    assert_eq!(outcome(&report, &["logits"]), Outcome::Fail);
}

#[test]
fn a_waiver_excuses_nothing_in_a_case_without_a_breach() {
    let mut report = report([Fail, Pass, Pass, Pass]);
    report.cases.push(case("second", [NotRun; 4]));
    assert_eq!(outcome(&report, &["*"]), Outcome::Incomplete);
}

#[test]
fn a_waiver_with_nothing_to_excuse_is_stale_but_a_new_breach_comes_first() {
    assert_eq!(outcome(&report([Pass; 4]), &["logits"]), Outcome::Stale);
    assert_eq!(outcome(&report([Fail, Pass, Pass, Pass]), &["position_ids", "logits"]), Outcome::Stale);
    assert_eq!(outcome(&report([Fail, Pass, Pass, Pass]), &["logits"]), Outcome::Fail);
}

#[test]
fn no_waiver_excuses_an_error_an_interruption_or_a_gap_that_was_ruled_out() {
    let known = report([Pass, Fail, Pass, Pass]);
    let mut uncovered = Report { require_coverage: true, ..known.clone() };
    uncovered.coverage.uncovered.push("lm_head".into());
    let ended = Report { error: Some("the oracle died".into()), ..known.clone() };
    let interrupted = Report { interrupted: true, ..known.clone() };
    assert_eq!(outcome(&known, &["*"]), Outcome::Known);
    for report in [uncovered, ended, interrupted, Report::default()] {
        assert_eq!(outcome(&report, &["*"]), Outcome::Incomplete);
    }
}

proptest! {
    #![proptest_config(super::seeded(256))]

    #[test]
    fn a_run_is_accepted_only_if_each_stage_passed_or_is_waived(
        statuses in prop::array::uniform4(prop::sample::select(vec![Pass, Fail, NotRun])),
        waived in prop::sample::subsequence(STAGES.to_vec(), 0..=4),
    ) {
        let open: Vec<&str> = STAGES.into_iter().zip(statuses).filter(|(_, status)| *status != Pass).map(|(name, _)| name).collect();
        let is_accepted = open == waived && (open.is_empty() || statuses.contains(&Fail));
        prop_assert_eq!(outcome(&report(statuses), &waived) <= Outcome::Known, is_accepted);
    }
}
