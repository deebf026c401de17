//! What a report says of its checkpoint.

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::plan::provenance::Provenance;
use crate::plan::{Event, Events};
use crate::ports::iree::fixture;

pub fn describe_checkpoint(checkpoint: &Checkpoint, events: &dyn Events) -> Result<()> {
    events.send(Event::Activity("hashing the checkpoint".into()));
    events.send(Event::Provenance(Provenance::Checkpoint {
        model: checkpoint.label.clone(),
        revision: checkpoint.revision.clone(),
        weights: fixture::weights_kind(checkpoint),
        sha256: checkpoint.file_hashes()?,
    }));
    checkpoint.shards()?.warnings.iter().for_each(|warning| events.send(Event::Warning(warning.clone())));
    checkpoint.config.note_of_defaults().into_iter().for_each(|note| events.send(Event::Note(note)));
    Ok(())
}
