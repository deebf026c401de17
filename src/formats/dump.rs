//! Any port's dump, whatever its format. Tensors are loaded one at a time, when asked for.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::{check_count, manifest, map_file, npy, npz, safetensors};
use crate::error::{Result, refuse};
use crate::files::{digest, folders, text};
use crate::limits;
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

pub struct Dump {
    pub path: PathBuf,
    pub cases: Vec<DumpCase>,
    is_numpy: bool,
    dtypes_read: Mutex<BTreeSet<DType>>,
}

/// A file in a sub-folder has its path from the dump's folder as its name.
fn npy_files(folder: &Path, prefix: &str, depth: usize) -> Result<Vec<Entry>> {
    if depth > limits::FOLDER_DEPTH {
        refuse!(
            "{} is over {} folders deep. Remove any link that leads back up.",
            folder.display(),
            limits::FOLDER_DEPTH
        );
    }
    let mut entries = Vec::new();
    for file in folders::entry_names(folder)? {
        let path = folder.join(&file);
        if path.is_dir() {
            entries.extend(npy_files(&path, &format!("{prefix}{file}/"), depth + 1)?);
        } else if let Some(name) = file.strip_suffix(".npy") {
            entries.push(Entry::lazy(&format!("{prefix}{name}"), move || npy::read(&path)));
        }
        check_count(entries.len())?;
    }
    Ok(entries)
}

impl Dump {
    /// A file's format comes from its first bytes, whatever its extension.
    pub fn open(path: &Path) -> Result<Self> {
        let unnamed = |entries| vec![DumpCase { name: None, entries }];
        let manifest_path = path.join("manifest.json");
        let (cases, is_numpy) = if manifest_path.is_file() {
            let cases = manifest::parse(path, &text::read(&manifest_path)?);
            (cases.map_err(|error| error.about(manifest_path.display()))?, false)
        } else if path.is_dir() {
            (unnamed(npy_files(path, "", 0)?), true)
        } else {
            let storage = map_file(path)?;
            let bytes = (*storage).as_ref();
            let is_numpy = bytes.starts_with(npy::MAGIC)
                || bytes.starts_with(b"PK\x03\x04")
                || bytes.starts_with(b"PK\x05\x06");
            let entries = if bytes.starts_with(npy::MAGIC) {
                npy::parse(&storage, 0..bytes.len())
                    .map(|tensor| vec![Entry::lazy("array", move || Ok(tensor.clone()))])
            } else if is_numpy {
                npz::parse(&storage)
            } else {
                let entry =
                    |(name, tensor): (String, Result<Tensor>)| Entry::lazy(&name, move || tensor.clone());
                safetensors::parse(&storage).map(|entries| entries.into_iter().map(entry).collect())
            };
            (unnamed(entries.map_err(|error| error.about(path.display()))?), is_numpy)
        };
        let dump = Self { path: path.to_owned(), cases, is_numpy, dtypes_read: Mutex::default() };
        dump.check().map_err(|error| error.about(path.display()))?;
        Ok(dump)
    }

    fn check(&self) -> Result<()> {
        if self.cases.iter().all(|case| case.entries.is_empty()) {
            refuse!(
                "there is no tensor in it. Give a .safetensors, .npz or .npy file, or a folder of .npy files."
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
            dtypes.insert(tensor.dtype());
        }
        Ok(tensor)
    }

    /// Of the tensors loaded so far.
    pub fn dtypes_read(&self) -> BTreeSet<DType> {
        self.dtypes_read.lock().map(|dtypes| dtypes.clone()).unwrap_or_default()
    }

    /// Every tensor of a dump that must have one case only.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let [case] = &self.cases[..] else {
            refuse!("{} has {} cases. Give one at a time.", self.path.display(), self.cases.len());
        };
        case.entries.iter().map(|entry| Ok((entry.name.clone(), self.load(entry)?))).collect()
    }

    /// numpy has no bf16, so the reader had to assume it.
    pub fn note(&self) -> Option<String> {
        (self.is_numpy && self.dtypes_read().contains(&DType::Bf16))
            .then(|| format!("{}: two-byte void elements were read as bf16", self.path.display()))
    }
}

pub fn digest_of(tensors: &[(String, Tensor)]) -> String {
    let lines =
        tensors.iter().map(|(name, tensor)| format!("{name} {tensor:?} {}\n", digest::of(tensor.bytes())));
    digest::of(lines.collect::<String>())
}
