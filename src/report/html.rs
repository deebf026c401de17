//! `report.html` and a folder's index: single files that need no server and no network.

use serde_json::{Value, json};

use super::escape::markup;
use super::terminal;
use crate::plan::{Report, Status, Verdict};

const STYLE: &str = include_str!("page/style.css");
const SCRIPTS: [&str; 4] = [
    include_str!("page/dom.js"),
    include_str!("page/chart.js"),
    include_str!("page/stage.js"),
    include_str!("page/main.js"),
];

/// The page's data is thinned until it fits, so that the page stays under 5 MB.
const DATA_BYTES: usize = 4_500_000;

fn document(title: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n\
         <link rel=\"icon\" href=\"data:,\">\n<title>{}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n{body}</body>\n</html>\n",
        markup(title)
    )
}

/// Four digits are all that the page shows.
fn shorten_numbers(value: &mut Value) {
    match value {
        Value::Number(number)
            if number.is_f64() && number.as_f64().is_some_and(|number| number.fract() != 0.0) =>
        {
            *value = json!(
                format!("{:.3e}", number.as_f64().unwrap_or_default()).parse::<f64>().unwrap_or_default()
            );
        }
        Value::Array(items) => items.iter_mut().for_each(shorten_numbers),
        Value::Object(fields) => fields
            .iter_mut()
            .filter(|(key, _)| !["worst", "provenance"].contains(&key.as_str()))
            .for_each(|(_, field)| shorten_numbers(field)),
        _ => {}
    }
}

/// Each step drops more of what passed. What failed goes last.
fn thin(report: &mut Report, step: u32) {
    let failing = report.first_breach.as_ref().map(|breach| breach.case.clone());
    for case in &mut report.cases {
        let is_failing = Some(&case.name) == failing.as_ref();
        let mut failures = 0;
        for stage in &mut case.stages {
            failures += usize::from(stage.status == Status::Fail);
            let is_picture = stage.detail.as_ref().is_some_and(|detail| detail.pictures.is_some());
            let keeps_detail = if stage.status == Status::Fail {
                failures <= 8
            } else {
                is_failing && (step < 3 || is_picture && step < 5)
            };
            if step >= 2 && !keeps_detail {
                stage.detail = None;
            }
        }
        case.stages
            .retain(|stage| stage.status == Status::Fail || stage.id.step == 0 || stage.id.holds.is_logits());
        if step >= 4 {
            let first_failure =
                case.stages.iter().position(|stage| stage.status == Status::Fail).unwrap_or(0);
            let kept = 16384 >> step;
            case.stages.drain(..first_failure.saturating_sub(kept / 2));
            case.stages.truncate(kept);
        }
    }
    report.later_breaches.truncate(64);
}

fn data(report: &Report) -> String {
    let mut shown = report.clone();
    let counts: Vec<Value> = report
        .cases
        .iter()
        .map(|case| {
            json!(
                [Status::Pass, Status::Fail, Status::NotRun].map(|status| case
                    .stages
                    .iter()
                    .filter(|stage| stage.status == status)
                    .count())
            )
        })
        .collect();
    for step in 1.. {
        let mut data = json!({
            "report": shown,
            "counts": counts,
            "headline": report.headline(),
            "facts": report.first_breach.as_ref().map(terminal::facts),
            "remarks": terminal::remarks(report),
            "thinned": step > 1,
        });
        shorten_numbers(&mut data);
        // With no `<` in it, no text can end the element that holds the data.
        let data = data.to_string().replace('<', "\\u003c");
        if data.len() <= DATA_BYTES || step > 8 {
            return data;
        }
        thin(&mut shown, step);
    }
    unreachable!("the steps are bounded above")
}

pub fn page(report: &Report) -> String {
    let body = format!(
        "<main id=\"page\"><noscript><h1>{}</h1><p>{}</p><p>The rest of this page needs JavaScript.</p></noscript></main>\n\
         <script type=\"application/json\" id=\"data\">{}</script>\n<script>\n\"use strict\";\n{}</script>\n",
        report.verdict.word(),
        markup(&report.headline()),
        data(report),
        SCRIPTS.concat()
    );
    document(&format!("{} · parity · {}", report.verdict.word(), report.title), &body)
}

pub struct IndexRow {
    pub name: String,
    /// The run's folder from the index, part by part. `None` for a run that never started.
    pub folder: Option<Vec<String>>,
    pub verdict: Verdict,
    pub headline: String,
}

pub fn index(verdict: Verdict, headline: &str, rows: &[IndexRow]) -> String {
    let badge = |verdict: Verdict| {
        format!("<span class=\"badge {}\">{}</span>", verdict.word().to_lowercase(), verdict.word())
    };
    let encode = |part: &String| {
        part.bytes()
            .map(|byte| {
                if byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
                    char::from(byte).to_string()
                } else {
                    format!("%{byte:02X}")
                }
            })
            .collect::<String>()
    };
    let row = |row: &IndexRow| {
        let name = match &row.folder {
            Some(parts) => format!(
                "<a href=\"./{}/report.html\">{}</a>",
                parts.iter().map(encode).collect::<Vec<_>>().join("/"),
                markup(&row.name)
            ),
            None => markup(&row.name),
        };
        format!(
            "<tr><td>{}</td><th scope=\"row\">{name}</th><td class=\"prose\">{}</td></tr>\n",
            badge(row.verdict),
            markup(&row.headline)
        )
    };
    let body = format!(
        "<main>\n<header><h1>{} {}</h1></header>\n<table><thead><tr><th>verdict</th><th>run</th><th>outcome</th></tr></thead>\n<tbody>\n{}</tbody></table>\n</main>\n",
        badge(verdict),
        markup(headline),
        rows.iter().map(row).collect::<String>()
    );
    document(&format!("{} · parity runs", verdict.word()), &body)
}
