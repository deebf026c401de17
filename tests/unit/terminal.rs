//! What a user reads, for every way that a run can end. The figures are made up.

use std::path::Path;

use crate::judge;
use crate::plan::{
    BelowFloor, Breach, BreachKind, CaseReport, Cause, Event, Evidence, Num, Report, StageId, StageReport,
    Statistic, Status, TestedFault, Verdict,
};
use crate::report::{Draft, html, junit, markdown, terminal};

const STAGES: [&str; 5] = ["patches", "vision.layer.0", "vision.layer.1", "vision.layer.2", "logits"];

fn planned(name: &str) -> StageReport {
    StageReport::not_run(&StageId::from_stored_name(name).unwrap())
}

fn concluded(mut draft: Draft, error: Option<&str>) -> Report {
    draft.close(error.map(str::to_owned));
    Report { verdict: judge::outcome(&draft.report, &[]).verdict(), ..draft.report }
}

fn stage(name: &str, ratio: f64) -> Event {
    let statistics = vec![Statistic { name: "whole tensor".into(), ratio: Num(ratio), limit: 9.5 }];
    let (own_error, noise_floor, total_error) =
        (Some(Num(ratio * 1e-7)), Some(Num(1e-7)), Some(Num(ratio * 2e-7)));
    let status = if ratio < 9.5 { Status::Pass } else { Status::Fail };
    let report = StageReport { status, own_error, noise_floor, total_error, statistics, ..planned(name) };
    Event::Stage { case: 0, report: Box::new(report) }
}

fn report(events: impl IntoIterator<Item = Event>, error: Option<&str>) -> Report {
    let mut draft = Draft::new(Report {
        title: "a fixture".into(),
        command: "parity run --family qwen2_5_vl".into(),
        ..Report::default()
    });
    draft.apply(Event::Planned(CaseReport {
        name: "multi_window".into(),
        stages: STAGES.map(planned).into(),
        ..CaseReport::default()
    }));
    events.into_iter().for_each(|event| draft.apply(event));
    concluded(draft, error)
}

fn failing(edit: impl FnOnce(&mut Breach)) -> Report {
    let mut breach = Breach {
        flat_index: Some(310),
        coordinates: vec![4, 54],
        actual: Some(Num(0.3125)),
        reference: Some(Num(0.2851)),
        max_absolute: Some(Num(0.2031)),
        mismatches: Some(2999),
        elements: Some(12288),
        hypotheses_tried: 31,
        ..Breach::new("is 410x its noise floor.".into()).placed("multi_window", STAGES[2])
    };
    edit(&mut breach);
    report(
        [
            stage(STAGES[0], 1.0),
            stage(STAGES[1], 1.5),
            stage(STAGES[2], 410.0),
            Event::Breach(Box::new(breach)),
        ],
        None,
    )
}

fn shown(report: &Report) -> String {
    terminal::summary(report, Path::new("out"))
}

#[test]
fn a_pass() {
    insta::assert_snapshot!(shown(&report(STAGES.map(|name| stage(name, 1.25)), None)));
}

#[test]
fn a_pass_says_what_it_ruled_out_and_where() {
    let tested = |detail: &str, stages| TestedFault { name: "fault".into(), detail: detail.into(), stages };
    let below_floor = BelowFloor {
        ruled_out: vec![tested("erf for tanh GELU", 3), tested("epsilon 1e-5 for 1e-6", 1)],
        too_small: vec![tested("epsilon 1e-5 for 1e-6", 2), tested("a scale 1% off", 3)],
    };
    let events = STAGES.map(|name| stage(name, 1.0)).into_iter().chain([Event::BelowFloor(below_floor)]);
    insta::assert_snapshot!(terminal::conclusion(&report(events, None), Path::new("out")));
}

#[test]
fn a_confirmed_cause() {
    let report = failing(|breach| {
        let detail = "norm1 uses epsilon 1e-5; the reference uses 1e-6".into();
        (breach.part, breach.cause) =
            (Some("norm1".into()), Some(Cause { name: "norm-epsilon".into(), detail, confirmed: true }));
    });
    insta::assert_snapshot!([shown(&report), markdown::summary(&report), junit::of_run(&report)].join("\n"));
}

#[test]
fn no_cause() {
    let tried = Evidence {
        name: "activation".into(),
        detail: "mlp.act_fn is erf GELU".into(),
        ratio: Num(380.0),
        holds: false,
    };
    let reports = [
        failing(|breach| breach.evidence.push(tried)),
        failing(|breach| breach.kind = Some(BreachKind::Precision)),
    ];
    insta::assert_snapshot!(reports.map(|report| shown(&report)).join("\n"));
}

#[test]
fn an_interrupted_run() {
    insta::assert_snapshot!(shown(&report([stage(STAGES[0], 1.0)], Some("the run was interrupted."))));
}

#[test]
fn a_run_interrupted_after_a_breach_says_both() {
    let mut report = failing(|breach| {
        breach.span = ["", "model.embed_tokens", "model.layers.0"].map(String::from).into();
        breach.dump_next = vec!["model.embed_tokens".into()];
    });
    (report.interrupted, report.verdict) = (true, Verdict::Incomplete);
    insta::assert_snapshot!(terminal::conclusion(&report, Path::new("out")));
}

#[test]
fn a_stage_that_never_arrives_is_no_pass() {
    let partial = report(STAGES[1..].iter().map(|name| stage(name, 1.0)), None);
    let empty = concluded(Draft::default(), None);
    assert_eq!([partial.verdict, empty.verdict], [Verdict::Incomplete; 2]);
    insta::assert_snapshot!([partial, empty].map(|report| shown(&report)).join("\n"));
}

#[test]
fn the_page_of_a_huge_run_stays_small_and_keeps_its_breach() {
    let mut report = failing(|_| {});
    let detail = crate::plan::Detail { row_levels: Some("A".repeat(20_000)), ..Default::default() };
    let passed = StageReport { status: Status::Pass, detail: Some(detail), ..planned("vision.layer.9") };
    report
        .cases
        .extend((0..8).map(|_| CaseReport { stages: vec![passed.clone(); 150], ..CaseReport::default() }));
    let page = html::page(&report);
    assert!(page.contains("\"status\":\"fail\""));
    assert!((4_800_000..5_000_000).contains(&page.len()), "{} bytes", page.len());
    // Leaving out drawings was enough, so every stage keeps its figures.
    assert_eq!(page.matches("\"own_error\":").count(), report.stages().count());
}

#[test]
fn the_page_of_a_long_decode_stays_small_and_keeps_its_breach() {
    let mut report = failing(|_| {});
    let mut passed = report.cases[0].stages[1].clone();
    (passed.id.step, passed.reason) = (1, Some("long ".repeat(400)));
    report.cases[0].stages.splice(..0, vec![passed; 3000]);
    let page = html::page(&report);
    assert!(page.contains("\"status\":\"fail\"") && page.contains("\"name\":\"patches\""));
    assert!((4_800_000..5_000_000).contains(&page.len()), "{} bytes", page.len());
}
