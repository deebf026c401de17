//! A child process that answers one request after another, so that it imports torch only once.
//! One that crashes or hangs is ended, and the next request starts another.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::error::{Error, Result};
use crate::files::folders;
use crate::host::children::kill_group;

/// Begins a reply's line. Libraries print to stdout too.
pub const REPLY: &str = "parity-reply ";

/// Why a request was not done.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setback {
    Unsupported(String),
    Refused(String),
    Broken(String),
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Reply<T> {
    Not(Setback),
    Done { done: T },
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error {
            Error::Input(message) => Self::Refused(message),
            Error::Environment(message) => Self::Broken(message),
        }
    }
}

impl From<Setback> for Error {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Unsupported(message) | Setback::Refused(message) => Self::Input(message),
            Setback::Broken(message) => Self::Environment(message),
        }
    }
}

struct Running {
    child: Child,
    replies: Receiver<String>,
    log: PathBuf,
    _scratch: TempDir,
}

impl Running {
    fn start(command: &mut Command) -> Result<Self> {
        let scratch = folders::scratch()?;
        let log = scratch.path().join("stderr");
        let stderr = File::create(&log).map_err(|cause| Error::writing(&log, cause))?;
        // In a group of its own, so that what it starts can be ended with it.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr).process_group(0);
        let mut child = command.spawn().map_err(|cause| {
            let program = Path::new(command.get_program()).display();
            Error::Environment(format!("cannot start {program}: {cause}. Check the path."))
        })?;
        let (sender, replies) = mpsc::channel();
        let lines = child.stdout.take().into_iter().flat_map(|stdout| BufReader::new(stdout).split(b'\n'));
        std::thread::spawn(move || {
            let reply = |line: Vec<u8>| Some(String::from_utf8_lossy(&line).split_once(REPLY)?.1.to_owned());
            lines.map_while(Result::ok).filter_map(reply).try_for_each(|reply| sender.send(reply))
        });
        Ok(Self { child, replies, log, _scratch: scratch })
    }

    fn how_it_ended(&mut self) -> String {
        kill_group(self.child.id());
        let status = self.child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
        let log = std::fs::read(&self.log).unwrap_or_default();
        let last_words = String::from_utf8_lossy(&log).trim().lines().last().unwrap_or("nothing").to_owned();
        format!("the process ended ({status}), and last said: {last_words}")
    }
}

pub struct Server {
    command: Command,
    patience: Duration,
    running: Option<Running>,
}

impl Server {
    pub fn new(command: Command, patience: Duration) -> Self {
        Self { command, patience, running: None }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> Result<T, Setback> {
        let garbled = |cause: serde_json::Error| Setback::Broken(format!("a message was garbled: {cause}"));
        let line = serde_json::to_string(request).map_err(garbled)?;
        let mut running = self.running.take().map_or_else(|| Running::start(&mut self.command), Ok)?;
        // If it has gone, the missing reply shows that.
        let _ = running.child.stdin.as_mut().map(|stdin| writeln!(stdin, "{line}"));
        match running.replies.recv_timeout(self.patience) {
            Ok(reply) => {
                self.running = Some(running);
                match serde_json::from_str(&reply).map_err(garbled)? {
                    Reply::Done { done } => Ok(done),
                    Reply::Not(setback) => Err(setback),
                }
            }
            Err(RecvTimeoutError::Disconnected) => Err(Setback::Broken(running.how_it_ended())),
            Err(RecvTimeoutError::Timeout) => {
                running.how_it_ended();
                let seconds = self.patience.as_secs();
                Err(Setback::Broken(format!("it was stopped after {seconds} s. --timeout allows more.")))
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.running.as_mut().map(Running::how_it_ended);
    }
}
