//! Gives a reproducer the weights that it names: by the way to their checkpoint, or as a copy.

use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::files;
use crate::formats::safetensors;
use crate::judge::Judged;
use crate::plan::{INPUT_PREFIX, ProgramListing};

pub fn supply(folder: &Path, judged: &Judged<'_>, checkpoint: &Checkpoint, must_copy: bool) -> Result<()> {
    // A fixture's weights are seeded, and its folder goes with the run.
    if must_copy || checkpoint.scratch.is_some() {
        return copy(folder, judged);
    }
    files::write(&folder.join("checkpoint.txt"), format!("{}\n", checkpoint.folder.display()))
}

fn copy(folder: &Path, judged: &Judged<'_>) -> Result<()> {
    if let Some(source) = judged.output.source {
        return source.program()?.weights().try_for_each(|(name, weight)| {
            files::write(&folder.join("weights").join(ProgramListing::file_of(name)), weight.bytes())
        });
    }
    let Some(inquiry) = judged.expectations.inquire(&judged.assessment.actual)? else { return Ok(()) };
    let mut weights = inquiry.materials()?;
    weights.retain(|(name, _)| !name.starts_with(INPUT_PREFIX));
    if weights.is_empty() {
        Ok(())
    } else {
        safetensors::write(&folder.join("weights.safetensors"), &weights)
    }
}
