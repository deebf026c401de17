//! Finds a model by its folder or its hub id. Downloads go through `huggingface_hub` itself, so the
//! cache, the token and every `HF_*` variable are those that the user already has.

use std::path::Path;
use std::process::Stdio;

use super::additions::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use super::{Checkpoint, Shards};
use crate::error::{Result, refuse};
use crate::host::python;

const DOWNLOAD: &str = include_str!("../../oracle_py/download.py");

/// What a command does with a model. A fixture is written with its weights only if they are needed.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    ConfigsOnly,
    Weights,
    /// Only the oracle reads the weights, so a PEFT adapter may lie over them.
    WeightsForTheOracle,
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
    pub fn locate(model: &Path, takes_adapter: bool) -> Result<Self> {
        let label = model.to_string_lossy();
        let has_adapter = |folder: &Path| match folder.join(ADAPTER_CONFIG).exists() {
            true if !takes_adapter => refuse!(
                "{label} holds a PEFT adapter, which only `run --trace` and `capture` take as the model. Merge it into its base first."
            ),
            has_config => Ok(has_config),
        };
        if model.is_dir() {
            return if has_adapter(model)? {
                Self::adapted(model, &label)
            } else {
                Self::open(model, &label)
            };
        }
        let (id, revision) = label.split_once('@').unwrap_or((&label, ""));
        if model.exists() || !is_hub_id(id) {
            refuse!(
                "{label} is neither a folder nor a hub id. Name the folder that holds config.json, or an id such as ORG/NAME."
            );
        }
        let folder = python::run_script(&python::executable(), DOWNLOAD, &[id, revision, "settings"])?;
        if has_adapter(Path::new(&folder))? {
            if !Path::new(&folder).join(ADAPTER_WEIGHTS).exists() {
                python::run_script_with(
                    &python::executable(),
                    DOWNLOAD,
                    &[id, revision, "weights"],
                    Stdio::inherit(),
                )?;
            }
            return Self::adapted(Path::new(&folder), &label);
        }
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
