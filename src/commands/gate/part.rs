//! `gate.json`: one runner's share of the matrix.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::config::Job;
use crate::error::{Result, refuse};
use crate::files::{self, text};
use crate::plan::{Outcome, Verdict};
use crate::report::index::Row;

pub const FILE: &str = "gate.json";
const SCHEMA: u32 = 1;
pub const NOT_ENDED: &str = "The gate ended before this run did.";

#[derive(Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub name: String,
    pub outcome: Outcome,
    pub headline: String,
    pub changes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Part {
    schema: u32,
    pub verdict: Verdict,
    /// The digest of `parity.toml`.
    pub config: String,
    /// The Kth of N, counting from 1.
    pub partition: (usize, usize),
    /// The whole matrix, so that a merge can tell what is missing.
    pub matrix: Vec<String>,
    /// Those that have ended.
    pub runs: Vec<RunRecord>,
    /// The runs that the baseline has and the matrix lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vanished: Vec<String>,
}

pub fn run_folder(gate: &Path, run: &str) -> PathBuf {
    gate.join("runs").join(text::file_name_for(run))
}

impl From<&Row> for RunRecord {
    fn from(row: &Row) -> Self {
        Self {
            name: row.name.clone(),
            outcome: row.outcome,
            headline: row.headline.clone(),
            changes: row.changes.clone(),
        }
    }
}

impl Part {
    pub fn new(config: &str, jobs: &[Job], partition: (usize, usize)) -> Self {
        Self {
            schema: SCHEMA,
            verdict: Verdict::Incomplete,
            config: config.to_owned(),
            partition,
            matrix: jobs.iter().map(|job| job.name.clone()).collect(),
            runs: Vec::new(),
            vanished: Vec::new(),
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let part: Self = text::read_versioned(&folder.join(FILE), SCHEMA)?;
        let (number, count) = part.partition;
        if !(1..=count).contains(&number) || count > part.matrix.len() {
            refuse!(
                "{} is damaged: {} runs have no part {number}/{count}. Run that part again.",
                folder.join(FILE).display(),
                part.matrix.len()
            );
        }
        Ok(part)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write_json(&folder.join(FILE), self)
    }

    /// The runs that are this part's to make.
    pub fn share(&self) -> impl Iterator<Item = &String> {
        self.matrix.iter().skip(self.partition.0 - 1).step_by(self.partition.1)
    }
}
