//! Any port's dump, whatever its format. Tensors are loaded one at a time, when asked for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{check_count, manifest, map_file, npy, npz, safetensors};
use crate::error::{Result, refuse};
use crate::files::{digest, folders, text};
use crate::tensor::{DType, Tensor};

pub struct Entry {
    pub name: String,
    pub load: Box<dyn Fn() -> Result<Tensor> + Send + Sync>,
}

impl Entry {
    pub(super) fn lazy(name: &str, load: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), load: Box::new(load) }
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
            let entry = |file: &String| {
                let path = path.join(file);
                file.strip_suffix(".npy").map(|name| Entry::lazy(name, move || npy::read(&path)))
            };
            (unnamed(folders::entry_names(path)?.iter().filter_map(entry).collect()), true)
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
        let dump = Self { path: path.to_owned(), cases, is_numpy };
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
        (entry.load)()
            .map_err(|error| error.about(format_args!("{}, tensor `{}`", self.path.display(), entry.name)))
    }

    /// Every tensor of a dump that must have one case only.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let [case] = &self.cases[..] else {
            refuse!("{} has {} cases. Give one at a time.", self.path.display(), self.cases.len());
        };
        case.entries.iter().map(|entry| Ok((entry.name.clone(), self.load(entry)?))).collect()
    }

    /// numpy has no bf16, so the reader had to assume it.
    pub fn note_for(&self, tensor: &Tensor) -> Option<String> {
        (self.is_numpy && tensor.dtype() == DType::Bf16)
            .then(|| format!("{}: two-byte void elements were read as bf16", self.path.display()))
    }
}

pub fn digest_of(tensors: &[(String, Tensor)]) -> String {
    let lines =
        tensors.iter().map(|(name, tensor)| format!("{name} {tensor:?} {}\n", digest::of(tensor.bytes())));
    digest::of(lines.collect::<String>())
}
