//! Finds a model by its folder or its hub id. Downloads go through `huggingface_hub` itself, so the
//! cache, the token and every `HF_*` variable are those that the user already has.

use std::path::Path;
use std::process::Stdio;

use super::{Checkpoint, Shards};
use crate::error::{Result, refuse};
use crate::host::python;

const DOWNLOAD: &str = include_str!("../../oracle_py/download.py");

/// Whether a fixture must be written with its weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    ConfigsOnly,
    Weights,
}

fn is_hub_id(id: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

impl Checkpoint {
    /// `model` is a folder, or a hub id with an optional `@revision`. Of a hub model this fetches the
    /// settings alone, so that one which they rule out is refused before its weights come.
    pub fn locate(model: &Path) -> Result<Self> {
        let label = model.to_string_lossy();
        if model.is_dir() {
            return Self::open(model, &label);
        }
        let (id, revision) = label.split_once('@').unwrap_or((&label, ""));
        if model.exists() || !is_hub_id(id) {
            refuse!(
                "{label} is neither a folder nor a hub id. Name the folder that holds config.json, or an id such as ORG/NAME."
            );
        }
        let folder = python::run_script(&python::executable(), DOWNLOAD, &[id, revision, "settings"])?;
        Ok(Self { hub_id: Some(id.to_owned()), ..Self::open(Path::new(&folder), &label)? })
    }

    /// The weights come from the commit that the settings came from.
    pub(super) fn open_shards(&self) -> Result<Shards> {
        let present = Shards::open(&self.folder);
        let (Err(_), Some(id), Some(commit)) = (&present, &self.hub_id, &self.revision) else {
            return present;
        };
        python::run_script_with(&python::executable(), DOWNLOAD, &[id, commit, "weights"], Stdio::inherit())?;
        Shards::open(&self.folder)
    }
}
