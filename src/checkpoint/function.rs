//! `--reference FILE.py:FUNCTION`: a model that a user's own code makes, with no files of weights.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Checkpoint, Section, Shards};
use crate::error::{Error, Result, refuse};
use crate::files::watch::Watch;

#[derive(Clone, Debug)]
pub struct Function {
    pub file: PathBuf,
    pub name: String,
}

impl Checkpoint {
    pub fn of_function(reference: &str) -> Result<Self> {
        let Some((file, name)) = reference.rsplit_once(':').filter(|(_, name)| !name.is_empty()) else {
            refuse!("--reference {reference} names no function. Give it as FILE.py:FUNCTION.");
        };
        let file = std::path::absolute(file).map_err(|cause| Error::reading(Path::new(file), cause))?;
        if !file.is_file() {
            refuse!("--reference: there is no file {}. Give it as FILE.py:FUNCTION.", file.display());
        }
        let config = Section::new(reference, json!({"model_type": "torch"}))?;
        Ok(Self {
            watches: vec![Watch::by_name(&file)?],
            shards: Ok(Shards::default()).into(),
            function: Some(Function { file: file.clone(), name: name.trim_end_matches("()").to_owned() }),
            ..Self::new(file.parent().unwrap_or(&file).to_owned(), reference, config)
        })
    }
}
