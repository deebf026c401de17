//! Waits for files and folders to change, and then for whoever writes them to finish.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::files::folders;
use crate::files::watch::Stamp;
use crate::host::writers;

const PAUSE: Duration = Duration::from_millis(20);
/// A writer may take this long between two files of a folder.
const QUIET_FOLDER: Duration = Duration::from_millis(300);
const DEEPEST_FOLDER: usize = 4;

#[derive(Default, PartialEq)]
struct Listing(BTreeMap<PathBuf, Stamp>);

impl Listing {
    fn of(paths: &[PathBuf]) -> Self {
        let mut listing = Self::default();
        paths.iter().for_each(|path| listing.add(path, DEEPEST_FOLDER));
        listing
    }

    fn add(&mut self, path: &Path, depth: usize) {
        let Ok(metadata) = path.metadata() else { return };
        if metadata.is_file() {
            self.0.insert(path.to_owned(), Stamp::of(&metadata));
        } else if metadata.is_dir() && depth > 0 {
            let names = folders::entry_names(path).unwrap_or_default();
            names.iter().for_each(|name| self.add(&path.join(name), depth - 1));
        }
    }

    fn is_whole(&self, paths: &[PathBuf]) -> bool {
        let has_files = |path: &PathBuf| self.0.keys().any(|file| file.starts_with(path));
        paths.iter().all(has_files) && !self.0.keys().any(|file| writers::is_being_written(file))
    }
}

pub struct Changes {
    paths: Vec<PathBuf>,
    seen: Listing,
}

impl Changes {
    pub fn of(paths: Vec<PathBuf>) -> Self {
        Self { paths, seen: Listing::default() }
    }

    /// Returns once every path is there and at rest, and something differs from the last time.
    pub fn wait(&mut self) {
        let (mut latest, mut since) = (Listing::of(&self.paths), Instant::now());
        loop {
            let started = Instant::now();
            let now = Listing::of(&self.paths);
            let quiet = if self.paths.iter().any(|path| path.is_dir()) { QUIET_FOLDER } else { PAUSE };
            if now != latest {
                (latest, since) = (now, Instant::now());
            } else if now != self.seen && since.elapsed() >= quiet && now.is_whole(&self.paths) {
                self.seen = now;
                return;
            }
            // Listing a large folder may not take a core from the port that writes it.
            std::thread::sleep(PAUSE.max(started.elapsed() * 5));
        }
    }
}
