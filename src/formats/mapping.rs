//! A tensor file's bytes: mapped, or read where a mapping is not worth having.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use crate::error::{Error, Result, refuse};
use crate::files::folders;
use crate::files::watch::{self, Stamp, Watch};
use crate::tensor::Storage;

/// Reading a smaller file is quicker than mapping it.
const WORTH_MAPPING: u64 = 64 << 10;
/// Linux allows a process 65,530 mappings, and the allocator and Python need some.
const MOST_MAPPINGS: usize = 32_000;

static REWRITTEN: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// For files and folders that are meant to be rewritten: a read past a truncated end would stop the process.
pub fn map_copies_of(paths: Vec<PathBuf>) {
    let _ = REWRITTEN.set(paths);
}

fn nameless_copy(mut file: &File) -> Result<File> {
    let folder = folders::scratch()?;
    let copied =
        tempfile::tempfile_in(&folder).and_then(|mut copy| std::io::copy(&mut file, &mut copy).map(|_| copy));
    copied.map_err(|cause| Error::writing(folder.path(), cause))
}

struct Mapped {
    map: Mmap,
    _watch: Watch,
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

pub fn map_file(path: &Path) -> Result<Storage> {
    // Opening a named pipe would wait for its writer.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        refuse!("{} is not a regular file. Name a file.", path.display());
    }
    map_listed(path, None)
}

/// `listed` is what a regular file was when its folder was listed, which it must still be.
pub(super) fn map_listed(path: &Path, listed: Option<Stamp>) -> Result<Storage> {
    let unreadable = |cause| Error::reading(path, cause);
    let file = File::open(path).map_err(unreadable)?;
    let current = || file.metadata().map(|metadata| Stamp::of(&metadata)).map_err(unreadable);
    let stamp = listed.map_or_else(current, Ok)?;
    let check = || if stamp.is_unchanged(&current()?) { Ok(()) } else { Err(watch::changed(path)) };

    if stamp.length < WORTH_MAPPING || watch::count() >= MOST_MAPPINGS {
        let mut bytes = vec![0; stamp.length as usize];
        let read = (&file).read_exact(&mut bytes);
        check()?;
        read.map_err(unreadable)?;
        return Ok(Arc::new(bytes));
    }
    let is_rewritten = REWRITTEN.get().is_some_and(|paths| paths.iter().any(|given| path.starts_with(given)));
    let copy = is_rewritten.then(|| nameless_copy(&file)).transpose()?;
    // SAFETY: the map is read-only, and every bit pattern is a valid element, so another process's
    // write changes values but cannot break an invariant. The watch then voids the result, and a
    // read past a truncated end stops the process with a message (`host/signals.rs`).
    let map = unsafe { Mmap::map(copy.as_ref().unwrap_or(&file)) }.map_err(unreadable)?;
    check()?;
    Ok(Arc::new(Mapped { map, _watch: Watch::mapped(path, stamp, file) }))
}
