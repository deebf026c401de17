//! Finds a checkpoint's weight files and maps them. The files' own headers are believed, not the index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::error::{Result, refuse};
use crate::files::watch::Watch;
use crate::files::{folders, text};
use crate::formats::safetensors;
use crate::tensor::Tensor;

pub const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const QUANTISED_SUFFIXES: [&str; 5] = [".qweight", ".qzeros", ".scales", ".weight_scale", ".weight_packed"];
pub const SUPPORTED: &str = "Parity reads f32, f16 or bf16 weights in safetensors files";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Shards {
    pub files: Vec<String>,
    /// Each tensor with the file that really holds it.
    pub tensors: BTreeMap<String, (String, Result<Tensor>)>,
    pub warnings: Vec<String>,
    /// The oracle opens the files again, by their names.
    pub(super) watches: Vec<Watch>,
}

/// The complete sets among `files`: `model.safetensors`, or all of `NAME-0000K-of-0000N.safetensors`.
fn complete_sets(files: &[String]) -> Vec<Vec<String>> {
    let mut sets: BTreeMap<(&str, usize), Vec<String>> = BTreeMap::new();
    for file in files {
        let numbered = || {
            let (rest, total) = file.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
            Some((rest.rsplit_once('-')?.0, total.parse().ok()?))
        };
        if let Some(set) = if file == SINGLE { Some((SINGLE, 1)) } else { numbered() } {
            sets.entry(set).or_default().push(file.clone());
        }
    }
    sets.into_iter().filter(|((_, total), set)| set.len() == *total).map(|(_, set)| set).collect()
}

impl Shards {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut present = folders::entry_names(folder)?;
        present.retain(|name| folder.join(name).exists());
        let index =
            present.iter().any(|name| name == INDEX).then(|| text::read_json::<Index>(&folder.join(INDEX)));
        let index = index.transpose()?.map(|index| index.weight_map).unwrap_or_default();
        let mut shards = Self::default();
        shards.choose_files(&present, &index).map_err(|error| error.about(folder.display()))?;

        for file in &shards.files {
            shards.watches.push(Watch::by_name(&folder.join(file))?);
            for (name, tensor) in safetensors::entries(&folder.join(file))? {
                if QUANTISED_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
                    refuse!(
                        "{}: `{name}` is a quantised weight. {SUPPORTED}: use the original checkpoint.",
                        folder.join(file).display()
                    );
                }
                if let Some((other, _)) = shards.tensors.insert(name.clone(), (file.clone(), tensor)) {
                    refuse!(
                        "{}: `{name}` is in both {other} and {file}. Download the checkpoint again.",
                        folder.display()
                    );
                }
            }
        }
        let misplaced = |(name, file): &(&String, &String)| {
            shards.tensors.get(*name).is_some_and(|(real, _)| real != *file)
        };
        let count = index.iter().filter(misplaced).count();
        if count > 0 && shards.warnings.is_empty() {
            shards.warnings.push(format!(
                "{INDEX} names the wrong shard for {count} tensors; the shards' headers were used"
            ));
        }
        Ok(shards)
    }

    fn choose_files(&mut self, present: &[String], index: &BTreeMap<String, String>) -> Result<()> {
        let named: BTreeSet<&String> = index.values().collect();
        let gone: Vec<&str> =
            named.iter().filter(|file| !present.contains(file)).map(|file| file.as_str()).collect();
        let mut sets = complete_sets(present);
        if !named.is_empty() && gone.is_empty() {
            // A wrong index may leave a shard of its own set unnamed.
            let own_set = sets.into_iter().find(|set| named.iter().all(|file| set.contains(file)));
            self.files = own_set.unwrap_or_else(|| named.into_iter().cloned().collect());
        } else if sets.len() == 1 {
            self.files = sets.remove(0);
            if !gone.is_empty() {
                self.warnings
                    .push(format!("{INDEX} names shards that are gone; {} was used", self.files.join(", ")));
            }
        } else if !gone.is_empty() {
            refuse!(
                "{INDEX} names {}, which the folder lacks. Download the checkpoint again.",
                gone.join(", ")
            );
        } else if sets.len() > 1 {
            refuse!(
                "there are several sets of weights ({}) and no index. Remove all but one.",
                sets.concat().join(", ")
            );
        } else if let Some(file) = present.iter().find(|name| name.ends_with(".safetensors")) {
            refuse!(
                "{file} is neither {SINGLE} nor one of a complete set of shards. Download the missing files."
            );
        } else if let Some(file) =
            present.iter().find(|name| name.ends_with(".bin") || name.ends_with(".gguf"))
        {
            refuse!("the only weights are in {file}. {SUPPORTED}: convert it, or download those.");
        } else {
            refuse!("there are no weights. {SUPPORTED}: download them into this folder.");
        }
        Ok(())
    }
}
