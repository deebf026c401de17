use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::drafts::Draft;
use crate::error::{Error, Result};

pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Readers see the old file or the whole new one, whenever the writer dies.
pub fn write_with(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    replace(path, fill, File::sync_data)
}

/// As [`write_with`], without waiting for the disk: for the many files that a run can make again.
#[cfg(feature = "harness")]
pub fn write_unsynced(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    replace(path, fill, |_| Ok(()))
}

fn replace(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    sync: fn(&File) -> io::Result<()>,
) -> Result<()> {
    let attempt = || {
        // `File::create` keeps the user's umask; tempfile's own files are private to their owner.
        let (draft, file) = Draft::start(parent_of(path), |path| File::create_new(path))?;
        let mut writer = BufWriter::new(&file);
        fill(&mut writer)?;
        sync(writer.into_inner()?)?;
        draft.finish(|draft| fs::rename(draft, path))
    };
    attempt().map_err(|cause| Error::writing(path, cause))
}

#[cfg(feature = "harness")]
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| file.write_all(contents.as_ref()))
}

#[cfg(feature = "harness")]
pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write_with(path, |file| {
        serde_json::to_writer_pretty(&mut *file, value)?;
        file.write_all(b"\n")
    })
}
