//! Many runs with one verdict: `index.html`, `junit.xml`, `summary.md` and the terminal's lines.

use std::path::{Path, PathBuf};

use quick_junit::TestSuite;

use super::escape::{markdown, markdown_block, markup, terminal};
use super::headline::counted;
use super::{html, junit};
use crate::error::Result;
use crate::files;
use crate::plan::{Outcome, Report};

pub const PAGE: &str = "index.html";

/// One run. It keeps what the index shows of the run's report, so that no report is read twice.
pub struct Row {
    pub name: String,
    pub outcome: Outcome,
    pub headline: String,
    /// Since the baseline.
    pub changes: Vec<String>,
    /// Where its report is, if it has one.
    pub folder: Option<PathBuf>,
    /// Whether its page links to the index of the gate that ran it.
    links_to_its_gate: bool,
    suites: Vec<TestSuite>,
    /// In Markdown, for a run that failed.
    findings: String,
}

/// One gate's runs, or those of no gate.
pub struct Group {
    pub title: String,
    pub rows: Vec<Row>,
    /// The runs that its baseline has and it lacks.
    pub vanished: Vec<String>,
}

pub struct Index {
    pub groups: Vec<Group>,
}

impl Row {
    pub fn without_report(name: &str, outcome: Outcome, headline: impl Into<String>) -> Self {
        Self {
            name: name.to_owned(),
            outcome,
            headline: headline.into(),
            changes: Vec::new(),
            folder: None,
            links_to_its_gate: false,
            suites: Vec::new(),
            findings: String::new(),
        }
    }

    pub fn of(name: &str, outcome: Outcome, report: &Report, folder: PathBuf) -> Self {
        let findings = || super::markdown::findings(report) + &markdown_block(&report.command);
        Self {
            changes: report.standing.as_ref().map(|standing| standing.changes.clone()).unwrap_or_default(),
            folder: Some(folder),
            links_to_its_gate: report.standing.is_some(),
            suites: junit::case_suites(&format!("{name}/"), report),
            findings: if outcome == Outcome::Fail { findings() } else { String::new() },
            ..Self::without_report(name, outcome, report.headline())
        }
    }

    pub fn lines(&self) -> String {
        let changes = self.changes.iter().map(|change| format!("{:<10} {}\n", "", terminal(change)));
        let (word, name, headline) = (self.outcome.word(), terminal(&self.name), terminal(&self.headline));
        format!("{word:<10} {name}: {headline}\n{}", changes.collect::<String>())
    }

    /// A page that would not find this index by itself is told the way back in its address.
    fn address(&self, index_folder: &Path) -> Option<String> {
        let folder = self.folder.as_ref()?;
        let way_back = files::relative(index_folder, folder);
        let is_known = self.links_to_its_gate && way_back == Path::new("../..");
        let index = format!("#index={}", url_encoded(url_path(&way_back.join(PAGE)).as_bytes()));
        let page = url_path(&files::relative(folder, index_folder).join("report.html"));
        Some(if is_known { page } else { page + &index })
    }

    fn html(&self, index_folder: &Path) -> String {
        let name = match self.address(index_folder) {
            Some(address) => format!("<a href=\"{address}\">{}</a>", markup(&self.name)),
            None => markup(&self.name),
        };
        let changes: String =
            self.changes.iter().map(|change| format!("<li>{}</li>", markup(change))).collect();
        let changes = if changes.is_empty() { changes } else { format!("<ul class=\"soft\">{changes}</ul>") };
        format!(
            "<tr><td>{}</td><th scope=\"row\">{name}</th><td>{}{changes}</td></tr>\n",
            badge(self.outcome.word()),
            markup(&self.headline)
        )
    }
}

fn url_encoded(bytes: &[u8]) -> String {
    let encode = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    bytes.iter().map(encode).collect()
}

fn url_path(relative: &Path) -> String {
    format!("./{}", url_encoded(relative.as_os_str().as_encoded_bytes()))
}

fn badge(word: &str) -> String {
    format!("<span class=\"badge {}\">{word}</span>", word.to_lowercase())
}

fn worst<'r>(rows: impl Iterator<Item = &'r Row>) -> Outcome {
    rows.map(|row| row.outcome).max().unwrap_or(Outcome::Incomplete)
}

fn tally<'r>(rows: impl Iterator<Item = &'r Row> + Clone) -> String {
    let phrases = [
        (Outcome::Pass, "passed"),
        (Outcome::Known, "had only known breaches"),
        (Outcome::Fail, "failed"),
        (Outcome::Stale, "had a stale known breach"),
        (Outcome::Incomplete, "gave no verdict"),
        (Outcome::Refused, "had input that was refused"),
        (Outcome::Broken, "had a broken environment"),
    ];
    let part = |(outcome, phrase): (Outcome, &str)| {
        let count = rows.clone().filter(|row| row.outcome == outcome).count();
        (count > 0).then(|| format!("{count} {phrase}"))
    };
    let parts: Vec<String> = phrases.into_iter().filter_map(part).collect();
    format!("Of {}, {}.", counted(rows.count(), "run"), parts.join(", "))
}

impl Group {
    fn word(&self) -> &'static str {
        worst(self.rows.iter()).verdict().word()
    }

    fn note(&self) -> Option<String> {
        let (count, names) = (counted(self.vanished.len(), "run"), self.vanished.join(", "));
        (!self.vanished.is_empty()).then(|| format!("This gate lacks {count} of the baseline: {names}"))
    }

    fn headline(&self) -> String {
        format!("{}: {}", self.title, tally(self.rows.iter()))
    }
}

impl Index {
    fn rows(&self) -> impl Iterator<Item = &Row> + Clone {
        self.groups.iter().flat_map(|group| &group.rows)
    }

    fn has_headings(&self) -> bool {
        self.groups.len() > 1
    }

    pub fn outcome(&self) -> Outcome {
        worst(self.rows())
    }

    fn word(&self) -> &'static str {
        self.outcome().verdict().word()
    }

    /// A line for each run, for the terminal.
    pub fn lines(&self) -> String {
        let mut text = String::new();
        for group in &self.groups {
            if self.has_headings() {
                text += &format!("\n{}  {}\n", group.word(), terminal(&group.headline()));
            }
            text.extend(group.rows.iter().map(Row::lines));
        }
        text
    }

    pub fn conclusion(&self, folder: &Path) -> String {
        let path = |file| terminal(&folder.join(file).display().to_string());
        let (word, tally) = (self.word(), tally(self.rows()));
        let notes = self.groups.iter().filter_map(Group::note);
        let notes: String = notes.map(|note| format!("note: {}\n", terminal(&note))).collect();
        format!("\n{notes}{word}  {tally}\n  summary  {}\n  index    {}\n", path("summary.md"), path(PAGE))
    }

    fn html(&self, folder: &Path) -> String {
        let mut body =
            format!("<main>\n<header><h1>{} {}</h1></header>\n", badge(self.word()), tally(self.rows()));
        for group in &self.groups {
            if self.has_headings() {
                body += &format!("<h2>{} {}</h2>\n", badge(group.word()), markup(&group.headline()));
            }
            body.extend(group.note().map(|note| format!("<p>{}</p>\n", markup(&note))));
            body += "<table class=\"runs\"><thead><tr><th>state</th><th>run</th><th>outcome</th></tr></thead>\n<tbody>\n";
            body.extend(group.rows.iter().map(|row| row.html(folder)));
            body += "</tbody></table>\n";
        }
        html::document(&format!("{} · parity runs", self.word()), &(body + "</main>\n"))
    }

    fn markdown(&self) -> String {
        let mut text = format!("## parity: {}\n\n{}\n", self.word(), tally(self.rows()));
        for group in &self.groups {
            if self.has_headings() {
                text += &format!("\n## {}: {}\n", group.word(), markdown(&group.headline()));
            }
            text.extend(group.note().map(|note| format!("\n{}\n", markdown(&note))));
            text += "\n| run | verdict | outcome |\n|---|---|---|\n";
            for row in &group.rows {
                let (name, headline) = (markdown(&row.name), markdown(&row.headline));
                text += &format!("| {name} | {} | {headline} |\n", row.outcome.word());
            }
            for row in group.rows.iter().filter(|row| !row.findings.is_empty() || !row.changes.is_empty()) {
                text += &format!("\n### {}\n\n{}", markdown(&row.name), row.findings);
                text.extend((!row.changes.is_empty()).then(|| markdown_block(&row.changes.join("\n"))));
            }
        }
        text
    }

    /// Each run's stages, and one test for the gate's own view of it.
    fn junit(&self) -> String {
        let mut suites = Vec::new();
        for group in &self.groups {
            let first = suites.len();
            for row in &group.rows {
                suites.extend(row.suites.iter().cloned());
                suites.push(junit::outcome_suite(&row.name, "gate", row.outcome, &row.headline));
            }
            if self.has_headings() {
                suites[first..].iter_mut().for_each(|suite| junit::prefix(suite, &group.title));
            }
        }
        junit::document(suites)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join(PAGE), self.html(folder))?;
        files::write(&folder.join("junit.xml"), self.junit())?;
        files::write(&folder.join("summary.md"), self.markdown())
    }
}
