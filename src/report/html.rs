//! `report.html`: one file that needs no server and no network.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::escape::markup;
use super::{facts, trim};
use crate::plan::{CaseReport, Report, Status};

const STYLE: &str = include_str!("page/style.css");
const SCRIPTS: &[&str] = &[
    include_str!("page/dom.js"),
    include_str!("page/data.js"),
    include_str!("page/levels.js"),
    include_str!("page/chart.js"),
    include_str!("page/grids.js"),
    include_str!("page/row_labels.js"),
    include_str!("page/place.js"),
    include_str!("page/stage.js"),
    include_str!("page/list.js"),
    include_str!("page/overview.js"),
    include_str!("page/main.js"),
];

/// With the scripts, this keeps the page under 5 MB.
const DATA_BYTES: usize = 4_850_000;

pub(super) fn document(title: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n\
         <link rel=\"icon\" href=\"data:,\">\n<title>{}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n{body}</body>\n</html>\n",
        markup(title)
    )
}

/// With no `<` in it, no text can end the element that holds the data.
pub(super) fn embedded(data: &Value) -> String {
    data.to_string().replace('<', "\\u003c")
}

/// Four digits are all that the page shows, but for the values of single elements.
fn shorten_numbers(value: &mut Value) {
    match value {
        Value::Number(number) => {
            if let Some(long) = number.as_f64().filter(|number| number.fract() != 0.0) {
                *value = json!(format!("{long:.3e}").parse().unwrap_or(long));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(shorten_numbers),
        Value::Object(fields) => fields
            .iter_mut()
            .filter(|(key, _)| !["worst", "integers", "provenance"].contains(&key.as_str()))
            .for_each(|(_, field)| shorten_numbers(field)),
        _ => {}
    }
}

fn counts(case: &CaseReport) -> Value {
    let count = |status| case.stages.iter().filter(|stage| stage.status == status).count();
    let known =
        case.stages.iter().filter(|stage| stage.status == Status::Fail && stage.known.is_some()).count();
    json!({
        "pass": count(Status::Pass),
        "fail": count(Status::Fail) - known,
        "known": known,
        "not_run": count(Status::NotRun),
    })
}

/// The first stage that is named by a known breach which no longer happens.
fn mended(report: &Report) -> Option<Value> {
    report.standing.as_ref()?.known_breaches.iter().find_map(|entry| {
        let stages = report.cases.iter().flat_map(|case| case.stages.iter().map(move |stage| (case, stage)));
        let mut named = stages.filter(|(case, stage)| entry.names(&case.name, &stage.name));
        let (case, stage) = named.clone().next()?;
        named
            .all(|(_, stage)| stage.status == Status::Pass)
            .then(|| json!({"case": case.name, "stage": stage.name}))
    })
}

/// The report, with the words and shares that the other writers use, so that the page cannot differ.
fn data(report: &Report) -> Value {
    let breached = report.breached();
    let by_place: HashMap<_, _> =
        breached.iter().map(|one| ((&one.breach.case, &one.breach.stage), one)).collect();
    let mut shown = json!(report);
    shown["later_breaches"] = json!([]);
    if let Some(seconds) = shown.pointer_mut("/provenance/seconds").and_then(Value::as_object_mut) {
        seconds.shift_remove("stages");
    }
    for (at, case) in report.cases.iter().enumerate() {
        let shown = &mut shown["cases"][at];
        shown["counts"] = counts(case);
        for (at, stage) in case.stages.iter().enumerate() {
            let shown = &mut shown["stages"][at];
            if stage.id.holds.lies_on_picture() {
                shown["on_picture"] = json!(true);
            }
            if let Some(deciding) = stage.deciding() {
                let (share, text) = (deciding.share, deciding.text());
                shown["deciding"] = json!({"statistic": deciding.statistic, "share": share, "text": text});
            }
            if let Some(breached) = by_place.get(&(&case.name, &stage.name)) {
                shown["headline"] = json!(breached.headline());
                shown["facts"] = json!(facts::of_breach(breached.breach, facts::WHOLE));
                shown["folded_facts"] = json!(facts::of_search(breached.breach));
                shown["place"] = json!(breached.breach.place);
            }
        }
    }
    let leading =
        breached.first().map(|first| json!({"case": first.breach.case, "stage": first.breach.stage}));
    let mut data = json!({
        "report": null,
        "state": report.state(),
        "finding": report.finding(),
        "reach": report.reach(),
        "leading": leading,
        "mended": mended(report),
        "remarks": facts::remarks(report),
    });
    // The macro would copy it, and it is by far the largest thing that a run of many stages holds.
    data["report"] = shown;
    shorten_numbers(&mut data);
    data
}

pub fn page(report: &Report) -> String {
    let mut data = data(report);
    trim::fit(&mut data, report, DATA_BYTES);
    let word = report.state().word();
    let body = format!(
        "<main id=\"page\"><noscript><h1>{word}</h1><p>{}</p><p>The rest of this page needs JavaScript.</p></noscript></main>\n\
         <script type=\"application/json\" id=\"data\">{}</script>\n<script>\n\"use strict\";\n{}</script>\n",
        markup(&report.headline()),
        embedded(&data),
        SCRIPTS.concat()
    );
    document(&format!("{word} · parity · {}", report.title), &body)
}
