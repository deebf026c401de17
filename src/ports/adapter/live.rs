//! A port in a child process that runs one forward call at a time. `parity_live` is the other half.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::sync::Arc;

use include_dir::{Dir, include_dir};
use serde::Deserialize;
use serde_json::{Value, json};

use super::child::{Adapter, Child, START};
use crate::error::{Error, Result};
use crate::files;
use crate::formats::safetensors;
use crate::host::python::{self, Versions};
use crate::ports::live::Feature;
use crate::tensor::{DType, Storage, Tensor};

/// It turns any library's arrays into bytes, and the port's environment may not have it.
static RECORDER: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/python/recorder/parity_recorder");

/// `parity_live/port.py` explains the fields.
#[derive(Clone, Default, Deserialize)]
pub struct Facts {
    pub versions: Versions,
    pub changes: Vec<String>,
    pub dtype: Option<DType>,
    pub map: String,
    pub without: Vec<Feature>,
    pub most_tokens: Option<usize>,
    pub most_sequences: Option<usize>,
    pub can_restart: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplyKind {
    Ready,
    Refused,
    Broken,
    Tensors,
    Malformed,
    Raised,
    Died,
    Hung,
}

#[derive(Deserialize)]
struct Reply {
    kind: ReplyKind,
    #[serde(default)]
    message: String,
    facts: Option<Facts>,
    length: usize,
}

/// A call that gave no tensors.
pub struct NoAnswer {
    pub kind: ReplyKind,
    /// It follows "the port".
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Worker {
    Gone,
    Starting,
    Ready,
}

pub struct LiveChild {
    pub adapter: &'static Adapter,
    process: std::process::Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    worker: Worker,
    facts: Facts,
    pub child: Child,
    /// The folders that its job names.
    _kept: Vec<tempfile::TempDir>,
}

impl LiveChild {
    /// The port loads while the caller goes on. `environment` is the port's own Python, if it has one.
    pub fn start(
        child: Child,
        job: &Value,
        environment: Option<&Path>,
        kept: Vec<tempfile::TempDir>,
    ) -> Result<Self> {
        let (adapter, root) = (child.adapter, child.folder());
        let interpreter = match environment {
            Some(folder) if folder.is_dir() => folder.join("bin/python"),
            program => program.map_or_else(python::executable, Path::to_owned),
        };
        let (job_file, log) = (root.join("job.json"), root.join("log"));
        files::write_json(&job_file, &json!({"package": adapter.package, "job": job}))?;
        let recorder = root.join("parity_recorder");
        let written = fs::create_dir(&recorder).and_then(|()| RECORDER.extract(&recorder));
        let printed =
            written.and_then(|()| File::create(&log)).map_err(|cause| Error::writing(root, cause))?;
        let mut command = python::command(&interpreter);
        command.args(["-P", "-c", START]).arg(root).arg("parity_live").arg(&job_file);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(printed).spawn();
        let mut process = spawned.map_err(|cause| {
            Error::Input(format!(
                "cannot start Python at {}: {cause}. Name an environment, or its python, with --port-python.",
                interpreter.display()
            ))
        })?;
        let requests = process.stdin.take().expect("it is piped");
        let replies = BufReader::new(process.stdout.take().expect("it is piped"));
        let (worker, facts) = (Worker::Gone, Facts::default());
        let mut live = Self { adapter, process, requests, replies, worker, facts, child, _kept: kept };
        live.begin_start();
        Ok(live)
    }

    /// All that the port has printed.
    pub fn log(&self) -> PathBuf {
        self.child.folder().join("log")
    }

    fn last_words(&self) -> String {
        let printed = fs::read(self.log()).unwrap_or_default();
        let last = String::from_utf8_lossy(&printed).trim().lines().last().map(str::to_owned);
        last.map(|line| format!(" Its last line was: {line}")).unwrap_or_default()
    }

    /// A child that has stopped reading is found out by the wait for its reply.
    fn send(&mut self, mut request: Value, frame: &[u8]) {
        request["length"] = frame.len().into();
        let _ = self
            .requests
            .write_all(format!("{request}\n").as_bytes())
            .and_then(|()| self.requests.write_all(frame));
    }

    fn receive(&mut self) -> Result<(Reply, Vec<u8>)> {
        let mut read = || -> io::Result<_> {
            let mut line = String::new();
            self.replies.read_line(&mut line)?;
            let reply: Reply = serde_json::from_str(&line)?;
            let mut frame = vec![0; reply.length];
            self.replies.read_exact(&mut frame)?;
            Ok((reply, frame))
        };
        read().map_err(|_| {
            let needs = "It needs Python 3.11 or newer, with numpy.";
            Error::Environment(format!(
                "the process that runs {} ended. {needs}{}",
                self.adapter.title,
                self.last_words()
            ))
        })
    }

    fn begin_start(&mut self) {
        self.send(json!({"kind": "start"}), &[]);
        self.worker = Worker::Starting;
    }

    /// Waits until the port has loaded.
    pub fn facts(&mut self) -> Result<&Facts> {
        if self.worker == Worker::Gone {
            self.begin_start();
        }
        if self.worker == Worker::Starting {
            let (Reply { kind, message, facts, .. }, _) = self.receive()?;
            let error = match kind {
                ReplyKind::Refused => Error::Input(message),
                ReplyKind::Broken => Error::Environment(message),
                _ => Error::Environment(format!("it {message} as it loaded.{}", self.last_words())),
            };
            (self.facts, self.worker) =
                (facts.ok_or_else(|| error.about(self.adapter.title))?, Worker::Ready);
        }
        Ok(&self.facts)
    }

    /// The next call goes to a new process.
    pub fn restart(&mut self) {
        if self.worker == Worker::Ready {
            self.worker = Worker::Gone;
        }
    }

    pub fn step(
        &mut self,
        inputs: &[(String, Tensor)],
        is_new: bool,
        seconds: f64,
    ) -> Result<Result<Vec<(String, Tensor)>, NoAnswer>> {
        self.facts()?;
        let mut frame = Vec::new();
        safetensors::write_to(&mut frame, inputs).expect("a vector takes any write");
        self.send(json!({"kind": "step", "is_new": is_new, "seconds": seconds}), &frame);
        let (Reply { kind, message, .. }, frame) = self.receive()?;
        if matches!(kind, ReplyKind::Died | ReplyKind::Hung) {
            self.worker = Worker::Gone;
        }
        if kind != ReplyKind::Tensors {
            return Ok(Err(NoAnswer { kind, message }));
        }
        let entries = safetensors::parse(&(Arc::new(frame) as Storage))?;
        entries.into_iter().map(|(name, tensor)| Ok((name, tensor?))).collect::<Result<_>>().map(Ok)
    }
}

impl Drop for LiveChild {
    fn drop(&mut self) {
        // The worker then reads the end of its pipe, and leaves.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
