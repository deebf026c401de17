//! The user's own Python file, with one function that runs a forward call.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::child::{Adapter, Child};
use super::live::LiveChild;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::{digest, text};
use crate::limits;
use crate::plan::Events;
use crate::plan::request::Request;
use crate::ports::live::{Live, StepPort};
use crate::ports::trace::map::Map;
use crate::ports::{Candidate, Heading, Job, Runtime, Started};
use crate::tensor::DType;

const ADAPTER: Adapter = Adapter { name: "python", title: "the port", package: "parity_python" };
pub const RUNTIME: Runtime = Runtime { name: ADAPTER.name, read };

struct PythonFile {
    file: PathBuf,
    digest: String,
    environment: Option<PathBuf>,
    map: Option<PathBuf>,
    checkpoint: Checkpoint,
    family: String,
}

fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    super::refuse_engine_flags(ADAPTER.name, job)?;
    let Some(file) = job.adapter.artifact.clone() else {
        refuse!("--port python runs a file that defines `step(inputs, state)`. Name it with --artifact.");
    };
    let digest = digest::of(text::read_bytes(&file, limits::TEXT_FILE_BYTES)?);
    job.map.map(Map::read).transpose()?;
    job.request.iter().flat_map(Request::files).try_for_each(job.check_picture)?;
    let checkpoint = (job.open_checkpoint)()?;
    checkpoint.shards()?;
    Ok(Box::new(PythonFile {
        file,
        digest,
        environment: job.adapter.live.port_python.clone(),
        map: job.map.map(Path::to_owned),
        family: (job.family_name)(&checkpoint)?,
        checkpoint,
    }))
}

impl Candidate for PythonFile {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn heading(&self) -> Heading {
        let subject = format!("the port {}", self.file.display());
        Heading { family: self.family.clone(), dtype: DType::F32, subject, short_name: ADAPTER.name.into() }
    }

    fn start<'s>(&'s self, _: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        Err(Error::Environment("a Python port has no inputs of its own, so it runs only live.".into()))
    }

    fn live<'s>(&'s self, _: &'s dyn Events) -> Result<Live<'s>> {
        let job = json!({"file": self.file.to_string_lossy()});
        let child = LiveChild::start(Child::new(&ADAPTER)?, &job, self.environment.as_deref(), Vec::new())?;
        let (map, digest) = (self.map.clone(), Some(self.digest.clone()));
        Ok(Live::Steps(Box::new(StepPort { child, map, weights: None, digest })))
    }
}
