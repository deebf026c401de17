//! A model that stays loaded from one run to the next, for as long as its files are the same.

use std::cell::Cell;

use super::ModelOracle;
use super::messages::EndRun;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::files::digest::Hashes;
use crate::files::watch::Stamp;

#[derive(PartialEq)]
struct Files {
    hashes: Hashes,
    /// The weights stay mapped, so an equal copy in their place is not enough.
    weights: Vec<Stamp>,
}

impl Files {
    fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let weights = checkpoint.shards()?.files.iter().map(|name| Stamp::at(&checkpoint.folder.join(name)));
        Ok(Self { weights: weights.collect::<Result<_>>()?, hashes: checkpoint.file_hashes()? })
    }
}

#[derive(Default)]
pub struct KeptModel(Cell<Option<(Files, ModelOracle)>>);

impl KeptModel {
    /// `trust_remote_code` must be the same in every call.
    pub fn or_load(&self, checkpoint: &Checkpoint, trust_remote_code: bool) -> Result<ModelOracle> {
        let files = Files::of(checkpoint)?;
        let kept = self.0.take().filter(|(kept, _)| *kept == files).map(|(_, model)| model);
        let model = kept.map_or_else(|| ModelOracle::load(checkpoint, trust_remote_code), Ok)?;
        self.0.set(Some((files, model.clone())));
        Ok(model)
    }

    /// Frees what the run has left, and the model too if the run has changed it, as a port's own weights do.
    pub fn end_run(&self) {
        self.0.set(self.0.take().filter(|(_, model)| model.0.endpoint.ask(&EndRun {}).unwrap_or(false)));
    }
}
