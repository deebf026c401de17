//! Folders of raw little-endian arrays with a `manifest.json`, as lablup/mlxcel captures them.

use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::dump::{DumpCase, Entry};
use super::{LEAVE_OUT, check_count, check_rank, map_file};
use crate::error::{Error, Result, refuse};
use crate::files::watch::Stamp;
use crate::files::{digest, text};
use crate::tensor::{DType, Tensor};

#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    cases: Vec<Case>,
    case: Option<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    arrays: Map<String, Value>,
}

#[derive(Deserialize)]
struct Array {
    file: PathBuf,
    dtype: String,
    shape: Vec<usize>,
    sha256: Option<String>,
}

fn inside(folder: &Path, file: &Path) -> Result<PathBuf> {
    let resolve = |path: &Path| path.canonicalize().map_err(|cause| Error::reading(path, cause));
    let plain = file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if !plain || !resolve(&folder.join(file))?.starts_with(resolve(folder)?) {
        refuse!("{} is outside the capture's folder. Move it in, and mend the manifest.", file.display());
    }
    Ok(folder.join(file))
}

pub struct Capture {
    pub cases: Vec<DumpCase>,
    pub files: Vec<PathBuf>,
}

fn entry(name: &str, path: PathBuf, array: Array) -> Result<Entry> {
    check_rank(array.shape.len())?;
    let stamp = Stamp::at(&path)?;
    Ok(Entry::lazy(name, move || {
        let Some(dtype) = DType::parse(&array.dtype) else {
            refuse!(
                "the dtype `{}` is unknown. Use one of numpy's names or bfloat16, or {LEAVE_OUT}.",
                array.dtype
            );
        };
        let storage = map_file(&path)?;
        stamp.check(&path)?;
        let bytes = (*storage).as_ref();
        if array.sha256.as_ref().is_some_and(|expected| !expected.eq_ignore_ascii_case(&digest::of(bytes))) {
            refuse!(
                "{} does not have the SHA-256 that the manifest gives. Capture it again.",
                path.display()
            );
        }
        Tensor::stored(dtype, &array.shape, storage.clone(), 0..bytes.len())
            .map_err(|error| error.about(path.display()))
    }))
}

pub fn parse(folder: &Path, manifest: &str) -> Result<Capture> {
    let Manifest { cases, case } = text::parse_json(manifest)?;
    let mut files = Vec::new();
    let mut read_array = |stage: &str, array: Value| {
        let array = Array::deserialize(array)
            .map_err(|cause| Error::Input(format!("{cause}. Mend the manifest.")))?;
        let path = inside(folder, &array.file)?;
        files.push(path.clone());
        entry(stage, path, array)
    };
    let read = |Case { name, arrays }| {
        check_count(arrays.len())?;
        let entries =
            arrays.into_iter().map(|(stage, array)| read_array(&stage, array).map_err(|e| e.about(&stage)));
        Ok(DumpCase { name: Some(name), entries: entries.collect::<Result<_>>()? })
    };
    let cases = cases.into_iter().chain(case).map(read).collect::<Result<_>>()?;
    Ok(Capture { cases, files })
}
