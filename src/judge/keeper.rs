//! Holds a case's tensors until it is known whether the case fails.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::error::{Error, Result};
use crate::files::{self, folders, text::file_name_for};
use crate::formats::safetensors;
use crate::tensor::{Loader, Tensor};

/// Beyond this, a full-size model's stages wait on disk and not in memory.
const HELD_BYTES: usize = 256 << 20;

pub struct Keeper {
    folder: PathBuf,
    held: Vec<(String, [(&'static str, Tensor); 2])>,
    held_bytes: usize,
    /// Read again when they are wanted, so that memory stays flat however large two dumps are.
    reloadable: Vec<(String, [Loader; 2])>,
    spilled: Vec<String>,
    spill_folder: Option<TempDir>,
    /// Why some tensors could not be held. That matters only if they come to be wanted.
    spill_failure: Option<Error>,
}

fn write(path: &Path, tensors: &[(impl AsRef<str>, Tensor)]) -> Result<()> {
    files::write_unsynced(path, |out| safetensors::write_to(out, tensors))
}

impl Keeper {
    pub fn new(report_folder: &Path, case: &str) -> Self {
        let folder = report_folder.join("tensors").join(file_name_for(case));
        Self {
            folder,
            held: Vec::new(),
            held_bytes: 0,
            reloadable: Vec::new(),
            spilled: Vec::new(),
            spill_folder: None,
            spill_failure: None,
        }
    }

    fn entry(stage: &str, actual: &Tensor, reference: &Tensor) -> (String, [(&'static str, Tensor); 2]) {
        (
            format!("{}.safetensors", file_name_for(stage)),
            [("actual", actual.clone()), ("reference", reference.clone())],
        )
    }

    pub fn remember(&mut self, stage: &str, actual: Loader, reference: Loader) {
        self.reloadable.push((stage.to_owned(), [actual, reference]));
    }

    pub fn hold(&mut self, stage: &str, actual: &Tensor, reference: &Tensor) -> Result<()> {
        let ((file, tensors), bytes) =
            (Self::entry(stage, actual, reference), actual.bytes().len() + reference.bytes().len());
        if self.held_bytes + bytes <= HELD_BYTES {
            self.held_bytes += bytes;
            self.held.push((file, tensors));
            return Ok(());
        }
        if self.spill_failure.is_none() {
            self.spill_failure = self.spill(file, &tensors).err();
        }
        if self.spill_failure.is_some() {
            // The disk is full, and the report needs the room more.
            self.spill_folder = None;
            self.spilled.clear();
        }
        Ok(())
    }

    fn spill(&mut self, file: String, tensors: &[(&str, Tensor)]) -> Result<()> {
        let spill_folder = match &mut self.spill_folder {
            Some(folder) => folder,
            none => none.insert(folders::scratch()?),
        };
        write(&spill_folder.path().join(&file), tensors)?;
        self.spilled.push(file);
        Ok(())
    }

    /// Puts all that is held into the report's folder. If that fails, it leaves the room to the report.
    pub fn flush(&mut self) -> Result<()> {
        let written = self.write_all();
        if written.is_err() {
            let _ = fs::remove_dir_all(&self.folder);
            (self.spill_folder, self.spilled, self.reloadable) = Default::default();
        }
        written?;
        self.spill_failure.take().map_or(Ok(()), Err)
    }

    fn write_all(&mut self) -> Result<()> {
        let held = std::mem::take(&mut self.held);
        self.held_bytes = 0;
        fs::create_dir_all(&self.folder).map_err(|cause| Error::writing(&self.folder, cause))?;
        held.into_iter().try_for_each(|(file, tensors)| write(&self.folder.join(file), &tensors))?;
        for (stage, [actual, reference]) in self.reloadable.drain(..) {
            let (file, tensors) = Self::entry(&stage, &actual()?, &reference()?);
            write(&self.folder.join(file), &tensors)?;
        }
        let Some(spill_folder) = &self.spill_folder else { return Ok(()) };
        self.spilled.drain(..).try_for_each(|file| {
            let (from, to) = (spill_folder.path().join(&file), self.folder.join(&file));
            // The two may be on different file systems.
            fs::rename(&from, &to).or_else(|_| write(&to, &safetensors::read(&from)?))
        })
    }
}
