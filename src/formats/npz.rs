//! numpy's `.npz`: a zip of `.npy` files, kept in the order that they were saved.

use super::archive::{self, Member};
use super::dump::Entry;
use super::npy;
use crate::error::{Result, refuse};
use crate::tensor::Storage;

pub fn parse(storage: &Storage) -> Result<Vec<Entry>> {
    let entry = |member: Member| {
        let Some(name) = member.name.strip_suffix(".npy").map(str::to_owned) else {
            refuse!(
                "the archive holds `{}`, which is not an array. Save with numpy.savez, torch.save or safetensors.",
                member.name
            );
        };
        Ok(Entry::lazy(&name, move || member.open().and_then(|(storage, range)| npy::parse(&storage, range))))
    };
    archive::members(storage)?.into_iter().map(entry).collect()
}
