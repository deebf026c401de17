//! Finds the gates and runs under some folders, and tells which parts make one gate.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::merge::{self, StoredPart};
use super::part::{self, Part};
use super::review;
use crate::error::{Result, refuse};
use crate::files::folders;
use crate::plan::{Outcome, Report};
use crate::report;
use crate::report::index::{Group, Index, Row};

/// Deep enough for a folder of gates, each of parts that a CI system put in folders of their own.
const SEARCH_DEPTH: usize = 6;

#[derive(Default)]
pub struct Found {
    pub gates: Vec<PathBuf>,
    /// Those of the gates too.
    pub runs: Vec<PathBuf>,
}

impl Found {
    /// `visited` keeps a folder that is named twice, or linked to, from counting twice.
    fn search(&mut self, folder: &Path, depth: usize, visited: &mut HashSet<PathBuf>) -> Result<()> {
        if folder.canonicalize().is_ok_and(|real| !visited.insert(real)) {
            return Ok(());
        }
        if folder.join(report::FILE).is_file() {
            self.runs.push(folder.to_owned());
            return Ok(());
        }
        if folder.join(part::FILE).is_file() {
            self.gates.push(folder.to_owned());
        }
        let children = folders::entry_names(folder)?.into_iter().map(|name| folder.join(name));
        children
            .filter(|child| depth < SEARCH_DEPTH && child.is_dir())
            .try_for_each(|child| self.search(&child, depth + 1, visited))
    }
}

fn find_all(roots: &[PathBuf]) -> Result<Found> {
    let (mut found, mut visited) = (Found::default(), HashSet::new());
    roots.iter().try_for_each(|root| found.search(root, 0, &mut visited))?;
    Ok(found)
}

pub fn find(root: &Path) -> Result<Found> {
    find_all(&[root.to_owned()])
}

/// A folder's path from the root that it was found under.
fn short_name(folder: &Path, roots: &[PathBuf]) -> String {
    let rest = match roots {
        [root] => folder.strip_prefix(root).ok().filter(|rest| rest.iter().next().is_some()),
        _ => None,
    };
    rest.unwrap_or(folder).display().to_string()
}

fn not_one_gate<T>(first: &StoredPart, second: &StoredPart, difference: &str) -> Result<T> {
    refuse!(
        "{} and {} are not different parts of one gate: {difference}. Keep each gate's parts in a folder of their own.",
        first.folder.display(),
        second.folder.display()
    )
}

fn twins(parts: &[StoredPart]) -> Option<(&StoredPart, &StoredPart)> {
    parts.iter().enumerate().find_map(|(at, later)| {
        let earlier = parts[..at].iter().find(|earlier| earlier.part.partition == later.part.partition);
        Some((earlier?, later))
    })
}

fn split_by<K: Ord>(parts: Vec<StoredPart>, key: impl Fn(&StoredPart) -> K) -> Vec<Vec<StoredPart>> {
    let mut groups: BTreeMap<K, Vec<StoredPart>> = BTreeMap::new();
    parts.into_iter().for_each(|part| groups.entry(key(&part)).or_default().push(part));
    groups.into_values().collect()
}

/// Parts of one matrix are one gate. Where it was run more than once, their folders tell them apart.
fn split_repeats(parts: Vec<StoredPart>, depth: usize) -> Result<Vec<Vec<StoredPart>>> {
    let Some((first, second)) = twins(&parts) else { return Ok(vec![parts]) };
    let (number, count) = first.part.partition;
    if count == 1 {
        return Ok(parts.into_iter().map(|whole| vec![whole]).collect());
    }
    if first.folder.parent() == second.folder.parent() {
        return not_one_gate(first, second, &format!("both are part {number}/{count}"));
    }
    let above = |stored: &StoredPart| -> PathBuf {
        stored.folder.parent().into_iter().flatten().take(depth).collect()
    };
    let split = split_by(parts, above).into_iter().map(|group| split_repeats(group, depth + 1));
    Ok(split.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Two partial gates side by side, each with parts that the other lacks, were meant to be one.
fn refuse_mismatched(gates: &[Vec<StoredPart>]) -> Result<()> {
    let is_partial = |gate: &&Vec<StoredPart>| gate.len() < gate[0].part.partition.1;
    let partial: Vec<&Vec<StoredPart>> = gates.iter().filter(is_partial).collect();
    for (at, later) in partial.iter().enumerate() {
        for earlier in &partial[..at] {
            let (first, second) = (&earlier[0], &later[0]);
            let overlap =
                earlier.iter().any(|a| later.iter().any(|b| a.part.partition.0 == b.part.partition.0));
            if overlap || first.folder.parent() != second.folder.parent() {
                continue;
            }
            let (first_count, second_count) = (first.part.partition.1, second.part.partition.1);
            if first_count != second_count {
                return not_one_gate(
                    first,
                    second,
                    &format!("they are of {first_count} and {second_count} parts"),
                );
            }
            // Another build may digest the same file differently, and then that is the better answer.
            merge::refuse_different_builds(first, second)?;
            return not_one_gate(first, second, "their parity.toml differs");
        }
    }
    Ok(())
}

fn into_gates(parts: Vec<StoredPart>) -> Result<Vec<Vec<StoredPart>>> {
    let matrix_of = |stored: &StoredPart| {
        (stored.part.config.clone(), stored.part.matrix.clone(), stored.part.partition.1)
    };
    let mut gates = Vec::new();
    for alike in split_by(parts, matrix_of) {
        gates.extend(split_repeats(alike, 1)?);
    }
    gates.sort_by(|a, b| a[0].folder.cmp(&b[0].folder));
    refuse_mismatched(&gates)?;
    Ok(gates)
}

fn stray_row(name: &str, folder: PathBuf) -> Row {
    match Report::read(&folder) {
        Ok(report) => Row::of(name, review::outcome_of_stored(&report), &report, folder),
        Err(error) => Row::without_report(name, Outcome::Incomplete, error.to_string()),
    }
}

/// Each gate under the folders with its own verdict, and then the runs that belong to none.
pub fn index(roots: &[PathBuf]) -> Result<Index> {
    let Found { gates, mut runs } = find_all(roots)?;
    if gates.is_empty() && runs.is_empty() {
        refuse!("{} holds no report. Name a run's folder, or a folder of runs.", roots[0].display());
    }
    let read = |folder: PathBuf| Ok(StoredPart { part: Part::read(&folder)?, folder });
    let parts = gates.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let in_a_gate: HashSet<PathBuf> = parts.iter().flat_map(StoredPart::run_folders).collect();
    runs.retain(|run| !in_a_gate.contains(run));

    let mut groups = Vec::new();
    for gate in into_gates(parts)? {
        let folders: Vec<String> = gate.iter().map(|stored| short_name(&stored.folder, roots)).collect();
        let vanished: BTreeSet<String> =
            gate.iter().flat_map(|stored| stored.part.vanished.clone()).collect();
        groups.push(Group {
            title: format!("gate {}", folders.join(" + ")),
            rows: merge::rows(&gate)?,
            vanished: Vec::from_iter(vanished),
        });
    }
    if !runs.is_empty() {
        let rows = runs.into_iter().map(|run| stray_row(&short_name(&run, roots), run)).collect();
        groups.push(Group { title: "runs of no gate".into(), rows, vanished: Vec::new() });
    }
    Ok(Index { groups })
}
