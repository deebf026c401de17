//! `parity survey-worker`: judges a survey's runs as a gate does, in a process that may be lost.
//! It is no part of the public commands.

use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, mpsc};

use clap::Args;
use serde::{Deserialize, Serialize};

use super::server::{REPLY, Reply, Setback};
use crate::commands::gate::baseline::Baseline;
use crate::commands::gate::config::Job;
use crate::commands::gate::gate_run::GateRun;
use crate::commands::gate::{parse_job, run_job};
use crate::error::{Error, Result};
use crate::host::python;
use crate::plan::{KnownBreach, Outcome};
use crate::report::say;

#[derive(Args)]
pub struct WorkerArgs {
    #[arg(long)]
    baseline: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub name: String,
    /// `run`, then its flags.
    pub words: Vec<String>,
    pub known: Vec<KnownBreach>,
    pub out: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Judged {
    pub outcome: Outcome,
    pub headline: String,
    pub has_report: bool,
}

/// Starts parity as this process was started.
pub fn command(baseline: Option<&Path>) -> Result<Command> {
    let mut command = match python::running() {
        Some(interpreter) => {
            let mut command = python::command(&interpreter);
            command.args(["-P", "-m", "parity"]);
            command
        }
        None => python::command(&std::env::current_exe().map_err(|cause| {
            Error::Environment(format!("cannot find parity's own program: {cause}. Install it again."))
        })?),
    };
    command.args(["survey-worker", "--threads=1"]);
    command.args(baseline.iter().flat_map(|folder| ["--baseline".as_ref(), folder.as_os_str()]));
    Ok(command)
}

fn judge(line: &str, baseline: Option<&Arc<Baseline>>) -> Result<Judged> {
    let Order { name, words, known, out } = crate::files::text::parse_json(line)?;
    let job = Job { name, words, known, ..Job::default() };
    let gate = GateRun::new(&job, baseline.map(|baseline| baseline.of_run(&job.name)));
    let row = run_job(&job, parse_job(&job)?, gate, out)?;
    Ok(Judged { outcome: row.outcome, has_report: row.folder.is_some(), headline: row.headline })
}

pub fn run(args: &WorkerArgs) -> Result<()> {
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    let (sender, orders) = mpsc::channel();
    std::thread::spawn(move || {
        let _ = std::io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        // The survey has ended, and no run may outlive it.
        crate::host::children::kill_group(std::process::id());
    });
    for line in orders {
        let reply = match judge(&line, baseline.as_ref()) {
            Ok(done) => Reply::Done { done },
            Err(error) => Reply::Not(Setback::from(error)),
        };
        say(format!("{REPLY}{}\n", serde_json::json!(reply)));
    }
    Ok(())
}
