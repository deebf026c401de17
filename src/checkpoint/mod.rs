//! A checkpoint folder as people really have it. The port and the oracle both read through here,
//! so a quirk of the files is mended once; what the values mean is for each of them to decide.

mod additions;
mod config;
mod function;
mod generation;
mod hub;
mod shards;
mod text_config;
mod values;

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use config::Section;
pub use function::Function;
pub use generation::Generation;
pub use hub::Needs;
use rayon::prelude::*;
use serde_json::{Value, json};
pub use shards::Shards;
use tempfile::TempDir;

use crate::error::{Error, Result, refuse};
use crate::files::watch::Watch;
use crate::files::{self, digest, folders, text};

/// Besides weights, the files that can change a result.
const SETTINGS_SUFFIXES: [&str; 6] = [".json", ".jinja", ".txt", ".model", ".py", ".tiktoken"];

/// Besides `config.json`, the files whose values reach the arithmetic.
const FILES_OF_VALUES: [&str; 4] =
    [generation::FILE, "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];

/// Classes that published checkpoints name, and that transformers has since merged into others.
const RENAMED_CLASSES: [(&str, &str); 1] = [("Qwen2_5_VLImageProcessor", "Qwen2VLImageProcessor")];

fn with_current_classes(file: &str, contents: String) -> String {
    let renamed = RENAMED_CLASSES.iter().filter(|_| file.ends_with("processor_config.json"));
    renamed.fold(contents, |contents, (old, new)| contents.replace(&format!("\"{old}"), &format!("\"{new}")))
}

pub struct Checkpoint {
    pub folder: PathBuf,
    /// What the user called it: a folder, a hub id, or a fixture.
    pub label: String,
    /// The hub commit, where the folder is a snapshot in Hugging Face's cache.
    pub revision: Option<String>,
    /// Set where the weights can be fetched when they are first wanted.
    hub_id: Option<String>,
    pub config: Section,
    /// The config as the oracle must get it, where transformers would misread the file.
    mended_config: Option<Value>,
    shards: OnceLock<Result<Shards>>,
    /// On the settings files, from before any was read.
    watches: Vec<Watch>,
    /// Set for a fixture, whose weights are seeded and whose folder is removed with it.
    pub scratch: Option<TempDir>,
    /// The folder of a PEFT adapter that lies over it.
    pub adapter: Option<PathBuf>,
    /// Set where a user's code makes the model. The folder is then that of the code.
    pub function: Option<Function>,
}

fn settings_files(folder: &Path) -> Result<Vec<String>> {
    let mut names = folders::entry_names(folder)?;
    names.retain(|name| {
        SETTINGS_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) && folder.join(name).is_file()
    });
    Ok(names)
}

fn watch_settings(folder: &Path) -> Result<Vec<Watch>> {
    // Any other text file may be a log that grows beside the model.
    let is_read =
        |name: &&String| !name.ends_with(".txt") || ["merges.txt", "vocab.txt"].contains(&name.as_str());
    settings_files(folder)?.iter().filter(is_read).map(|name| Watch::by_name(&folder.join(name))).collect()
}

impl Checkpoint {
    fn new(folder: PathBuf, label: &str, config: Section) -> Self {
        Self {
            folder,
            label: label.to_owned(),
            revision: None,
            hub_id: None,
            config,
            mended_config: None,
            shards: OnceLock::new(),
            watches: Vec::new(),
            scratch: None,
            adapter: None,
            function: None,
        }
    }

    /// Reads and checks the settings, and no weights.
    pub fn open(folder: &Path, label: &str) -> Result<Self> {
        let path = folder.join("config.json");
        if !path.exists() {
            refuse!(
                "{} has no config.json. Name the folder that holds a Hugging Face checkpoint.",
                folder.display()
            );
        }
        let watches = watch_settings(folder)?;
        let as_written = Section::new(path.display(), text::read_json(&path)?)?;
        values::refuse_quoted(&as_written)?;
        values::refuse_oversized(&as_written)?;
        let mended_config = text_config::merged(&as_written)?;
        let config =
            mended_config.clone().map_or(Ok(as_written), |mended| Section::new(path.display(), mended))?;
        let folder = folder.canonicalize().map_err(|cause| Error::reading(folder, cause))?;
        let in_hub_cache = folder.parent().is_some_and(|parent| parent.ends_with("snapshots"));
        let revision =
            folder.file_name().filter(|_| in_hub_cache).map(|name| name.to_string_lossy().into_owned());
        let checkpoint = Self { revision, mended_config, watches, ..Self::new(folder, label, config) };
        FILES_OF_VALUES.iter().try_for_each(|file| values::refuse_quoted(&checkpoint.settings(file)?))?;
        Generation::read(&checkpoint.settings(generation::FILE)?)?;
        Ok(checkpoint)
    }

    /// Without a file of their own, older checkpoints have these in their config.
    pub fn generation_settings(&self) -> Result<Section> {
        if self.has(generation::FILE) { self.settings(generation::FILE) } else { self.text_config() }
    }

    pub fn model_type(&self) -> Result<String> {
        self.config.require("model_type")
    }

    /// Whether it brings modelling code, which runs only when the user trusts it.
    pub fn has_own_code(&self) -> bool {
        self.config.has("auto_map")
    }

    /// The decoder's settings, nested or flat.
    pub fn text_config(&self) -> Result<Section> {
        if self.config.has("text_config") {
            self.config.section("text_config")
        } else {
            Ok(self.config.clone())
        }
    }

    pub fn has(&self, file: &str) -> bool {
        self.folder.join(file).exists()
    }

    /// A JSON file's top object, which is empty if the checkpoint lacks the file.
    pub fn settings(&self, file: &str) -> Result<Section> {
        let path = self.folder.join(file);
        Section::new(path.display(), if self.has(file) { text::read_json(&path)? } else { json!({}) })
    }

    /// A section of `processor_config.json` wins over a file of its own, as in transformers.
    fn processor_settings(&self, section: &str, file: &str) -> Result<Option<Section>> {
        let combined = self.settings("processor_config.json")?;
        if combined.has(section) {
            return combined.section(section).map(Some);
        }
        self.has(file).then(|| self.settings(file)).transpose()
    }

    pub fn image_processor(&self) -> Result<Section> {
        self.processor_settings("image_processor", "preprocessor_config.json")?.ok_or_else(|| {
            Error::Input(format!(
                "{} has neither preprocessor_config.json nor an `image_processor` in processor_config.json. \
                 Save the model's processor there.",
                self.folder.display()
            ))
        })
    }

    pub fn video_processor(&self) -> Result<Section> {
        self.processor_settings("video_processor", "video_preprocessor_config.json")?
            .map_or_else(|| self.image_processor(), Ok)
    }

    pub fn chat_template(&self) -> Result<Option<String>> {
        if self.has("chat_template.jinja") {
            return text::read(&self.folder.join("chat_template.jinja")).map(Some);
        }
        for file in ["chat_template.json", "processor_config.json", "tokenizer_config.json"] {
            let template = match self.settings(file)?.get("chat_template")? {
                Some(Value::Array(named)) => named
                    .into_iter()
                    .find(|entry| entry["name"] == "default")
                    .map(|entry| entry["template"].clone()),
                other => other,
            };
            if let Some(Value::String(template)) = template {
                return Ok(Some(template));
            }
        }
        Ok(None)
    }

    pub fn readable_tensors(&self) -> Result<Vec<(String, crate::tensor::Tensor)>> {
        let tensors = self.shards()?.tensors.iter();
        Ok(tensors.filter_map(|(name, (_, tensor))| Some((name.clone(), tensor.clone().ok()?))).collect())
    }

    pub fn shards(&self) -> Result<&Shards> {
        if let Some(key) = ["quantization_config", "quantization"].iter().find(|key| self.config.has(key)) {
            let remedy = "use the original checkpoint, and judge a quantised port with --trace and --weights";
            return Err(self
                .config
                .invalid(key, format_args!("the weights are quantised. {}: {remedy}", shards::SUPPORTED)));
        }
        self.shards.get_or_init(|| self.open_shards()).as_ref().map_err(Error::clone)
    }

    /// The SHA-256 of each file that a run reads, as it was when parity first read it.
    pub fn file_hashes(&self) -> Result<BTreeMap<String, String>> {
        let shards = self.shards()?;
        let files = match &self.function {
            Some(Function { file, .. }) => {
                vec![(file.file_name().unwrap_or_default().to_string_lossy().into_owned(), file.clone())]
            }
            None => {
                let names = settings_files(&self.folder)?.into_iter().chain(shards.files.clone());
                names.map(|name| (name.clone(), self.folder.join(name))).chain(self.added_files()?).collect()
            }
        };
        let hashes = files
            .into_par_iter()
            .map(|(name, path)| digest::of_file(&path).map(|hash| (name, hash)))
            .collect();
        self.watches.iter().chain(&shards.watches).try_for_each(Watch::check)?;
        hashes
    }

    /// The same checkpoint as transformers can read it: links to the weights, a true index, plain
    /// UTF-8, today's names of classes, and the chat template where processors look first.
    pub fn clean_copy(&self) -> Result<TempDir> {
        let (shards, copy) = (self.shards()?, folders::scratch()?);
        let link = |name: &str, to: &str| {
            symlink(self.folder.join(name), copy.path().join(to))
                .map_err(|cause| Error::writing(copy.path(), cause))
        };
        for name in settings_files(&self.folder)? {
            if [shards::INDEX, additions::ADAPTER_CONFIG].contains(&name.as_str())
                || name.starts_with("chat_template.")
            {
                continue;
            }
            // A file that is not text cannot be one that transformers parses as text.
            match name.ends_with(".json").then(|| text::read(&self.folder.join(&name))) {
                Some(Ok(contents)) => {
                    std::fs::write(copy.path().join(&name), with_current_classes(&name, contents))
                        .map_err(|cause| Error::writing(copy.path(), cause))?
                }
                _ => link(&name, &name)?,
            }
        }
        for (name, path) in self.added_files()? {
            let to = copy.path().join(&name);
            if name.ends_with(".json") {
                files::write_json(&to, &text::read_json::<Value>(&path)?)?;
            } else {
                std::fs::create_dir_all(to.parent().unwrap_or(&to))
                    .and_then(|()| symlink(&path, &to))
                    .map_err(|cause| Error::writing(&to, cause))?;
            }
        }
        // A video processor falls back on this file, and not on the section that may replace it.
        if let (false, Ok(section)) = (self.has("preprocessor_config.json"), self.image_processor()) {
            let (name, contents) = ("preprocessor_config.json", json!(section.values()).to_string());
            files::write(&copy.path().join(name), with_current_classes(name, contents))?;
        }
        if let Some(config) = &self.mended_config {
            files::write_json(&copy.path().join("config.json"), config)?;
        }
        if let Some(template) = self.chat_template()? {
            files::write(&copy.path().join("chat_template.jinja"), template)?;
        }
        shards.files.iter().try_for_each(|file| link(file, file))?;
        let weight_map: BTreeMap<_, _> =
            shards.tensors.iter().map(|(name, (file, _))| (name, file)).collect();
        files::write_json(
            &copy.path().join(shards::INDEX),
            &json!({"metadata": {}, "weight_map": weight_map}),
        )?;
        Ok(copy)
    }
}
