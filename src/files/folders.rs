//! The cache, this process's scratch space, and output folders.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use tempfile::TempDir;

use super::{atomic::parent_of, drafts::Draft, sha256};
use crate::error::{Error, Result, refuse};

pub fn cache() -> PathBuf {
    let configured = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = || std::env::home_dir().map(|home| home.join(".cache"));
    configured.or_else(home).unwrap_or_else(std::env::temp_dir).join("parity")
}

/// An entry opens with its format and a digest of key and contents, so damage reads as a miss.
fn seal(key: &str, contents: &[u8]) -> Vec<u8> {
    format!("parity-cache 1 {}\n", sha256::of(format!("{key}{}", sha256::of(contents)))).into_bytes()
}

pub fn recall(kind: &str, key: &str) -> Option<Vec<u8>> {
    let mut entry = fs::read(cache().join(kind).join(key)).ok()?;
    let contents = entry.split_off(entry.iter().position(|&byte| byte == b'\n')? + 1);
    (entry == seal(key, &contents)).then_some(contents)
}

pub fn store(kind: &str, key: &str, contents: &[u8]) -> Result<()> {
    super::write(&cache().join(kind).join(key), [&seal(key, contents), contents].concat())
}

/// For what can be computed again: a cache that cannot be written only costs time.
pub fn remember(kind: &str, key: &str, contents: &[u8]) {
    let _ = store(kind, key, contents);
}

/// The lock is held for as long as the process lives; it tells later runs not to sweep the folder.
static SCRATCH: Mutex<Option<(TempDir, File)>> = Mutex::new(None);

fn sweep_abandoned(root: &Path) {
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|meta| meta.modified()).ok().and_then(|time| time.elapsed().ok());
        let unlocked = || File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok());
        if age > Some(Duration::from_secs(60)) && unlocked() {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// A new folder that is removed when dropped, when parity exits, or by a later run after a kill.
pub fn scratch() -> Result<TempDir> {
    let root = cache().join("scratch");
    let attempt = || {
        let mut scratch = SCRATCH.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let (folder, _) = match &mut *scratch {
            Some(held) => held,
            empty => {
                sweep_abandoned(&root);
                let in_cache = fs::create_dir_all(&root).and_then(|()| TempDir::new_in(&root));
                let folder = in_cache.or_else(|_| TempDir::with_prefix("parity-"))?;
                let lock = File::open(folder.path())?;
                lock.lock()?;
                empty.insert((folder, lock))
            }
        };
        TempDir::new_in(folder.path())
    };
    attempt().map_err(|cause| Error::writing(&root, cause))
}

pub fn remove_scratch() {
    SCRATCH.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).take();
}

pub fn refuse_occupied(path: &Path) -> Result<()> {
    if path.exists() && !fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none()) {
        refuse!(
            "{} exists and is not an empty folder. Name a new folder, or empty it yourself.",
            path.display()
        );
    }
    Ok(())
}

/// Fills a folder beside `path` and then moves it there, so that a half-written one is never seen.
/// With `replace`, what was there is removed only once the new folder is in place.
pub fn publish(path: &Path, replace: bool, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::writing(path, cause);
    let (holder, ()) = Draft::start(parent_of(path), |path| fs::create_dir(path)).map_err(failed)?;
    let draft = holder.path().join("new");
    fs::create_dir(&draft).map_err(failed)?;
    fill(&draft)?;
    let (cwd, exchange) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
    let published = holder.finish(|_| match replace && path.exists() {
        true => Ok(rustix::fs::renameat_with(cwd, &draft, cwd, path, exchange)?),
        false => fs::rename(&draft, path),
    });
    published.map_err(failed)
}

/// The names of a folder's entries, in natural order. Hidden ones are editors' and systems' litter.
pub fn entry_names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).map_err(|cause| Error::reading(folder, cause))?;
    let mut names = Vec::new();
    for entry in entries {
        names.push(
            entry.map_err(|cause| Error::reading(folder, cause))?.file_name().to_string_lossy().into_owned(),
        );
    }
    names.retain(|name| !name.starts_with('.'));
    names.sort_unstable_by(|a, b| super::text::natural_order(a, b));
    Ok(names)
}
