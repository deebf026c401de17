//! Each stage's change in own error since an earlier report. It informs, and never gates.

use std::collections::HashMap;
use std::path::Path;

use super::summary::find_folders;
use crate::error::{Result, refuse};
use crate::files::{self, text::file_name_for};
use crate::plan::{Num, Report};
use crate::report;
use crate::report::escape::markdown;
use crate::report::terminal::scientific;

/// How many changes of a run go into the gate's summary. `changes.md` has them all.
const LARGEST_CHANGES: usize = 5;

/// Every report under a folder, by the name of its own folder.
pub fn reports(folder: &Path) -> Result<Vec<(String, Report)>> {
    let read = |path: &std::path::PathBuf| {
        Ok((path.file_name().unwrap_or_default().to_string_lossy().into_owned(), Report::read(path)?))
    };
    match find_folders(folder, report::FILE)?.iter().map(read).collect::<Result<Vec<_>>>()? {
        found if found.is_empty() => refuse!(
            "{} holds no report to take as the baseline. Name an earlier gate's folder.",
            folder.display()
        ),
        found => Ok(found),
    }
}

/// The earlier run of the same name or, failing that, with the same title.
pub fn find<'r>(earlier: &'r [(String, Report)], name: &str, report: &Report) -> Option<&'r Report> {
    let by_name = earlier.iter().find(|(folder, _)| *folder == file_name_for(name));
    by_name
        .or_else(|| earlier.iter().find(|(_, other)| other.title == report.title))
        .map(|(_, report)| report)
}

fn own_errors(report: &Report) -> impl Iterator<Item = ((&str, &str), Option<Num>)> {
    report.cases.iter().flat_map(|case| {
        case.stages.iter().map(|stage| ((case.name.as_str(), stage.name.as_str()), stage.own_error))
    })
}

/// Writes `changes.md` into the run's folder, and gives the largest changes.
pub fn compare(report: &Report, earlier: Option<&Report>, folder: &Path) -> Result<Vec<String>> {
    let Some(earlier) = earlier else { return Ok(vec!["the baseline has no such run".into()]) };
    let before: HashMap<_, _> = own_errors(earlier).collect();
    let (mut table, mut changes) = (
        "| case | stage | own error before | now | change |\n|---|---|---:|---:|---:|\n".to_owned(),
        Vec::new(),
    );
    for (place @ (case, stage), now) in own_errors(report) {
        let then = before.get(&place).copied().flatten();
        let factor = then.zip(now).map(|(then, now)| if then == now { 1.0 } else { now.0 / then.0 });
        let (then, now, shown) =
            (scientific(then), scientific(now), factor.map_or("-".into(), |factor| Num(factor).multiple()));
        table += &format!("| {} | {} | {then} | {now} | {shown} |\n", markdown(case), markdown(stage));
        changes.extend(factor.filter(|&factor| factor != 1.0).map(|factor| {
            (factor.ln().abs(), format!("{case} {stage}: own error {then} -> {now} ({shown})"))
        }));
    }
    files::write(&folder.join("changes.md"), table)?;
    changes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let largest: Vec<String> = changes.into_iter().take(LARGEST_CHANGES).map(|(_, change)| change).collect();
    Ok(if largest.is_empty() {
        vec!["no stage's own error has changed since the baseline".into()]
    } else {
        largest
    })
}
