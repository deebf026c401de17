//! The runs of one gate, from its parts. Each is judged again from its own report.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::part::{self, NOT_ENDED, Part, RunRecord};
use super::review;
use crate::error::{Result, refuse};
use crate::files::digest::{self, Hashes};
use crate::plan::{Outcome, Report, Sources};
use crate::report::index::Row;

pub struct StoredPart {
    pub part: Part,
    pub folder: PathBuf,
}

impl StoredPart {
    pub fn run_folders(&self) -> impl Iterator<Item = PathBuf> {
        self.part.share().map(|run| part::run_folder(&self.folder, run))
    }
}

/// Something that a run read or was made by, which every part must have seen alike.
struct Sight {
    /// Follows "saw different".
    what: String,
    hashes: Hashes,
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn build_of(report: &Report) -> Sight {
    let fact = |key: &str| Some((key.to_owned(), text_of(report.provenance.get(key)?)));
    let hashes = ["build", "parity", "contract"].into_iter().filter_map(fact).collect();
    Sight { what: "builds of parity".into(), hashes }
}

fn sights(report: &Report) -> Vec<Sight> {
    let unnamed = Sources::default();
    let sources = report.standing.as_ref().map_or(&unnamed, |standing| &standing.sources);
    let one_hash =
        |what: String, hash: String| Sight { what, hashes: [("its hash".to_owned(), hash)].into() };
    let mut sights = vec![build_of(report)];
    if let Some(checkpoint) = report.provenance.get("checkpoint") {
        let name = sources.model.clone().unwrap_or_else(|| text_of(&checkpoint["model"]));
        let files = checkpoint["sha256"].as_object().into_iter().flatten();
        let hashes = files.map(|(file, hash)| (file.clone(), text_of(hash))).collect();
        sights.push(Sight { what: format!("checkpoints as {name}"), hashes });
    }
    let trace_hash = report.provenance.get("inputs").and_then(|inputs| inputs.get("trace"));
    if let (Some(name), Some(hash)) = (&sources.trace, trace_hash) {
        sights.push(one_hash(format!("traces as {name}"), text_of(hash)));
    }
    sights
        .extend(sources.files.iter().map(|(name, hash)| one_hash(format!("files as {name}"), hash.clone())));
    sights
}

/// What was seen first of each thing, and by which part.
#[derive(Default)]
struct Witnesses<'p>(HashMap<String, (Hashes, &'p Path)>);

impl<'p> Witnesses<'p> {
    fn check_same(&mut self, sight: Sight, part: &'p Path) -> Result<()> {
        let (seen, witness) = match self.0.entry(sight.what.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert((sight.hashes.clone(), part)),
        };
        let Some((key, _)) = digest::first_change(seen, &sight.hashes) else { return Ok(()) };
        let shown = |hashes: &Hashes| hashes.get(&key).map_or("absent".into(), |hash| format!("{hash:.16}"));
        refuse!(
            "{} and {} saw different {}: {key} is {} in one and {} in the other. Run every part again with the same.",
            witness.display(),
            part.display(),
            sight.what,
            shown(seen),
            shown(&sight.hashes)
        )
    }
}

pub fn refuse_different_builds(first: &StoredPart, second: &StoredPart) -> Result<()> {
    let mut witnesses = Witnesses::default();
    for stored in [first, second] {
        if let Some(report) = stored.run_folders().find_map(|folder| Report::read(&folder).ok()) {
            witnesses.check_same(build_of(&report), &stored.folder)?;
        }
    }
    Ok(())
}

fn row_without_report(name: &str, record: Option<&RunRecord>) -> Row {
    match record {
        None => Row::without_report(name, Outcome::Incomplete, NOT_ENDED),
        Some(record) if record.outcome <= Outcome::Known => {
            Row::without_report(name, Outcome::Incomplete, "Its report is missing or damaged.")
        }
        Some(record) => Row::without_report(name, record.outcome, &record.headline),
    }
}

/// A run stands as its report does, or as its gate recorded where that is worse.
fn row(name: &str, record: Option<&RunRecord>, mut report: Report, folder: PathBuf) -> Row {
    let lists_its_waivers = report.standing.is_some();
    if let Some(known) = record.filter(|record| record.outcome == Outcome::Known && !lists_its_waivers) {
        let reason = known.headline.split_once("Known: ").map_or("", |(_, reason)| reason);
        review::waive_recorded_breaches(&mut report, name, reason);
    }
    let mut row = Row::of(name, review::outcome_of_stored(&report), &report, folder);
    match record {
        Some(record) if record.outcome > row.outcome => {
            (row.outcome, row.headline) = (record.outcome, record.headline.clone())
        }
        None if !lists_its_waivers => (row.outcome, row.headline) = (Outcome::Incomplete, NOT_ENDED.into()),
        _ => {}
    }
    if let Some(record) = record {
        row.changes.clone_from(&record.changes);
    }
    row
}

/// `parts` are different parts of one matrix, and at least one.
pub fn rows(parts: &[StoredPart]) -> Result<Vec<Row>> {
    let (matrix, count) = (&parts[0].part.matrix, parts[0].part.partition.1);
    let by_number: HashMap<usize, &StoredPart> =
        parts.iter().map(|stored| (stored.part.partition.0, stored)).collect();
    let records: HashMap<&String, &RunRecord> =
        parts.iter().flat_map(|stored| &stored.part.runs).map(|record| (&record.name, record)).collect();

    let (mut rows, mut witnesses) = (Vec::new(), Witnesses::default());
    for (at, name) in matrix.iter().enumerate() {
        let number = at % count + 1;
        let Some(stored) = by_number.get(&number) else {
            rows.push(Row::without_report(
                name,
                Outcome::Incomplete,
                format!("Part {number}/{count} is missing."),
            ));
            continue;
        };
        let (record, folder) = (records.get(name).copied(), part::run_folder(&stored.folder, name));
        let Ok(report) = Report::read(&folder) else {
            rows.push(row_without_report(name, record));
            continue;
        };
        if parts.len() > 1 {
            sights(&report).into_iter().try_for_each(|sight| witnesses.check_same(sight, &stored.folder))?;
        }
        rows.push(row(name, record, report, folder));
    }
    Ok(rows)
}
