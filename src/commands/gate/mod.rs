//! `parity gate`: a matrix of runs with one verdict, for a pull request.

mod baseline;
pub mod config;
pub mod summary;

use std::path::{Path, PathBuf};

use clap::{Args, FromArgMatches};
use config::{Config, Job, KnownBreach};
use summary::{Part, RunRecord};

use super::Context;
use super::run::{self, RunArgs};
use crate::error::{Error, Result, refuse};
use crate::files::text::file_name_for;
use crate::judge::{self, Shortfall, Waiver};
use crate::plan::{Outcome, Report};
use crate::ports::iree::families::Family;
use crate::ports::iree::faults::Fault;
use crate::report::{self, escape, say};

#[derive(Args, Debug)]
pub struct GateArgs {
    /// The matrix; paths in it count from its own folder
    #[arg(long, default_value = "parity.toml", value_name = "FILE")]
    config: PathBuf,
    /// Run only the Kth of N parts, counting from 1
    #[arg(long, value_parser = parse_partition, default_value = "1/1", value_name = "K/N")]
    partition: (usize, usize),
    /// An earlier gate's folder, to show each stage's change in own error
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// The gate's folder, which must be new or empty [default: a new one under reports/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn parse_partition(text: &str) -> Result<(usize, usize), String> {
    let numbers = text
        .split_once('/')
        .and_then(|(part, parts)| Some((part.trim().parse().ok()?, parts.trim().parse().ok()?)));
    numbers
        .filter(|(part, parts)| (1..=*parts).contains(part))
        .ok_or_else(|| "write it as 1/3, 2/3 or 3/3".to_owned())
}

/// A job's flags go through the command line's own parser, so the two cannot mean different things.
fn parse_job(job: &Job) -> Result<RunArgs> {
    let command = RunArgs::augment_args(clap::Command::new("run"));
    let args =
        command.try_get_matches_from(&job.words).and_then(|matches| RunArgs::from_arg_matches(&matches));
    let first_line = |cause: clap::Error| {
        cause
            .to_string()
            .lines()
            .take_while(|line| !line.is_empty())
            .map(str::trim)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let checked = args
        .map_err(|cause| Error::Input(first_line(cause).trim_start_matches("error: ").to_owned()))
        .and_then(|args| {
            args.model.family.as_deref().map(Family::named).transpose()?;
            args.fault.as_deref().map(Fault::named).transpose()?;
            Ok(args)
        });
    checked.map_err(|error| error.about(format_args!("run {}", job.name)))
}

pub fn run(args: &GateArgs) -> Result<Outcome> {
    let config = Config::read(&args.config)?;
    let in_config = |error: Error| error.about(args.config.display());
    let jobs = config.jobs(crate::files::parent_of(&args.config)).map_err(in_config)?;
    let parsed = jobs.iter().map(parse_job).collect::<Result<Vec<_>>>().map_err(in_config)?;
    let (part, parts) = args.partition;
    if parts > jobs.len() {
        refuse!(
            "the matrix has {} runs, so one of {parts} parts would check nothing. Use fewer parts.",
            jobs.len()
        );
    }
    let earlier = args.baseline.as_deref().map(baseline::reports).transpose()?;

    let folder = args.out.clone().unwrap_or_else(|| report::new_folder("gate"));
    let mut record = Part::new(&config.digest, &jobs, args.partition);
    report::claim_folder(&folder, || record.write(&folder))?;
    for (job, mut run_args) in jobs.iter().zip(parsed).skip(part - 1).step_by(parts) {
        let out = folder.join("runs").join(file_name_for(&job.name));
        run_args.verdict.out = Some(out.clone());
        let result =
            run::run(&run_args, &Context { words: job.words.clone(), is_quiet: true, is_scored: false });
        let mut outcome = conclude(job, &result);
        if let (Ok(report), Some(earlier)) = (&result, &earlier) {
            outcome.changes = baseline::compare(report, baseline::find(earlier, &job.name, report), &out)?;
        }
        say(format!(
            "{:<10} {}: {}\n",
            outcome.outcome.word(),
            escape::terminal(&job.name),
            escape::terminal(&outcome.headline)
        ));
        say(outcome
            .changes
            .iter()
            .map(|change| format!("           {}\n", escape::terminal(change)))
            .collect::<String>());
        record.runs.push(outcome);
        record.write(&folder)?;
    }
    let merged = summary::Merged::of_part(&record, Path::new(&folder));
    say(format!(
        "\n{}  {}\n  summary  {}\n",
        merged.outcome().verdict().word(),
        merged.headline(),
        escape::terminal(&folder.join("summary.md").display().to_string())
    ));
    Ok(merged.outcome())
}

impl Waiver for KnownBreach {
    fn covers(&self, case: &str, stage: &str) -> bool {
        KnownBreach::covers(self, case, stage)
    }
}

fn conclude(job: &Job, result: &Result<Report>) -> RunRecord {
    let waivers: Vec<&dyn Waiver> = job.known.iter().map(|known| known as &dyn Waiver).collect();
    let (outcome, headline) = match result {
        Err(error @ Error::Input(_)) => (Outcome::Refused, error.to_string()),
        Err(error) => (Outcome::Broken, error.to_string()),
        Ok(report) => (judge::outcome(report, &waivers), headline(report, &job.known, &waivers)),
    };
    RunRecord { name: job.name.clone(), outcome, headline, changes: Vec::new() }
}

fn headline(report: &Report, known: &[KnownBreach], waivers: &[&dyn Waiver]) -> String {
    match judge::shortfall(report, waivers) {
        _ if known.is_empty() => report.headline(),
        Some(Shortfall::Breach { case, stage }) => {
            let breach =
                report.breaches().find(|breach| breach.case == case.name && breach.stage == stage.name);
            format!("{} [{}]", breach.map(|breach| breach.headline()).unwrap_or_default(), report.reach())
        }
        Some(Shortfall::Stale(at)) => format!(
            "The known breach at {} no longer happens. Remove its entry ({}).",
            known[at].stage, known[at].reason
        ),
        Some(Shortfall::Unjudged { stage, .. }) if report.first_breach.is_some() => format!(
            "{} was not judged: {}. Mend the known breach, or list what it leaves unjudged as known too. [{}]",
            stage.name,
            stage.reason.as_deref().unwrap_or_default(),
            report.reach()
        ),
        Some(_) => report.headline(),
        None => {
            let reasons: Vec<&str> = known.iter().map(|known| known.reason.as_str()).collect();
            format!("{} Known: {}", report.headline(), reasons.join("; "))
        }
    }
}
