//! A GGUF, ONNX or safetensors file's weights, as a system under test.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::child::{Adapter, Child};
use super::onnx::export;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::{folders, text};
use crate::formats::dump::Dump;
use crate::formats::{map_file, npy, safetensors};
use crate::plan::weights::{Rounding, StoredSetting, StoredWeight, Unread, WeightFile};
use crate::plan::{Event, Events, Flow, Plan, Port, StageOutput, StageSink};
use crate::tensor::Loader;

const READER: Adapter = Adapter { name: "weights", title: "the weights' reader", package: "parity_weights" };

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    Gguf,
    Onnx,
    Safetensors,
    /// An `.npz` file or a folder of `.npy` files, which the child gets as safetensors.
    Dump,
}

impl FileKind {
    /// By its first bytes, whatever its extension.
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(if shards_in(path)?.is_empty() { Self::Dump } else { Self::Safetensors });
        }
        let storage = map_file(path)?;
        let bytes = (*storage).as_ref();
        text::refuse_lfs_pointer(bytes).map_err(|error| error.about(path.display()))?;
        Ok(match bytes {
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            // A model's first field is the version of the format.
            [0x08, ..] => Self::Onnx,
            [b'P', b'K', ..] => Self::Dump,
            _ => refuse!(
                "{} is not a GGUF, ONNX or safetensors file, or it is damaged. Write or download it again.",
                path.display()
            ),
        })
    }
}

fn shards_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = folders::entry_names(folder)?;
    Ok(names.iter().filter(|name| name.ends_with(".safetensors")).map(|name| folder.join(name)).collect())
}

#[derive(Serialize)]
struct ReaderJob<'a> {
    kind: FileKind,
    files: &'a [PathBuf],
    is_partial: bool,
    /// A converted folder's own `config.json`.
    config: Option<String>,
    checkpoint: &'a Path,
    out: &'a Path,
}

#[derive(Deserialize)]
struct ListedWeight {
    name: String,
    tied_to: Option<String>,
    stored_as: String,
    format: String,
    rounding: Rounding,
    is_same_vector: bool,
    other_roundings: Vec<(Rounding, PathBuf)>,
    row_gains: Vec<f64>,
    file: PathBuf,
}

/// What `parity_weights/listing.py` writes.
#[derive(Deserialize)]
struct Listing {
    weights: Vec<ListedWeight>,
    settings: Vec<StoredSetting>,
    missing: Vec<String>,
    absent: Vec<String>,
    unread: Vec<Unread>,
    left_to_a_run: Vec<String>,
    notes: Vec<String>,
}

fn loader(file: PathBuf) -> Loader {
    Arc::new(move || npy::read(&file))
}

impl From<Listing> for WeightFile {
    fn from(Listing { weights, settings, missing, absent, unread, left_to_a_run, .. }: Listing) -> Self {
        let weight = |listed: ListedWeight| StoredWeight {
            name: listed.name,
            tied_to: listed.tied_to,
            stored_as: listed.stored_as,
            format: listed.format,
            rounding: listed.rounding,
            other_roundings: listed
                .other_roundings
                .into_iter()
                .map(|(own, mask)| (own, loader(mask)))
                .collect(),
            row_gains: listed.row_gains,
            is_same_vector: listed.is_same_vector,
            load: loader(listed.file),
        };
        let weights = weights.into_iter().map(weight).collect();
        Self { settings, weights, missing, absent, unread, left_to_a_run }
    }
}

/// A file that was converted from the checkpoint. It is read once, when it is first asked for.
pub struct Shipped {
    pub kind: FileKind,
    /// The file as the user named it, and then any that go with it.
    pub paths: Vec<PathBuf>,
    /// Whether the port uses the checkpoint's own tensor wherever a dump has none.
    is_partial: bool,
    /// Holds the dequantised tensors.
    scratch: TempDir,
    read: OnceCell<WeightFile>,
}

impl Shipped {
    pub fn whole(path: &Path) -> Result<Self> {
        let (kind, paths) = match (FileKind::of(path)?, export::in_folder(path)) {
            (FileKind::Dump, parts) if !parts.is_empty() => (FileKind::Onnx, parts),
            (kind, _) => (kind, vec![path.to_owned()]),
        };
        Ok(Self { kind, paths, is_partial: false, scratch: folders::scratch()?, read: OnceCell::new() })
    }

    /// A file or an export's folder, with the other parts that it needs to run.
    pub fn to_run(path: &Path, kind: FileKind) -> Result<Self> {
        let mut shipped = Self::whole(path)?;
        if kind == FileKind::Onnx && !path.is_dir() {
            shipped.paths.extend(export::beside(path));
        } else if let (FileKind::Onnx, parts @ [_, ..]) = (kind, &export::in_folder(path)[..]) {
            (shipped.kind, shipped.paths) = (kind, parts.to_vec());
        }
        Ok(shipped)
    }

    pub fn overlay(path: &Path) -> Result<Self> {
        Ok(Self { is_partial: true, ..Self::whole(path)? })
    }

    pub fn listing(&self) -> PathBuf {
        self.scratch.path().join("listing.json")
    }

    /// The files as the child takes them. It trusts a safetensors header, so that is checked here.
    fn files(&self) -> Result<Vec<PathBuf>> {
        let path = &self.paths[0];
        match self.kind {
            FileKind::Gguf | FileKind::Onnx => Ok(self.paths.clone()),
            FileKind::Safetensors => {
                let shards = if path.is_dir() { shards_in(path)? } else { self.paths.clone() };
                shards.iter().try_for_each(|shard| safetensors::entries(shard).map(drop))?;
                Ok(shards)
            }
            FileKind::Dump => {
                let copy = self.scratch.path().join("dump.safetensors");
                safetensors::write(&copy, &Dump::open(path)?.tensors()?)?;
                Ok(vec![copy])
            }
        }
    }

    /// As text, since JSON's parser has stand-ins for the infinities that Python writes.
    fn config(&self) -> Result<Option<String>> {
        let path = self.paths[0].join("config.json");
        if path.symlink_metadata().is_err() {
            return Ok(None);
        }
        text::read_json::<serde_json::Map<String, serde_json::Value>>(&path)?;
        text::read(&path).map(Some)
    }

    pub fn read(&self, checkpoint: &Checkpoint, events: &dyn Events) -> Result<&WeightFile> {
        if let Some(file) = self.read.get() {
            return Ok(file);
        }
        let shown = self.paths[0].display();
        events.send(Event::Activity(format!("reading the weights of {shown}")));
        let (files, copy) = (self.files()?, checkpoint.clean_copy()?);
        let job = ReaderJob {
            kind: self.kind,
            files: &files,
            is_partial: self.is_partial,
            config: self.config()?,
            checkpoint: copy.path(),
            out: self.scratch.path(),
        };
        Child::new(&READER)?.call(&job).map_err(|error: Error| error.about(&shown))?;

        let listing: Listing = text::read_json(&self.listing())?;
        listing.notes.iter().for_each(|note| events.send(Event::Note(note.clone())));
        Ok(self.read.get_or_init(|| listing.into()))
    }
}

/// Hands over a file's settings and weights in the order of the plan.
pub struct WeightPort<'a>(pub &'a WeightFile);

impl Port for WeightPort<'_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let weights: HashMap<_, _> = self.0.weights.iter().map(|weight| (weight.stage(), weight)).collect();
        for stage in plan.stages().map(|stage| stage.id.clone()) {
            let setting = self.0.settings.iter().find(|setting| setting.stage() == stage);
            let tensor = match (setting, weights.get(&stage)) {
                (Some(setting), _) => setting.tensors()[0].clone(),
                (None, Some(weight)) => (weight.load)()?,
                (None, None) => {
                    sink.missing(stage)?;
                    continue;
                }
            };
            sink.stage(StageOutput::new(stage, tensor))?;
        }
        Ok(())
    }
}
