//! SHA-256, remembered for large files that have not changed.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use sha2::{Digest, Sha256};

use super::folders;
use super::sha256::hex;
pub use super::sha256::of;
use super::watch::Stamp;
use crate::error::{Error, Result};

/// Smaller files are hashed faster than their record is found.
const WORTH_REMEMBERING: u64 = 1 << 20;

/// By the name of a file or a case.
pub type Hashes = BTreeMap<String, String>;

/// The first name whose value differs, with what became of it.
pub fn first_change(pinned: &Hashes, found: &Hashes) -> Option<(String, &'static str)> {
    pinned.keys().chain(found.keys()).find_map(|name| match (pinned.get(name), found.get(name)) {
        (Some(_), None) => Some((name.clone(), "is missing")),
        (None, Some(_)) => Some((name.clone(), "is new")),
        (before, now) => (before != now).then(|| (name.clone(), "has changed")),
    })
}

pub fn of_file(path: &Path) -> Result<String> {
    let unreadable = |cause| Error::reading(path, cause);
    let mut file = fs::File::open(path).map_err(unreadable)?;
    let meta = file.metadata().map_err(unreadable)?;
    // Unlike the modification time, the change time cannot be set back by the writer.
    let state = of(format!("{:?}", (meta.dev(), meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec())));
    if let Some(known) = folders::recall("hashes", &state).and_then(|bytes| String::from_utf8(bytes).ok()) {
        return Ok(known);
    }
    // A second write within the clock's tick would leave the same change time.
    let settled =
        SystemTime::now().duration_since(UNIX_EPOCH).is_ok_and(|now| now.as_secs() as i64 > meta.ctime() + 1);
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut buffer).map_err(unreadable)? {
            0 => break,
            count => hasher.update(&buffer[..count]),
        }
    }
    Stamp::of(&meta).check(path)?;
    let digest = hex(hasher);
    if meta.len() >= WORTH_REMEMBERING && settled {
        folders::remember("hashes", &state, digest.as_bytes());
    }
    Ok(digest)
}
