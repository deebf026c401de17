//! The lock file: the exact checkpoint, inputs and oracle that a run must have.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::digest::{Hashes, first_change};
use crate::files::{self, text};
use crate::host::python::{Versions, comparable};

pub const DEFAULT_FILE: &str = "parity.lock";
const SCHEMA: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub struct Lock {
    schema: u32,
    /// By hub id, or by a folder's path from the lock file.
    models: BTreeMap<String, Pin>,
    #[serde(skip)]
    path: PathBuf,
    /// Whether the user named the file, and so expects it to apply.
    #[serde(skip)]
    is_named: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Pin {
    revision: Option<String>,
    files: Hashes,
    cases: Hashes,
    oracle: Versions,
}

const REMEDY: &str = "Restore it, or accept the change with `parity pin`.";

impl Pin {
    pub fn new(checkpoint: &Checkpoint, cases: Hashes, oracle: &Versions) -> Result<Self> {
        Ok(Self {
            revision: checkpoint.revision.clone(),
            files: checkpoint.file_hashes()?,
            cases,
            oracle: comparable(oracle),
        })
    }

    pub fn check_files(&self, checkpoint: &Checkpoint) -> Result<()> {
        if let (Some(pinned), Some(found)) = (&self.revision, &checkpoint.revision)
            && pinned != found
        {
            refuse!("{} is pinned at revision {pinned}, and this is {found}. {REMEDY}", checkpoint.label);
        }
        let mut found = checkpoint.file_hashes()?;
        // Locks of earlier releases hold no file of a sub-folder.
        if !self.files.keys().any(|name| name.contains('/')) && checkpoint.adapter.is_none() {
            found.retain(|name, _| !name.contains('/'));
        }
        match first_change(&self.files, &found) {
            Some((file, change)) => refuse!(
                "{} {change} since {} was pinned. {REMEDY}",
                checkpoint.folder.join(file).display(),
                checkpoint.label
            ),
            None => Ok(()),
        }
    }

    /// A case that was never pinned is free.
    pub fn check_cases(&self, cases: &Hashes) -> Result<()> {
        match cases.iter().find(|(name, hash)| self.cases.get(*name).is_some_and(|pinned| pinned != *hash)) {
            Some((name, _)) => {
                refuse!("the inputs of case {name} have changed since they were pinned. {REMEDY}")
            }
            None => Ok(()),
        }
    }

    pub fn check_oracle(&self, versions: &Versions) -> Result<()> {
        let found = comparable(versions);
        match self.oracle.iter().find(|(name, pinned)| found.get(*name) != Some(pinned)) {
            Some((name, pinned)) => refuse!(
                "{name} is pinned at {pinned}, and the oracle has {}. {REMEDY}",
                found.get(name).map_or("none", String::as_str)
            ),
            None => Ok(()),
        }
    }
}

impl Lock {
    /// The named file, which must exist, or else `parity.lock` if there is one.
    pub fn find(named: Option<&Path>) -> Result<Option<Self>> {
        let path = named.unwrap_or(Path::new(DEFAULT_FILE));
        let read = || {
            Ok(Self {
                path: path.to_owned(),
                is_named: named.is_some(),
                ..text::read_versioned(path, SCHEMA)?
            })
        };
        (named.is_some() || path.exists()).then(read).transpose()
    }

    fn key(&self, model: Option<&Path>, checkpoint: &Checkpoint) -> String {
        let Some(folder) = model.filter(|model| model.is_dir()) else {
            return checkpoint.label.split('@').next().unwrap_or_default().to_owned();
        };
        Path::new(".").join(files::relative(folder, files::parent_of(&self.path))).display().to_string()
    }

    pub fn pin_for(&self, model: Option<&Path>, checkpoint: &Checkpoint) -> Result<Option<&Pin>> {
        let key = self.key(model, checkpoint);
        if self.is_named && !self.models.contains_key(&key) {
            refuse!("{} does not pin {key}. Add it with `parity pin`.", self.path.display());
        }
        Ok(self.models.get(&key))
    }

    pub fn at_pinned_revision(&self, model: &Path) -> Option<PathBuf> {
        let revision = self.models.get(model.to_str()?).filter(|_| !model.exists())?.revision.as_ref()?;
        Some(format!("{}@{revision}", model.display()).into())
    }

    /// Keeps the file's other models. Gives what changed, if this one was pinned before.
    pub fn update(
        path: &Path,
        model: Option<&Path>,
        checkpoint: &Checkpoint,
        pin: Pin,
    ) -> Result<Option<(String, &'static str)>> {
        // Held to the end, so that two commands at once cannot lose each other's entry.
        let folder =
            std::fs::File::open(files::parent_of(path)).map_err(|cause| Error::writing(path, cause))?;
        folder.lock().map_err(|cause| Error::writing(path, cause))?;
        let earlier = path.exists().then(|| Self::find(Some(path))).transpose()?.flatten();
        let mut lock = Self { schema: SCHEMA, path: path.to_owned(), ..earlier.unwrap_or_default() };
        let key = lock.key(model, checkpoint);
        let changes = |old: &Pin| {
            [(&old.files, &pin.files), (&old.cases, &pin.cases), (&old.oracle, &pin.oracle)]
                .into_iter()
                .find_map(|(old, new)| first_change(old, new))
        };
        let change = lock.models.get(&key).and_then(changes);
        lock.models.insert(key, pin);
        files::write_json(path, &lock).map(|()| change)
    }
}
