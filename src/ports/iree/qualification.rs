//! The record that a passing run leaves, and that `generate` and `serve` demand.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::files::{digest, folders};
use crate::host;
use crate::ports::iree::Model;
use crate::ports::iree::fixture;
use crate::ports::iree::runtime::Target;

const KIND: &str = "qualified";
const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qualification {
    schema: u32,
    #[serde(default)]
    build: String,
    pub family: String,
    pub model: String,
    pub dtype: String,
    /// `seeded` or `published`.
    pub weights: String,
    pub oracle: String,
    /// The static shapes that have run.
    pub buckets: BTreeSet<String>,
}

/// Any change of a weight, a config, a flag, the dtype, the device or parity's own build gives another key.
fn key(checkpoint: &Checkpoint, model: &Model, target: &Target) -> Result<String> {
    Ok(digest::of(format!(
        "{:?}",
        (checkpoint.file_hashes()?, model.identity(target)?, model.dtype, target.device, host::BUILD)
    )))
}

fn read(key: &str) -> Option<Qualification> {
    serde_json::from_slice(&folders::recall(KIND, key)?)
        .ok()
        .filter(|record: &Qualification| record.schema == SCHEMA && record.build == host::BUILD)
}

impl Qualification {
    pub fn new(checkpoint: &Checkpoint, model: &Model, oracle: String, buckets: BTreeSet<String>) -> Self {
        let (family, weights) = (model.family.name.into(), fixture::weights_kind(checkpoint).into());
        Self {
            schema: SCHEMA,
            build: host::BUILD.into(),
            family,
            model: checkpoint.label.clone(),
            dtype: model.dtype.to_string(),
            weights,
            oracle,
            buckets,
        }
    }

    pub fn find(checkpoint: &Checkpoint, model: &Model, target: &Target) -> Result<Option<Self>> {
        Ok(read(&key(checkpoint, model, target)?))
    }

    /// Every record on this machine.
    pub fn all() -> Vec<Self> {
        folders::entry_names(&folders::cache().join(KIND))
            .unwrap_or_default()
            .iter()
            .filter_map(|key| read(key))
            .collect()
    }

    pub fn record(self, checkpoint: &Checkpoint, model: &Model, target: &Target) -> Result<()> {
        folders::store(KIND, &key(checkpoint, model, target)?, &serde_json::to_vec(&self).unwrap_or_default())
            .map_err(|error| error.about("this pass does not qualify the model for `generate` and `serve`"))
    }

    /// A later run that does not pass outweighs an earlier one that did.
    pub fn revoke(checkpoint: &Checkpoint, model: &Model, target: &Target) -> Result<()> {
        let path = folders::cache().join(KIND).join(key(checkpoint, model, target)?);
        if path.exists() {
            std::fs::remove_file(&path).map_err(|cause| Error::writing(&path, cause))
        } else {
            Ok(())
        }
    }
}
