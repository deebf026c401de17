//! Imports the oracle from the sources that the binary carries. Their bytecode is cached.

use std::collections::BTreeMap;
use std::ffi::CString;

use include_dir::{Dir, include_dir};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::variables;
use crate::files::{digest, folders};

static SOURCES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/oracle_py/parity_oracle");
const IMPORTER: &str = include_str!("../../../oracle_py/importer.py");
const CACHED_AS: &str = "bytecode";

type Sources = BTreeMap<String, &'static str>;

fn add_sources(folder: &Dir<'static>, into: &mut Sources) {
    let python_files =
        folder.files().filter(|file| file.path().extension().is_some_and(|extension| extension == "py"));
    into.extend(python_files.filter_map(|file| {
        Some((format!("parity_oracle/{}", file.path().display()), file.contents_utf8()?))
    }));
    folder.dirs().for_each(|child| add_sources(child, into));
}

fn bytecode(importer: &Bound<'_, PyModule>, sources: &Sources) -> PyResult<Vec<u8>> {
    let texts = sources.iter().flat_map(|(path, text)| [path.as_str(), text]);
    let key =
        digest::of([Python::version_str(), IMPORTER].into_iter().chain(texts).collect::<Vec<_>>().join("\0"));
    if let Some(known) = folders::recall(CACHED_AS, &key) {
        return Ok(known);
    }
    let compiled: Vec<u8> = importer.call_method1("compiled", (sources,))?.extract()?;
    folders::remember(CACHED_AS, &key, &compiled);
    Ok(compiled)
}

pub fn import_root(py: Python<'_>, with_transformers: bool) -> PyResult<Bound<'_, PyAny>> {
    variables::share_the_lock(py)?;
    let mut sources = Sources::new();
    add_sources(&SOURCES, &mut sources);
    let importer = PyModule::from_code(py, &CString::new(IMPORTER)?, c"importer.py", c"parity_importer")?;
    let bytecode = PyBytes::new(py, &bytecode(&importer, &sources)?);
    importer.call_method1("root", (sources, bytecode, with_transformers))
}
