//! `parity report`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::Args;

use crate::commands::gate::{gather, review};
use crate::error::{Error, Result, refuse};
use crate::plan::{Outcome, Report, Status};
use crate::report::{self, index, say, terminal};

#[derive(Args)]
pub struct ReportArgs {
    /// A run's folder, a folder of runs, or the folders of a gate's parts
    #[arg(required = true, value_name = "DIR")]
    folders: Vec<PathBuf>,
    /// Print this stage's detail
    #[arg(long, value_name = "NAME")]
    stage: Option<String>,
    /// The case that the stage is in [default: every case that ran it]
    #[arg(long, requires = "stage", value_name = "NAME")]
    case: Option<String>,
    /// Where the index and the merged files go [default: the one DIR]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Open the page in a browser
    #[arg(long)]
    open: bool,
}

pub fn run(args: &ReportArgs) -> Result<Outcome> {
    let (outcome, page) = match &args.folders[..] {
        [folder] if folder.join(report::FILE).exists() => {
            let report = Report::read(folder)?;
            say(args.stage.as_ref().map_or_else(
                || Ok(terminal::summary(&report, folder)),
                |name| stage(&report, name, args.case.as_deref()),
            )?);
            (review::outcome_of_stored(&report), folder.join("report.html"))
        }
        _ if args.stage.is_some() => {
            refuse!("--stage needs one run's folder, the one that holds {}.", report::FILE)
        }
        folders => {
            let index = gather::index(folders)?;
            say(index.lines());
            let lone = (folders.len() == 1).then(|| folders[0].clone());
            let out = args.out.clone().or(lone).unwrap_or_else(|| report::new_folder("merged"));
            std::fs::create_dir_all(&out).map_err(|cause| Error::writing(&out, cause))?;
            index.write(&out)?;
            say(index.conclusion(&out));
            (index.outcome(), out.join(index::PAGE))
        }
    };
    if args.open {
        open(&page)?;
    }
    Ok(outcome)
}

fn stage(report: &Report, name: &str, only_case: Option<&str>) -> Result<String> {
    let cases: Vec<_> =
        report.cases.iter().filter(|case| only_case.is_none_or(|only| only == case.name)).collect();
    if let (Some(only), true) = (only_case, cases.is_empty()) {
        return Err(Error::unknown(
            "case",
            only,
            &report.cases.iter().map(|case| &case.name).collect::<Vec<_>>(),
        ));
    }
    let mut found: Vec<_> = cases
        .iter()
        .filter_map(|case| Some((*case, case.stages.iter().find(|stage| stage.name == name)?)))
        .collect();
    if found.iter().any(|(_, stage)| stage.status != Status::NotRun) {
        found.retain(|(_, stage)| stage.status != Status::NotRun);
    }
    if found.is_empty() {
        let mut nearest: Vec<&String> =
            cases.iter().flat_map(|case| &case.stages).map(|stage| &stage.name).collect();
        nearest.sort_by_cached_key(|other| (strsim::damerau_levenshtein(name, other), *other));
        nearest.dedup();
        refuse!(
            "the report has no stage `{name}`. The nearest: {}.",
            nearest.into_iter().take(3).cloned().collect::<Vec<_>>().join(", ")
        );
    }
    Ok(found.into_iter().map(|(case, stage)| terminal::stage(report, case, stage)).collect())
}

fn open(page: &Path) -> Result<()> {
    let opener = std::env::var_os("BROWSER")
        .filter(|browser| !browser.is_empty())
        .unwrap_or_else(|| crate::host::OPENER.into());
    // An absolute path cannot be taken for a flag.
    let started = std::path::absolute(page)
        .and_then(|page| Command::new(&opener).arg(page).stdin(Stdio::null()).spawn());
    let failed = |cause| {
        Error::Environment(format!(
            "cannot start {}: {cause}. Set BROWSER, or open {} yourself.",
            opener.display(),
            page.display()
        ))
    };
    started.map(drop).map_err(failed)
}
