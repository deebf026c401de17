//! The files that other libraries add to a checkpoint: a PEFT adapter, and sentence-transformers' modules.

use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::{Checkpoint, Section};
use crate::error::{Error, Result, refuse};
use crate::files::{folders, text};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const SENTENCE_MODULES: &str = "modules.json";

#[derive(Deserialize)]
struct SentenceModule {
    path: String,
    #[serde(rename = "type")]
    _class: String,
}

impl Checkpoint {
    /// The base model of the adapter in `folder`: the one beside it, or else the one that it names.
    pub(super) fn adapted(folder: &Path, label: &str) -> Result<Self> {
        if !folder.join(ADAPTER_WEIGHTS).is_file() {
            refuse!(
                "{label} has no {ADAPTER_WEIGHTS}. Save the adapter again with PEFT's `save_pretrained`."
            );
        }
        let path = folder.join(ADAPTER_CONFIG);
        let settings = Section::new(path.display(), text::read_json(&path)?)?;
        let base = if folder.join("config.json").exists() && super::Shards::open(folder).is_ok() {
            Self::open(folder, label)?
        } else {
            let named: String = settings.require("base_model_name_or_path")?;
            let beside = folder.join(&named);
            let model = match settings.get::<String>("revision")? {
                _ if Path::new(&named).is_dir() => named.into(),
                _ if beside.is_dir() && !named.is_empty() => beside,
                Some(revision) => format!("{named}@{revision}").into(),
                None => PathBuf::from(named),
            };
            Self::locate(&model, false).map_err(|error| {
                error.about(format_args!("`base_model_name_or_path` of {}", path.display()))
            })?
        };
        Ok(Self {
            label: label.to_owned(),
            adapter: Some(folder.canonicalize().map_err(|cause| Error::reading(folder, cause))?),
            ..base
        })
    }

    fn sentence_folders(&self) -> Result<Vec<String>> {
        let path = self.folder.join(SENTENCE_MODULES);
        if !path.exists() {
            return Ok(Vec::new());
        }
        let remedy = "Save the model again with sentence-transformers";
        let modules: Vec<SentenceModule> =
            serde_json::from_value(text::read_json(&path)?).map_err(|cause| {
                Error::Input(format!("{} is not a list of modules ({cause}). {remedy}.", path.display()))
            })?;
        let leaves_folder =
            |name: &&String| Path::new(name).components().any(|part| !matches!(part, Component::Normal(_)));
        let names: Vec<String> = modules.into_iter().skip(1).map(|module| module.path).collect();
        if let Some(name) = names.iter().find(leaves_folder) {
            refuse!("{} has the path {name:?}, which is not within its folder. {remedy}.", path.display());
        }
        Ok(names)
    }

    /// Each file by its name in a clean copy, and where it is.
    pub(super) fn added_files(&self) -> Result<Vec<(String, PathBuf)>> {
        let of_adapter = |folder: &PathBuf| {
            [ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(|name| (format!("adapter/{name}"), folder.join(name)))
        };
        let mut files: Vec<_> = self.adapter.iter().flat_map(of_adapter).collect();
        // A module with no settings, such as `Normalize`, often has no folder.
        for module in self.sentence_folders()?.iter().filter(|name| !name.is_empty() && self.has(name)) {
            let names = folders::entry_names(&self.folder.join(module))?;
            let read = names.iter().filter(|name| name.ends_with(".json") || name.ends_with(".safetensors"));
            files.extend(read.map(|name| (format!("{module}/{name}"), self.folder.join(module).join(name))));
        }
        Ok(files)
    }
}
