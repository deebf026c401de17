//! Notices an input file that changes while parity uses it, so that what is judged or served is
//! what was hashed. The file system's record of a file is compared, and never its contents.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, Result};

/// What the file system said of a file at one moment. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    device: u64,
    inode: u64,
    links: u64,
    pub length: u64,
    pub modified: i64,
    /// Unlike `modified`, a writer cannot set it back.
    status_changed: i64,
}

pub fn changed(path: &Path) -> Error {
    Error::Input(format!(
        "{} was changed or removed while parity was using it. Run again once nothing is writing to it.",
        path.display()
    ))
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        let nanoseconds =
            |seconds: i64, rest: i64| seconds.saturating_mul(1_000_000_000).saturating_add(rest);
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            links: metadata.nlink(),
            length: metadata.len(),
            modified: nanoseconds(metadata.mtime(), metadata.mtime_nsec()),
            status_changed: nanoseconds(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn at(path: &Path) -> Result<Self> {
        fs::metadata(path).map(|metadata| Self::of(&metadata)).map_err(|cause| Error::reading(path, cause))
    }

    fn is_same_file(&self, now: &Self) -> bool {
        (self.device, self.inode) == (now.device, now.inode)
    }

    fn shows_no_write(&self, now: &Self) -> bool {
        (self.length, self.modified) == (now.length, now.modified)
    }

    /// Adding or removing a hard link also moves the status time, and leaves the contents alone.
    pub fn is_unchanged(&self, now: &Self) -> bool {
        let is_explained = self.status_changed == now.status_changed || self.links != now.links;
        self.is_same_file(now) && self.shows_no_write(now) && is_explained
    }

    /// Fails unless `path` still leads to this file, as it was.
    pub fn check(&self, path: &Path) -> Result<()> {
        if Self::at(path).is_ok_and(|now| self.is_unchanged(&now)) { Ok(()) } else { Err(changed(path)) }
    }
}

enum Access {
    /// The file may be opened again, so its name must keep leading to it.
    ByName,
    /// A mapping outlives its file's name. The open file tells of writes under any other name.
    Mapped(Option<File>),
}

struct Watched {
    path: PathBuf,
    stamp: Stamp,
    access: Access,
}

impl Watched {
    fn is_intact(&mut self) -> bool {
        let named = Stamp::at(&self.path).ok().filter(|now| self.stamp.is_same_file(now));
        match (named, &self.access) {
            (Some(now), _) if self.stamp.is_unchanged(&now) => {
                self.stamp = now;
                true
            }
            (Some(_), _) | (None, Access::ByName) => false,
            (None, Access::Mapped(None)) => true,
            (None, Access::Mapped(Some(file))) => {
                let now = file.metadata().map(|metadata| Stamp::of(&metadata));
                now.is_ok_and(|now| self.stamp.shows_no_write(&now))
            }
        }
    }

    fn is_mapped(&self) -> bool {
        matches!(self.access, Access::Mapped(_))
    }
}

struct Registry {
    watched: BTreeMap<u64, Watched>,
    next_key: u64,
    /// A file that was found changed as its mapping ended.
    changed_earlier: Option<PathBuf>,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { watched: BTreeMap::new(), next_key: 0, changed_earlier: None });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file is watched for as long as this lives.
pub struct Watch(u64);

impl Watch {
    fn start(path: &Path, stamp: Stamp, access: Access) -> Self {
        let mut registry = registry();
        registry.next_key += 1;
        let key = registry.next_key;
        registry.watched.insert(key, Watched { path: path.to_owned(), stamp, access });
        Self(key)
    }

    /// Call it before the file is first read.
    pub fn by_name(path: &Path) -> Result<Self> {
        Ok(Self::start(path, Stamp::at(path)?, Access::ByName))
    }

    pub fn mapped(path: &Path, stamp: Stamp, file: File) -> Self {
        /// Well under the usual limit of 1,024 open files.
        const KEPT_OPEN: usize = 256;
        let kept = (count() < KEPT_OPEN).then_some(file);
        Self::start(path, stamp, Access::Mapped(kept))
    }

    pub fn check(&self) -> Result<()> {
        let mut registry = registry();
        let Some(watched) = registry.watched.get_mut(&self.0) else { return Ok(()) };
        if watched.is_intact() { Ok(()) } else { Err(changed(&watched.path)) }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut registry = registry();
        if let Some(mut watched) = registry.watched.remove(&self.0)
            && watched.is_mapped()
            && !watched.is_intact()
        {
            registry.changed_earlier.get_or_insert(watched.path);
        }
    }
}

/// How many files are being watched.
pub fn count() -> usize {
    registry().watched.len()
}

/// Each change is told once, so that it is not held against a gate's next run.
fn check(is_wanted: fn(&Watched) -> bool) -> Result<()> {
    let mut registry = registry();
    let earlier = registry.changed_earlier.take();
    let broken = registry.watched.extract_if(.., |_, watched| is_wanted(watched) && !watched.is_intact());
    let paths: Vec<PathBuf> = earlier.into_iter().chain(broken.map(|(_, watched)| watched.path)).collect();
    paths.first().map_or(Ok(()), |path| Err(changed(path)))
}

/// For the end of a run, before its verdict.
pub fn check_all() -> Result<()> {
    check(|_| true)
}

/// For a process that opens nothing again. Files may be renamed or removed under it.
pub fn check_mapped() -> Result<()> {
    check(Watched::is_mapped)
}
