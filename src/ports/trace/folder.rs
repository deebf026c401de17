//! The traces that `--trace` names: one file, or a folder of them.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{RUNTIME, sglang};
use crate::error::{Error, Result, refuse};
use crate::files::folders;
use crate::formats::{map_file, torch};

const EXTENSIONS: [&str; 4] = ["safetensors", "npz", "pt", "pth"];
const SNIFFED_BYTES: u64 = 512;

/// Notes, maps and pictures lie beside traces. Anything else may be a trace under a wrong name.
fn is_text_or_picture(file: &Path) -> Result<bool> {
    let mut start = Vec::new();
    let read = File::open(file).and_then(|file| file.take(SNIFFED_BYTES).read_to_end(&mut start));
    read.map_err(|cause| Error::reading(file, cause))?;
    let is_text = !start.contains(&0) || encoding_rs::Encoding::for_bom(&start).is_some();
    Ok(is_text || image::guess_format(&start).is_ok())
}

fn case_name(entry: &Path) -> Result<Option<String>> {
    let (name, extension) = (entry.file_name().unwrap_or_default(), entry.extension().unwrap_or_default());
    if EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
        return Ok(entry.file_stem().map(|stem| stem.to_string_lossy().into_owned()));
    }
    if entry.is_dir() {
        return Ok(Some(name.to_string_lossy().into_owned()));
    }
    if !(entry.is_file() && is_text_or_picture(entry)?) {
        refuse!(
            "{} is in a folder of traces, and would not be judged. If it is a trace, give it the extension \
             .safetensors, .npz or .pt. Otherwise move it out.",
            entry.display()
        );
    }
    Ok(None)
}

/// Whether the file is a part of its folder's trace, and no trace by itself.
fn is_a_part(folder: &Path, name: &str) -> bool {
    let holds_no_dictionary = || {
        let saved = map_file(&folder.join(name)).and_then(|file| torch::parse(&file)).ok().flatten();
        let is_a_place = |name: &str| name.chars().all(|one| one.is_ascii_digit() || one == '.');
        saved.is_some_and(|saved| saved.entries.iter().any(|entry| is_a_place(&entry.name)))
    };
    let is_torchs = name
        .rsplit_once('.')
        .is_some_and(|(_, end)| torch::EXTENSIONS.iter().any(|one| end.eq_ignore_ascii_case(one)));
    name.ends_with(".npy")
        || name == "manifest.json"
        || sglang::wrote(name)
        || is_torchs && holds_no_dictionary()
}

/// Each trace with its case's name. A folder is one trace if it has arrays of its own, and else a
/// trace for each of its files and sub-folders.
pub fn traces(path: &Path) -> Result<Vec<(String, PathBuf)>> {
    let names = if path.is_dir() { folders::entry_names(path)? } else { Vec::new() };
    let is_one_dump = names.iter().any(|name| is_a_part(path, name));
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for entry in names.iter().filter(|_| !is_one_dump).map(|name| path.join(name)) {
        let Some(name) = case_name(&entry)? else { continue };
        if !seen.insert(name.clone()) {
            refuse!("{} has two traces called {name}. Rename one.", path.display());
        }
        files.push((name, entry));
    }
    Ok(if files.is_empty() { vec![(RUNTIME.name.to_owned(), path.to_owned())] } else { files })
}
