//! The hidden files and folders that are being filled. A signal ends the process without running any
//! destructor, so they are listed here to be removed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

const PREFIX: &str = ".draft-";

fn open_drafts() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static OPEN: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remove(path: &Path) {
    let _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
}

/// Whatever is still at its path is removed when it is dropped.
pub struct Draft(PathBuf);

impl Draft {
    /// `create` makes the file or the folder, and fails if there is one.
    pub fn start<T>(folder: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(Self, T)> {
        let mut open = open_drafts();
        fs::create_dir_all(folder)?;
        let (made, path) = tempfile::Builder::new().prefix(PREFIX).make_in(folder, create)?.keep()?;
        open.insert(path.clone());
        Ok((Self(path), made))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// `publish` moves it to its place. That never happens to a draft that is partly removed.
    pub fn finish(self, publish: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let _open = open_drafts();
        publish(&self.0)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        remove(&self.0);
        open_drafts().remove(&self.0);
    }
}

/// For the last moment of the process: a thread that starts or finishes a draft after this waits for good.
pub fn remove_all() {
    let open = open_drafts();
    open.iter().for_each(|path| remove(path));
    std::mem::forget(open);
}
