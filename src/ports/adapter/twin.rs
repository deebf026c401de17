//! Twins: a model's own files with smaller sizes and seeded weights, which `parity_twin` writes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::child::{Adapter, Child};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::files::{self, folders, text};
use crate::host::python;

const MAKER: Adapter = Adapter { name: "twin", title: "the twin's maker", package: "parity_twin" };
const SERVE: &str =
    "import importlib, sys; sys.path.append(sys.argv[1]); importlib.import_module(sys.argv[2]).serve()";
const RECORD: &str = "twin.json";
const SCHEMA: u32 = 1;
const OTHER_SETTINGS: [&str; 5] = [".jinja", ".txt", ".model", ".tiktoken", ".spm"];

/// What a twin is made of.
pub struct Original {
    /// What the user called the model, or a model type.
    pub label: String,
    pub model_type: String,
    /// A copy of a model's settings. A bare model type has none.
    settings: Option<TempDir>,
}

#[derive(Serialize)]
pub struct TwinJob<'a> {
    label: &'a str,
    folder: Option<&'a Path>,
    width: usize,
    seed: u64,
    out: PathBuf,
}

/// What a twin says of itself.
#[derive(Deserialize)]
pub struct Record {
    pub weights: u64,
    /// A phrase for each key of `config.json` that differs from the original's.
    pub changes: Vec<String>,
}

/// The files that are no weights, with the JSON as plain UTF-8, which is all that transformers reads.
fn copy_settings(from: &Path) -> Result<TempDir> {
    let copy = folders::scratch()?;
    for name in folders::entry_names(from)?.iter().filter(|name| from.join(name).is_file()) {
        let (source, target) = (from.join(name), copy.path().join(name));
        if name.ends_with(".json") && !name.ends_with(".index.json") && name != RECORD {
            files::write(&target, text::read(&source)?)?;
        } else if OTHER_SETTINGS.iter().any(|suffix| name.ends_with(suffix)) {
            files::write(&target, fs::read(&source).map_err(|cause| Error::reading(&source, cause))?)?;
        }
    }
    Ok(copy)
}

impl Original {
    /// Of a hub model, this fetches no weights.
    pub fn of_model(model: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::locate(model, false)?;
        let (model_type, settings) = (checkpoint.model_type()?, copy_settings(&checkpoint.folder)?);
        Ok(Self { label: checkpoint.label.clone(), model_type, settings: Some(settings) })
    }

    pub fn of_architecture(model_type: &str) -> Self {
        Self { label: model_type.to_owned(), model_type: model_type.to_owned(), settings: None }
    }

    pub fn is_a_model(&self) -> bool {
        self.settings.is_some()
    }

    /// `width` is the twin's hidden size, which its other sizes follow.
    pub fn job(&self, width: usize, seed: u64, out: &Path) -> TwinJob<'_> {
        let folder = self.settings.as_ref().map(TempDir::path);
        TwinJob { label: &self.label, folder, width, seed, out: out.to_owned() }
    }
}

/// The children's Python packages, for a child that stays to answer many requests.
pub struct Packages(Child);

impl Packages {
    pub fn unpack() -> Result<Self> {
        Child::new(&MAKER).map(Self)
    }

    /// Calls the package's `serve`.
    pub fn command(&self, python: &Path, package: &str) -> Command {
        let mut command = python::command(python);
        command.args(["-P", "-c", SERVE]).arg(files::parent_of(&self.0.result())).arg(package);
        command
    }
}

impl TwinJob<'_> {
    pub fn run(&self) -> Result<Record> {
        Child::new(&MAKER)?.call(self).map_err(|error| error.about(self.label))?;
        text::read_versioned(&self.out.join(RECORD), SCHEMA)
    }
}
