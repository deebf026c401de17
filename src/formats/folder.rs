//! A dump that is a folder. A tensor's name is its path from there, and no file is passed over in silence.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::dump::{Contents, Entry};
use super::mapping::map_listed;
use super::stale::StepTimes;
use super::{LEAVE_OUT, check_count, manifest, npy, torch};
use crate::error::{Error, Result, refuse};
use crate::files::watch::Stamp;
use crate::files::{folders, text};
use crate::limits;

const MANIFEST: &str = "manifest.json";
const BUNDLES: [&str; 2] = ["safetensors", "npz"];
/// Formats that usually hold tensors, and that parity does not read.
const FOREIGN: [&str; 9] = ["bin", "raw", "pkl", "h5", "hdf5", "gguf", "pb", "mat", "ckpt"];

/// Which of a folder's files hold its tensors.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// A trace's names are modules' paths, so other files in its folder are something else.
    LoneTensors,
    EveryFormat,
}

struct Walk {
    reach: Reach,
    entries: Vec<Entry>,
    /// The files that a manifest has accounted for.
    listed: HashSet<PathBuf>,
    unread: Vec<String>,
    notes: Vec<String>,
}

pub fn read(folder: &Path, reach: Reach) -> Result<Contents> {
    let mut walk =
        Walk { reach, entries: Vec::new(), listed: HashSet::new(), unread: Vec::new(), notes: Vec::new() };
    let captured = walk.captured(folder)?;
    walk.folder(folder, "", 0)?;
    let mut contents = match captured {
        Some(captured) => {
            walk.unread.extend(walk.entries.into_iter().map(|entry| entry.name));
            captured
        }
        None => Contents::unnamed(walk.entries, true),
    };
    contents.notes = walk.notes;
    if !walk.unread.is_empty() {
        contents
            .notes
            .push(format!("these were not read, and so not compared: {}", text::some_of(&walk.unread)));
    }
    Ok(contents)
}

impl Walk {
    /// What the folder's manifest lists, if it has one that lists anything.
    fn captured(&mut self, folder: &Path) -> Result<Option<Contents>> {
        let path = folder.join(MANIFEST);
        if !path.is_file() {
            return Ok(None);
        }
        let capture =
            manifest::parse(folder, &text::read(&path)?).map_err(|error| error.about(path.display()))?;
        if capture.cases.is_empty() {
            return Ok(None);
        }
        self.listed.extend(capture.files.into_iter().chain([path]));
        Ok(Some(Contents { cases: capture.cases, is_numpy: false, notes: Vec::new() }))
    }

    fn folder(&mut self, folder: &Path, prefix: &str, depth: usize) -> Result<()> {
        if depth > limits::FOLDER_DEPTH {
            refuse!(
                "{} is over {} folders deep. Remove any link that leads back up.",
                folder.display(),
                limits::FOLDER_DEPTH
            );
        }
        let mut steps = StepTimes::default();
        for file in folders::entry_names(folder)? {
            let (path, name) = (folder.join(&file), format!("{prefix}{file}"));
            match path.metadata() {
                _ if self.listed.contains(&path) => {}
                Ok(metadata) if metadata.is_dir() => self.sub_folder(&path, &name, depth + 1)?,
                Ok(metadata) if metadata.is_file() => {
                    let stamp = Stamp::of(&metadata);
                    if self.file(path, name, stamp)? {
                        steps.add(&file, stamp.modified);
                    }
                }
                // A link that leads nowhere, or a pipe. Asking for its tensor says which.
                _ => match file.strip_suffix(".npy") {
                    Some(stem) => {
                        self.entries.push(Entry::lazy(&format!("{prefix}{stem}"), move || npy::read(&path)))
                    }
                    None => self.unread.push(name),
                },
            }
            check_count(self.entries.len())?;
        }
        self.notes.extend(steps.first_stale().map(|step| {
            format!(
                "the files from {prefix}step.{step} on are older than those of every step before them, so they \
                 may be left from an earlier run. Empty the folder before each dump"
            )
        }));
        Ok(())
    }

    fn sub_folder(&mut self, path: &Path, name: &str, depth: usize) -> Result<()> {
        let is_report = path.join("report.json").is_file() && path.join("report.html").is_file();
        if is_report {
            self.unread.push(format!("{name}/ (a report)"));
            return Ok(());
        }
        if self.reach == Reach::EveryFormat
            && let Some(captured) = self.captured(path)?
        {
            self.add_within(name, captured);
        }
        self.folder(path, &format!("{name}/"), depth)
    }

    /// Whether the file is one of the dump's.
    fn file(&mut self, path: PathBuf, name: String, stamp: Stamp) -> Result<bool> {
        let (stem, extension) = name.rsplit_once('.').unwrap_or((&name, ""));
        let is_one_of = |kinds: &[&str]| kinds.iter().any(|kind| kind.eq_ignore_ascii_case(extension));
        if is_one_of(&["npy"]) {
            self.entries.push(Entry::lazy(stem, move || npy::whole(&map_listed(&path, Some(stamp))?, &path)));
        } else if is_one_of(&torch::EXTENSIONS) {
            match Contents::with_lone_name(&path, "") {
                Ok(contents) => self.add_within(stem, contents),
                // Only now does it need leaving out.
                Err(error) => self.entries.push(Entry::lazy(&name, move || Err(error.clone()))),
            }
        } else if self.reach == Reach::EveryFormat && is_one_of(&BUNDLES) {
            self.add_within(stem, Contents::of_file(&path)?);
        } else if self.reach == Reach::EveryFormat && is_one_of(&FOREIGN) {
            let problem =
                format!("parity does not read this format. Save it as .npy or safetensors, or {LEAVE_OUT}.");
            self.entries.push(Entry::lazy(&name, move || Err(Error::Input(problem.clone()))));
        } else {
            self.unread.push(name);
            return Ok(false);
        }
        Ok(true)
    }

    /// A file of several tensors counts as a folder of them.
    fn add_within(&mut self, place: &str, contents: Contents) {
        for case in contents.cases {
            let prefix = case.name.map_or_else(|| place.to_owned(), |case| format!("{place}/{case}"));
            let within = |entry: Entry| {
                let name =
                    if entry.name.is_empty() { prefix.clone() } else { format!("{prefix}/{}", entry.name) };
                Entry { name, ..entry }
            };
            self.entries.extend(case.entries.into_iter().map(within));
        }
    }
}
