//! What a gate gives one of its runs: its known breaches, its sources and its baseline.

use super::baseline::Earlier;
use super::config::Job;
use super::review::{outcome_of_error, settle, unfinished};
use crate::error::Error;
use crate::files::digest;
use crate::plan::{GateResult, Outcome, Report, Sources};

/// What a run must know of the gate that it is in.
#[derive(Debug)]
pub struct GateRun {
    /// How it stands until it has ended.
    pub standing: GateResult,
    earlier: Option<Earlier>,
}

impl GateRun {
    pub fn new(job: &Job, earlier: Option<Earlier>) -> Self {
        // A file that cannot be read is the run's to refuse.
        let files = job.files.iter().filter(|(_, path)| path.is_file());
        let files = files.filter_map(|(name, path)| Some((name.clone(), digest::of_file(path).ok()?)));
        let sources = Sources { files: files.collect(), ..job.sources.clone() };
        Self { standing: unfinished(&job.name, job.known.clone(), sources), earlier }
    }

    /// `error` is what ended the run, if anything did.
    pub fn review(&self, report: &mut Report, error: Option<&Error>) {
        let changes = self.earlier.as_ref().map(|earlier| earlier.compare(report)).unwrap_or_default();
        let standing = GateResult { changes, ..self.standing.clone() };
        settle(report, standing, error.map_or(Outcome::Pass, outcome_of_error));
    }
}
