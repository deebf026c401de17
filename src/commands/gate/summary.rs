//! What a gate leaves, and how the parts of one, or any folder of runs, become one verdict.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::config::Job;
use crate::error::{Result, refuse};
use crate::files::{self, folders, text};
use crate::plan::{Outcome, Report, Verdict};
use crate::report::escape::{markdown, markdown_block};
use crate::report::html::{self, IndexRow};
use crate::report::junit::{self, Suite};
use crate::{judge, report};

const FILE: &str = "gate.json";
const SCHEMA: u32 = 1;
/// Parts, then `runs`, then each run.
const SEARCH_DEPTH: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub name: String,
    pub outcome: Outcome,
    pub headline: String,
    pub changes: Vec<String>,
}

/// `gate.json`: one runner's share of the matrix. It is rewritten after each run.
#[derive(Serialize, Deserialize)]
pub struct Part {
    schema: u32,
    verdict: Verdict,
    config: String,
    partition: (usize, usize),
    /// The whole matrix, so that a merge can tell what is missing.
    matrix: Vec<String>,
    pub runs: Vec<RunRecord>,
}

/// Runs, each with its report's folder where it has one.
pub struct Merged(Vec<(RunRecord, Option<PathBuf>)>);

/// The folders at or under `root` that hold `file`.
pub fn find_folders(root: &Path, file: &str) -> Result<Vec<PathBuf>> {
    let (mut found, mut level) = (Vec::new(), vec![root.to_owned()]);
    for _ in 0..=SEARCH_DEPTH {
        let (holding, others): (Vec<_>, Vec<_>) =
            level.into_iter().partition(|folder| folder.join(file).is_file());
        found.extend(holding);
        level = Vec::new();
        for folder in others {
            level.extend(
                folders::entry_names(&folder)?
                    .iter()
                    .map(|name| folder.join(name))
                    .filter(|child| child.is_dir()),
            );
        }
    }
    Ok(found)
}

fn missing(name: &str, why: String) -> (RunRecord, Option<PathBuf>) {
    (
        RunRecord { name: name.to_owned(), outcome: Outcome::Incomplete, headline: why, changes: Vec::new() },
        None,
    )
}

impl Part {
    pub fn new(config: &str, jobs: &[Job], partition: (usize, usize)) -> Self {
        let matrix = jobs.iter().map(|job| job.name.clone()).collect();
        Self {
            schema: SCHEMA,
            verdict: Verdict::Incomplete,
            config: config.to_owned(),
            partition,
            matrix,
            runs: Vec::new(),
        }
    }

    fn run(&self, name: &str, folder: &Path) -> (RunRecord, Option<PathBuf>) {
        let Some(record) = self.runs.iter().find(|run| run.name == name) else {
            return missing(name, "The gate ended before this run did.".into());
        };
        (record.clone(), Some(folder.join("runs").join(text::file_name_for(name))))
    }

    pub fn write(&mut self, folder: &Path) -> Result<()> {
        let merged = Merged::of_part(self, folder);
        self.verdict = merged.outcome().verdict();
        merged.write(folder)?;
        files::write_json(&folder.join(FILE), self)
    }
}

impl Merged {
    pub fn of_part(part: &Part, folder: &Path) -> Self {
        Self(
            part.matrix
                .iter()
                .skip(part.partition.0 - 1)
                .step_by(part.partition.1)
                .map(|name| part.run(name, folder))
                .collect(),
        )
    }

    /// The parts of one gate, if the folders hold nothing else; otherwise every run in them.
    pub fn gather(roots: &[PathBuf]) -> Result<Self> {
        let find = |file| {
            roots
                .iter()
                .map(|root| find_folders(root, file))
                .collect::<Result<Vec<_>>>()
                .map(|found| found.concat())
        };
        let (gates, runs) = (find(FILE)?, find(report::FILE)?);
        if !gates.is_empty() && runs.iter().all(|run| gates.iter().any(|gate| run.starts_with(gate))) {
            return Self::of_parts(
                gates
                    .into_iter()
                    .map(|folder| Ok((text::read_versioned(&folder.join(FILE), SCHEMA)?, folder)))
                    .collect::<Result<_>>()?,
            );
        }
        if runs.is_empty() {
            refuse!("{} holds no report. Name a run's folder, or a folder of runs.", roots[0].display());
        }
        let record = |folder: PathBuf| {
            let name = roots
                .iter()
                .find_map(|root| folder.strip_prefix(root).ok().filter(|rest| rest.iter().next().is_some()))
                .unwrap_or(&folder)
                .display()
                .to_string();
            match Report::read(&folder) {
                Ok(report) => (
                    RunRecord {
                        name,
                        outcome: judge::outcome(&report, &[]),
                        headline: report.headline(),
                        changes: Vec::new(),
                    },
                    Some(folder),
                ),
                Err(error) => missing(&name, error.to_string()),
            }
        };
        Ok(Self(runs.into_iter().map(record).collect()))
    }

    fn of_parts(parts: Vec<(Part, PathBuf)>) -> Result<Self> {
        let (first, count) = (&parts[0].0, parts[0].0.partition.1.max(1));
        for (at, (part, folder)) in parts.iter().enumerate() {
            let is_twin = parts[..at].iter().any(|(earlier, _)| earlier.partition == part.partition);
            if is_twin
                || (&part.config, &part.matrix, part.partition.1)
                    != (&first.config, &first.matrix, first.partition.1)
            {
                refuse!(
                    "{} and {} are not different parts of one gate. Keep only one gate's folders together.",
                    parts[0].1.display(),
                    folder.display()
                );
            }
        }
        let run = |(at, name): (usize, &String)| match parts
            .iter()
            .find(|(part, _)| part.partition.0 == at % count + 1)
        {
            None => missing(name, format!("Part {}/{count} is missing.", at % count + 1)),
            Some((part, folder)) => match part.run(name, folder) {
                (record, Some(folder))
                    if record.outcome <= Outcome::Known && Report::read(&folder).is_err() =>
                {
                    missing(name, "Its report is missing or damaged.".into())
                }
                run => run,
            },
        };
        Ok(Self(first.matrix.iter().enumerate().map(run).collect()))
    }

    pub fn runs(&self) -> impl Iterator<Item = &RunRecord> {
        self.0.iter().map(|(record, _)| record)
    }

    pub fn outcome(&self) -> Outcome {
        self.runs().map(|run| run.outcome).max().unwrap_or(Outcome::Incomplete)
    }

    pub fn headline(&self) -> String {
        let words = [
            ("PASS", "passed"),
            ("KNOWN", "had only known breaches"),
            ("FAIL", "failed"),
            ("INCOMPLETE", "gave no verdict"),
        ];
        let counts = words
            .map(|(word, phrase)| (self.runs().filter(|run| run.outcome.word() == word).count(), phrase));
        let parts: Vec<String> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, phrase)| format!("{count} {phrase}"))
            .collect();
        format!(
            "Of {} {}, {}.",
            self.0.len(),
            if self.0.len() == 1 { "run" } else { "runs" },
            parts.join(", ")
        )
    }

    /// `index.html`, `junit.xml` and `summary.md`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let verdict = self.outcome().verdict();
        let (mut suites, mut rows, mut details) = (Vec::new(), Vec::new(), String::new());
        let mut table = format!(
            "## parity: {}\n\n{}\n\n| run | verdict | outcome |\n|---|---|---|\n",
            verdict.word(),
            self.headline()
        );
        for (run, place) in &self.0 {
            let report = place.as_ref().and_then(|place| Report::read(place).ok());
            suites.extend(run.suites(report.as_ref()));
            let link = place.as_ref().filter(|_| report.is_some()).map(|place| {
                files::relative(place, folder)
                    .iter()
                    .map(|part| part.to_string_lossy().into_owned())
                    .collect()
            });
            rows.push(IndexRow {
                name: run.name.clone(),
                folder: link,
                verdict: run.outcome.verdict(),
                headline: run.headline.clone(),
            });
            table += &format!(
                "| {} | {} | {} |\n",
                markdown(&run.name),
                run.outcome.word(),
                markdown(&run.headline)
            );
            let failure = report
                .filter(|_| run.outcome == Outcome::Fail)
                .map(|report| report::markdown::findings(&report) + &markdown_block(&report.command));
            let changes = (!run.changes.is_empty()).then(|| markdown_block(&run.changes.join("\n")));
            if failure.is_some() || changes.is_some() {
                details += &format!(
                    "\n### {}\n\n{}{}",
                    markdown(&run.name),
                    failure.unwrap_or_default(),
                    changes.unwrap_or_default()
                );
            }
        }
        files::write(&folder.join("index.html"), html::index(verdict, &self.headline(), &rows))?;
        files::write(&folder.join("junit.xml"), junit::document(&suites))?;
        files::write(&folder.join("summary.md"), table + &details)
    }
}

impl RunRecord {
    /// The run's stages, and one test for the gate's own view of it.
    fn suites(&self, report: Option<&Report>) -> Vec<Suite> {
        let mut suites =
            report.map(|report| junit::suites(&format!("{}/", self.name), report)).unwrap_or_default();
        for (_, outcome) in
            suites.iter_mut().flat_map(|suite| &mut suite.tests).filter(|_| self.outcome == Outcome::Known)
        {
            if let junit::Outcome::Failed { message, .. } = outcome {
                *outcome = junit::Outcome::Skipped(format!("a known breach: {message}"));
            }
        }
        let outcome = match self.outcome.verdict() {
            Verdict::Pass => junit::Outcome::Passed,
            Verdict::Fail => junit::Outcome::Failed { message: self.headline.clone(), body: String::new() },
            Verdict::Incomplete => junit::Outcome::Errored(self.headline.clone()),
        };
        suites.push(Suite { name: self.name.clone(), tests: vec![("gate".into(), outcome)] });
        suites
    }
}
