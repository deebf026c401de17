//! Runs an adapter's Python package on a job, in a scratch folder.

use std::path::{Path, PathBuf};

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::error::Result;
use crate::files::{self, folders, text};
use crate::host::python::{self, Versions};
use crate::plan::provenance::{PortFacts, Provenance};
use crate::plan::request::{Picture, Request};
use crate::plan::{Event, Events};
use crate::tensor::DType;

static SOURCES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/python/adapters");
pub(super) const START: &str = "import importlib, sys; sys.path.append(sys.argv[1]); \
                     importlib.import_module(sys.argv[2]).main(sys.argv[3])";

pub struct Adapter {
    /// The value of `--port`.
    pub name: &'static str,
    /// What its makers call it.
    pub title: &'static str,
    pub package: &'static str,
}

/// A request as a child reads it, with its pictures as files.
#[derive(Serialize)]
pub struct ChildRequest {
    conversation: serde_json::Value,
    pictures: Vec<PathBuf>,
    video: Vec<PathBuf>,
    fps: f64,
    patch_cap: Option<usize>,
    max_new_tokens: usize,
    end_tokens: Vec<u32>,
    /// Where its trace goes.
    out: PathBuf,
}

/// What a child writes to [`Child::result`].
#[derive(Deserialize)]
struct Facts {
    versions: Versions,
    changes: Vec<String>,
    dtype: Option<DType>,
}

pub struct Child {
    pub(super) adapter: &'static Adapter,
    folder: TempDir,
}

fn write_sources(sources: &Dir<'_>, root: &Path) -> Result<()> {
    sources.files().try_for_each(|file| files::write(&root.join(file.path()), file.contents()))?;
    sources.dirs().try_for_each(|folder| write_sources(folder, root))
}

impl Child {
    pub fn new(adapter: &'static Adapter) -> Result<Self> {
        let folder = folders::scratch()?;
        write_sources(&SOURCES, folder.path())?;
        Ok(Self { adapter, folder })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn trace(&self, request: usize) -> PathBuf {
        self.folder.path().join(format!("{request}.safetensors"))
    }

    pub fn result(&self) -> PathBuf {
        self.folder.path().join("result.json")
    }

    pub fn request(&self, index: usize, request: &Request, end_tokens: &[u32]) -> Result<ChildRequest> {
        let save = |kind: &str, pictures: &[Picture]| {
            let path = |at: usize| self.folder.path().join(format!("{index}-{kind}-{at}"));
            (0..pictures.len())
                .map(|at| files::write(&path(at), &pictures[at].bytes).map(|()| path(at)))
                .collect::<Result<Vec<_>>>()
        };
        Ok(ChildRequest {
            conversation: request.conversation(true),
            pictures: save("picture", &request.pictures)?,
            video: save("frame", request.video.as_ref().map_or(&[], |video| &video.files))?,
            fps: request.video.as_ref().map_or(0.0, |video| video.fps),
            patch_cap: request.patch_cap,
            max_new_tokens: request.max_new_tokens,
            end_tokens: end_tokens.to_vec(),
            out: self.trace(index),
        })
    }

    /// Runs the child to its end.
    pub fn call(&self, job: &impl Serialize) -> Result<()> {
        let (root, job_file) = (self.folder.path(), self.folder.path().join("job.json"));
        files::write_json(&job_file, job)?;
        let arguments = [&*root.to_string_lossy(), self.adapter.package, &job_file.to_string_lossy()];
        python::run_script(&python::executable(), START, &arguments).map(drop)
    }

    /// Runs the child to its end, and reports what it says of itself. Gives the compute type, if it
    /// worked that out.
    pub fn run(&self, job: &impl Serialize, events: &dyn Events) -> Result<Option<DType>> {
        let Adapter { name, title, .. } = *self.adapter;
        events.send(Event::Activity(format!("running {title}")));
        self.call(job).map_err(|error| error.about(title))?;

        let Facts { versions, changes, dtype } = text::read_json(&self.result())?;
        changes.iter().for_each(|change| events.send(Event::Note(format!("for {title}: {change}"))));
        events.send(Event::Provenance(Provenance::Port(PortFacts::Adapter { name, versions, changes })));
        Ok(dtype)
    }
}
