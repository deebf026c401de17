//! `parity survey`: judges a runtime on a twin of each architecture, and writes a gate's folder.

mod args;
mod lane;
mod runtimes;
mod server;
pub mod worker;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

pub use args::SurveyArgs;
use lane::{Architecture, Lane};

use super::gate::baseline::Baseline;
use super::gate::config::{Config, Job};
use super::gate::ledger::Ledger;
use super::gate::part::Part;
use crate::error::{Error, Result, refuse};
use crate::files::{digest, folders};
use crate::host;
use crate::plan::Outcome;
use crate::ports::adapter::twin::{Original, Packages};
use crate::report::{self, Progress, say, say_line};

/// Each lane holds two or three copies of torch.
const MOST_LANES: usize = 4;
/// Starting a lane takes about as long as this many rows.
const ROWS_FOR_A_LANE: usize = 4;

/// Also gives the converter's name.
fn originals(args: &SurveyArgs, lane: &mut Lane<'_>) -> Result<(Vec<Original>, String)> {
    let models = args.models.iter().map(|model| Original::of_model(model)).collect::<Result<Vec<_>>>()?;
    let mut all = lane.architectures()?;
    let mut named: Vec<&str> = args.architectures.iter().map(|name| name.trim()).collect();
    let mut seen = HashSet::new();
    named.retain(|name| seen.insert(*name));
    let types: Vec<&str> = all.iter().map(|each| each.model_type.as_str()).collect();
    if let Some(name) = named.iter().find(|name| !types.contains(name)) {
        return Err(Error::unknown("architecture", name, &types));
    }
    let is_whole = named.is_empty() && models.is_empty();
    all.retain(|each| is_whole && args.port.kinds.contains(&each.kind.as_str()));
    let known = lane.known(&all)?;
    named.extend(known.architectures.iter().map(|Architecture { model_type, .. }| model_type.as_str()));
    Ok((named.into_iter().map(Original::of_architecture).chain(models).collect(), known.converter))
}

/// A run is named for its model type. A later one of the same type has a number too.
fn jobs(originals: &[Original], config: &Config) -> Vec<Job> {
    let mut counts = HashMap::new();
    let job = |Original { model_type, .. }: &Original| {
        let count = counts.entry(model_type.clone()).and_modify(|count| *count += 1).or_insert(1);
        let name = if *count == 1 { model_type.clone() } else { format!("{model_type}-{count}") };
        let known = config.known_breach.iter().filter(|known| known.is_of_run(&name)).cloned().collect();
        Job { name, known, ..Job::default() }
    };
    originals.iter().map(job).collect()
}

/// Lanes take the next run as they come free. The rows are entered in their own order.
fn run_all(lanes: Vec<Lane<'_>>, runs: &[(&Job, &Original)], ledger: &Ledger, folder: &Path) -> Result<()> {
    let (next, progress) = (&AtomicUsize::new(0), Progress::start());
    std::thread::scope(|scope| {
        let (sender, ended) = mpsc::channel();
        for (mut lane, sender) in lanes.into_iter().zip(std::iter::repeat(sender)) {
            scope.spawn(move || {
                let mut taken = std::iter::from_fn(|| {
                    let at = next.fetch_add(1, Ordering::Relaxed);
                    Some((at, runs.get(at)?))
                });
                taken.try_for_each(|(at, (job, original))| {
                    sender.send((at, lane.row(job, original, folder))).ok()
                })
            });
        }
        let mut early = HashMap::new();
        for (at, (job, _)) in runs.iter().enumerate() {
            ledger.begin_run(&job.name)?;
            progress.show(&format!("{}, {} of {}", job.name, at + 1, runs.len()));
            while !early.contains_key(&at) {
                let Ok((done, row)) = ended.recv() else { return Ok(()) };
                early.insert(done, row);
            }
            if let Some(row) = early.remove(&at) {
                progress.aside(|| say(row.lines()));
                ledger.end_run(row);
            }
        }
        Ok(())
    })
}

pub fn run(args: &SurveyArgs) -> Result<Outcome> {
    args.out.as_deref().map(folders::refuse_occupied).transpose()?;
    let config = args.config.as_deref().map(Config::read).transpose()?.unwrap_or_default();
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    let (packages, port) = (Packages::unpack()?, args.port.runtime.name);
    let mut lanes = vec![Lane::new(args, &packages)?];
    let (originals, converter) = originals(args, &mut lanes[0])?;
    let (jobs, (part, parts)) = (jobs(&originals, &config), args.partition);
    if parts > jobs.len() {
        refuse!(
            "the survey has {} runs, so one of {parts} parts would check nothing. Use fewer parts.",
            jobs.len()
        );
    }
    let runs: Vec<_> = jobs.iter().zip(&originals).skip(part - 1).step_by(parts).collect();
    for _ in 1..host::threads().min(MOST_LANES).min(runs.len() / ROWS_FOR_A_LANE) {
        lanes.push(Lane::new(args, &packages)?);
    }

    let folder = args.out.clone().unwrap_or_else(|| report::new_folder("survey"));
    let labels: Vec<_> = originals.iter().map(|original| &original.label).collect();
    let matrix = digest::of(format!("{port} {} {labels:?} {}", args.seed, config.digest));
    let mut share = Part::new(&matrix, &jobs, args.partition);
    share.vanished = baseline.map(|baseline| baseline.vanished(&share.matrix)).unwrap_or_default();
    let ledger = Ledger::start(folder.clone(), share)?;
    say_line(format!("{port}, on twins that are converted by {converter}"));
    run_all(lanes, &runs, &ledger, &folder)?;
    let index = ledger.finish()?;
    say(index.conclusion(&folder));
    Ok(index.outcome())
}
