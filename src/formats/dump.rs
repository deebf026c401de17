//! Any port's dump, whatever its format. Tensors are loaded one at a time, when asked for.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::folder::{self, Reach};
use super::{archive, check_count, map_file, npy, npz, safetensors, torch};
use crate::error::{Result, refuse};
use crate::files::{digest, text};
use crate::tensor::{DType, Loader, Tensor};

pub struct Entry {
    pub name: String,
    pub load: Loader,
}

impl Entry {
    pub(super) fn lazy(name: &str, load: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), load: Arc::new(load) }
    }
}

pub struct DumpCase {
    /// Only a manifest names its cases.
    pub name: Option<String>,
    pub entries: Vec<Entry>,
}

/// What a file or a folder was found to hold.
pub(super) struct Contents {
    pub cases: Vec<DumpCase>,
    pub is_numpy: bool,
    pub notes: Vec<String>,
}

impl Contents {
    pub fn unnamed(entries: Vec<Entry>, is_numpy: bool) -> Self {
        Self { cases: vec![DumpCase { name: None, entries }], is_numpy, notes: Vec::new() }
    }

    /// A file's format comes from its first bytes, whatever its extension.
    pub fn of_file(path: &Path) -> Result<Self> {
        Self::with_lone_name(path, "array")
    }

    /// `lone` names a tensor that is all that its file holds.
    pub fn with_lone_name(path: &Path, lone: &str) -> Result<Self> {
        let storage = map_file(path)?;
        if let Some(mut saved) = torch::parse(&storage).map_err(|error| error.about(path.display()))? {
            saved
                .entries
                .iter_mut()
                .filter(|entry| entry.name.is_empty())
                .for_each(|entry| entry.name = lone.into());
            let texts: Vec<_> = saved.texts.into_iter().map(|(name, _)| name).collect();
            let notes = (!texts.is_empty())
                .then(|| format!("these are text, and so not compared: {}", text::some_of(&texts)));
            return Ok(Self { notes: notes.into_iter().collect(), ..Self::unnamed(saved.entries, false) });
        }
        let bytes = (*storage).as_ref();
        let is_npy = bytes.starts_with(npy::MAGIC);
        let is_npz = archive::is_one(bytes);
        let entries = if is_npy {
            npy::parse(&storage, 0..bytes.len())
                .map(|tensor| vec![Entry::lazy(lone, move || Ok(tensor.clone()))])
        } else if is_npz {
            npz::parse(&storage)
        } else {
            let entry = |(name, tensor): (String, Result<Tensor>)| Entry::lazy(&name, move || tensor.clone());
            safetensors::parse(&storage).map(|entries| entries.into_iter().map(entry).collect())
        };
        Ok(Self::unnamed(entries.map_err(|error| error.about(path.display()))?, is_npy || is_npz))
    }
}

pub struct Dump {
    pub path: PathBuf,
    pub cases: Vec<DumpCase>,
    is_numpy: bool,
    /// What was noticed when it was opened.
    notes: Vec<String>,
    dtypes_read: Mutex<BTreeSet<DType>>,
    has_read_elements: AtomicBool,
}

impl Dump {
    /// Of a folder, this takes the `.npy` and `.pt` files.
    pub fn open(path: &Path) -> Result<Self> {
        Self::reaching(path, Reach::LoneTensors)
    }

    /// Of a folder, this takes the tensors of every format.
    pub fn open_whole(path: &Path) -> Result<Self> {
        Self::reaching(path, Reach::EveryFormat)
    }

    fn reaching(path: &Path, reach: Reach) -> Result<Self> {
        let Contents { cases, is_numpy, notes } =
            if path.is_dir() { folder::read(path, reach)? } else { Contents::of_file(path)? };
        let dump = Self {
            path: path.to_owned(),
            cases,
            is_numpy,
            notes,
            dtypes_read: Mutex::default(),
            has_read_elements: AtomicBool::new(false),
        };
        dump.check().map_err(|error| error.about(path.display()))?;
        Ok(dump)
    }

    fn check(&self) -> Result<()> {
        if self.cases.iter().all(|case| case.entries.is_empty()) {
            refuse!(
                "there is no tensor in it. Give a .safetensors, .npz, .npy or .pt file, or a folder of .npy or .pt files."
            );
        }
        let mut cases = HashSet::new();
        for case in &self.cases {
            check_count(case.entries.len())?;
            if !cases.insert(&case.name) {
                refuse!(
                    "two cases have the name `{}`. Rename one.",
                    case.name.as_deref().unwrap_or_default()
                );
            }
            let mut names = HashSet::new();
            if let Some(entry) = case.entries.iter().find(|entry| !names.insert(&entry.name)) {
                refuse!("two tensors have the name `{}`. Rename one.", entry.name);
            }
        }
        Ok(())
    }

    pub fn load(&self, entry: &Entry) -> Result<Tensor> {
        let place = || format!("{}, tensor `{}`", self.path.display(), entry.name);
        let tensor = (entry.load)().map_err(|error| error.about(place()))?;
        if let Ok(mut dtypes) = self.dtypes_read.lock() {
            dtypes.insert(tensor.dtype().real());
        }
        self.has_read_elements.fetch_or(tensor.len() > 0, Ordering::Relaxed);
        Ok(tensor)
    }

    /// Of the tensors loaded so far.
    pub fn dtypes_read(&self) -> BTreeSet<DType> {
        self.dtypes_read.lock().map(|dtypes| dtypes.clone()).unwrap_or_default()
    }

    /// Whether no tensor has an element. It reads nothing again once one has shown otherwise.
    pub fn is_all_empty(&self) -> bool {
        let mut entries = self.cases.iter().flat_map(|case| &case.entries);
        !self.has_read_elements.load(Ordering::Relaxed)
            && entries.all(|entry| (entry.load)().is_ok_and(|tensor| tensor.len() == 0))
    }

    /// Takes out the tensors with these names, so that they are never read, and gives the names.
    pub fn leave_out(&mut self, is_unwanted: impl Fn(&str) -> bool) -> Vec<String> {
        let mut names = Vec::new();
        for case in &mut self.cases {
            names.extend(
                case.entries.extract_if(.., |entry| is_unwanted(&entry.name)).map(|entry| entry.name),
            );
        }
        names
    }

    /// Every tensor of a dump that must have one case only.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        self.tensors_ignoring(|_| false)
    }

    /// A tensor that the caller will drop by its name is not read: an empty one keeps its place.
    pub fn tensors_ignoring(&self, is_ignored: impl Fn(&str) -> bool) -> Result<Vec<(String, Tensor)>> {
        let [case] = &self.cases[..] else {
            refuse!("{} has {} cases. Give one at a time.", self.path.display(), self.cases.len());
        };
        let named = |entry: &Entry| {
            let tensor =
                if is_ignored(&entry.name) { Tensor::zeros(DType::U8, &[0]) } else { self.load(entry)? };
            Ok((entry.name.clone(), tensor))
        };
        case.entries.iter().map(named).collect()
    }

    /// What a reader of the result should know about the dump, and about the tensors loaded so far.
    pub fn notes(&self) -> Vec<String> {
        // numpy has neither dtype, so the reader had to assume them.
        let assumed = [(DType::Bf16, "two-byte"), (DType::F8E4M3, "one-byte")]
            .into_iter()
            .filter(|(dtype, _)| self.is_numpy && self.dtypes_read().contains(dtype))
            .map(|(dtype, size)| format!("{size} void elements were read as {dtype}"));
        self.notes
            .iter()
            .cloned()
            .chain(assumed)
            .map(|note| format!("{}: {note}", self.path.display()))
            .collect()
    }
}

pub fn digest_of(tensors: &[(String, Tensor)]) -> String {
    let lines =
        tensors.iter().map(|(name, tensor)| format!("{name} {tensor:?} {}\n", digest::of(tensor.bytes())));
    digest::of(lines.collect::<String>())
}
