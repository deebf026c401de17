//! `parity gate`: a matrix of runs with one verdict, for a pull request.

pub(super) mod baseline;
mod bounds;
pub mod config;
pub mod gate_run;
pub mod gather;
pub(super) mod ledger;
mod merge;
pub(super) mod part;
pub mod review;

use std::path::PathBuf;
use std::sync::Arc;

use baseline::Baseline;
use clap::{Args, FromArgMatches};
use config::{Config, Job};
use gate_run::GateRun;
use ledger::Ledger;
use part::Part;

use super::Context;
use super::hunt::HuntArgs;
use super::run::{self, RunArgs};
use crate::error::{Error, Result, refuse};
use crate::plan::{Outcome, Report};
use crate::ports::iree::families::Family;
use crate::ports::iree::faults::Fault;
use crate::report::index::Row;
use crate::report::{self, say};

#[derive(Args, Debug)]
pub struct GateArgs {
    /// The matrix; paths in it count from its own folder
    #[arg(long, default_value = "parity.toml", value_name = "FILE")]
    config: PathBuf,
    /// Run only the Kth of N parts, counting from 1
    #[arg(long, value_parser = parse_partition, default_value = "1/1", value_name = "K/N")]
    partition: (usize, usize),
    /// An earlier gate's folder, to show what has changed since
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// The gate's folder, which must be new or empty [default: a new one under reports/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub(super) fn parse_partition(text: &str) -> Result<(usize, usize), String> {
    let numbers = text
        .split_once('/')
        .and_then(|(part, parts)| Some((part.trim().parse().ok()?, parts.trim().parse().ok()?)));
    numbers
        .filter(|(part, parts)| (1..=*parts).contains(part))
        .ok_or_else(|| "write it as 1/3, 2/3 or 3/3".to_owned())
}

/// A job's flags go through the command line's own parser, so the two cannot mean different things.
pub(super) fn parse_job(job: &Job) -> Result<RunArgs> {
    fn parsed<A: Args + FromArgMatches>(words: &[String]) -> Result<A, clap::Error> {
        A::from_arg_matches(&A::augment_args(clap::Command::new("run")).try_get_matches_from(words)?)
    }
    let args = match job.words.first().is_some_and(|command| command == "hunt") {
        true => parsed(&job.words).map(HuntArgs::into_run),
        false => parsed(&job.words).map(Ok),
    };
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
        .flatten()
        .and_then(|args: RunArgs| {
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
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;

    let folder = args.out.clone().unwrap_or_else(|| report::new_folder("gate"));
    let mut share = Part::new(&config.digest, &jobs, args.partition);
    share.vanished = baseline.as_ref().map(|baseline| baseline.vanished(&share.matrix)).unwrap_or_default();
    let ledger = Ledger::start(folder.clone(), share)?;
    for (job, run_args) in jobs.iter().zip(parsed).skip(part - 1).step_by(parts) {
        let out = ledger.begin_run(&job.name)?;
        let gate = GateRun::new(job, baseline.as_ref().map(|baseline| baseline.of_run(&job.name)));
        let row = run_job(job, run_args, gate, out)?;
        say(row.lines());
        ledger.end_run(row);
    }
    let index = ledger.finish()?;
    say(index.conclusion(&folder));
    Ok(index.outcome())
}

/// An error in the run is the run's outcome, and does not end the gate.
pub(super) fn run_job(job: &Job, mut args: RunArgs, gate: GateRun, out: PathBuf) -> Result<Row> {
    args.verdict.out = Some(out.clone());
    let context = Context {
        words: job.words.clone(),
        is_quiet: true,
        gate: Some(Arc::new(gate)),
        ..Context::default()
    };
    let error = match run::run(&args, &context) {
        Ok(report) => {
            baseline::write_changes(&report, &out)?;
            return Ok(Row::of(&job.name, report.state(), &report, out));
        }
        Err(error) => error,
    };
    let outcome = review::outcome_of_error(&error);
    Ok(match Report::read(&out) {
        Ok(report) if report.state() >= outcome => Row::of(&job.name, report.state(), &report, out),
        _ => Row::without_report(&job.name, outcome, error.to_string()),
    })
}
