//! The traces that `--trace` names: one file, or a folder of them.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::RUNTIME;
use crate::error::{Error, Result, refuse};
use crate::files::folders;

const EXTENSIONS: [&str; 2] = ["safetensors", "npz"];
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
             .safetensors or .npz. Otherwise move it out.",
            entry.display()
        );
    }
    Ok(None)
}

/// Each trace with its case's name. A folder is one trace if it has arrays of its own, and else a
/// trace for each of its files and sub-folders.
pub fn traces(path: &Path) -> Result<Vec<(String, PathBuf)>> {
    let names = if path.is_dir() { folders::entry_names(path)? } else { Vec::new() };
    let is_one_dump = names.iter().any(|name| name.ends_with(".npy") || name == "manifest.json");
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
