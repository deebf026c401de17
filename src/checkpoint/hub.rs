//! Finds a model by its folder or its hub id. Downloads go through `huggingface_hub` itself, so the
//! cache, the token and every `HF_*` variable are those that the user already has.

use std::path::Path;

use super::Checkpoint;
use crate::error::{Result, refuse};
use crate::host::python;

const DOWNLOAD: &str = include_str!("../../oracle_py/download.py");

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
    /// `model` is a folder, or a hub id with an optional `@revision`.
    pub fn locate(model: &Path, needs: Needs) -> Result<Self> {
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
        let weights = if needs == Needs::Weights { "weights" } else { "" };
        let folder = python::run_script(&python::executable(), DOWNLOAD, &[id, revision, weights])?;
        Self::open(Path::new(&folder), &label)
    }
}
