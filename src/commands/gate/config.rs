//! `parity.toml`: the gate's matrix, and the breaches that are known.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;

use crate::error::{Error, Result, refuse};
use crate::files::{digest, text};

const SCHEMA: u32 = 1;
const MOST_RUNS: usize = 10_000;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    schema: Option<u64>,
    lock: Option<String>,
    run: Vec<Matrix>,
    known_breach: Vec<KnownBreach>,
    /// Of what the file says, however it was saved.
    #[serde(skip)]
    pub digest: String,
}

/// Every family or model, in every dtype, for every trace.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Matrix {
    name: Option<String>,
    families: Vec<String>,
    models: Vec<String>,
    dtypes: Vec<String>,
    traces: Vec<String>,
    cases: Vec<String>,
    images: Vec<String>,
    prompt: Option<String>,
    geometry: Option<String>,
    fault: Option<String>,
    port: Option<String>,
    device: Option<String>,
    map: Option<String>,
    weights: Option<String>,
    golden: bool,
    golden_dir: Option<String>,
    max_new_tokens: Option<u64>,
    atol: Option<f64>,
    rtol: Option<f64>,
    trust_remote_code: bool,
    require_coverage: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownBreach {
    run: String,
    case: Option<String>,
    pub stage: String,
    pub reason: String,
}

pub struct Job {
    pub name: String,
    /// `run`, then its flags.
    pub words: Vec<String>,
    pub known: Vec<KnownBreach>,
}

fn fits(pattern: &str, name: &str) -> bool {
    text::wildcard_matches(&pattern.trim().nfc().collect::<String>(), &name.nfc().collect::<String>())
        .is_some()
}

impl KnownBreach {
    pub fn covers(&self, case: &str, stage: &str) -> bool {
        fits(&self.stage, stage) && self.case.as_ref().is_none_or(|own| fits(own, case))
    }
}

/// The path as written or, failing that, with its accents stored the other way.
fn resolve(base: &Path, written: &str) -> PathBuf {
    let written = written.trim();
    let forms =
        [written.to_owned(), written.nfc().collect(), written.nfd().collect()].map(|form| base.join(form));
    forms.iter().find(|path| path.exists()).unwrap_or(&forms[0]).clone()
}

fn last_part(path: &str) -> String {
    Path::new(path.trim()).file_name().map_or(path.into(), |name| name.to_string_lossy()).nfc().collect()
}

impl Matrix {
    fn shared_words(&self, base: &Path) -> Vec<String> {
        let path = |written: &String| resolve(base, written).display().to_string();
        let word = |text: &String| text.trim().to_owned();
        let flags = [
            ("case", self.cases.iter().map(word).collect::<Vec<_>>()),
            ("image", self.images.iter().map(path).collect()),
            ("prompt", self.prompt.iter().cloned().collect()),
            ("geometry", self.geometry.iter().map(word).collect()),
            ("fault", self.fault.iter().map(word).collect()),
            ("port", self.port.iter().map(word).collect()),
            ("device", self.device.iter().map(word).collect()),
            ("map", self.map.iter().map(path).collect()),
            ("weights", self.weights.iter().map(path).collect()),
            ("golden-dir", self.golden_dir.iter().map(path).collect()),
            ("max-new-tokens", self.max_new_tokens.iter().map(u64::to_string).collect()),
            ("atol", self.atol.iter().map(f64::to_string).collect()),
            ("rtol", self.rtol.iter().map(f64::to_string).collect()),
        ];
        let switches = [
            ("--golden", self.golden),
            ("--trust-remote-code", self.trust_remote_code),
            ("--require-coverage", self.require_coverage),
        ];
        let valued = flags
            .into_iter()
            .flat_map(|(flag, values)| values.into_iter().map(move |value| format!("--{flag}={value}")));
        valued
            .chain(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(switch, _)| switch.to_owned()))
            .collect()
    }

    fn jobs(&self, base: &Path) -> Result<Vec<Job>> {
        // Each choice is a part of the run's name, and a flag.
        let families =
            self.families.iter().map(|name| (name.trim().to_owned(), format!("--family={}", name.trim())));
        let models = self.models.iter().map(|model| {
            let folder = resolve(base, model);
            (
                last_part(model),
                format!(
                    "--model={}",
                    if folder.exists() { folder.display().to_string() } else { model.trim().to_owned() }
                ),
            )
        });
        let subjects: Vec<_> = families.chain(models).collect();
        if subjects.is_empty() {
            refuse!("a [[run]] has neither `families` nor `models`. Name at least one.");
        }
        let dtypes = self
            .dtypes
            .iter()
            .map(|dtype| (dtype.trim().to_lowercase(), format!("--dtype={}", dtype.trim())))
            .collect();
        let traces = self
            .traces
            .iter()
            .map(|trace| (last_part(trace), format!("--trace={}", resolve(base, trace).display())))
            .collect();

        let mut jobs = vec![(
            Vec::from_iter(self.name.iter().map(|name| name.trim().nfc().collect::<String>())),
            vec!["run".to_owned()],
        )];
        for choices in [subjects, dtypes, traces].into_iter().filter(|choices| !choices.is_empty()) {
            if jobs.len() * choices.len() > MOST_RUNS {
                refuse!("the matrix has over {MOST_RUNS} runs. Split it.");
            }
            let extend = |(names, words): &(Vec<String>, Vec<String>), (name, word): &(String, String)| {
                (
                    [&names[..], std::slice::from_ref(name)].concat(),
                    [&words[..], std::slice::from_ref(word)].concat(),
                )
            };
            jobs =
                jobs.iter().flat_map(|job| choices.iter().map(move |choice| extend(job, choice))).collect();
        }
        let job = |(mut names, words): (Vec<String>, Vec<String>)| {
            names.extend(self.golden.then(|| "golden".to_owned()));
            Job { name: names.join("-"), words: [words, self.shared_words(base)].concat(), known: Vec::new() }
        };
        Ok(jobs.into_iter().map(job).collect())
    }
}

impl Config {
    pub fn parse(source: &str) -> Result<Self> {
        // A later schema may have keys that this one lacks, and "upgrade" is the better answer.
        let table: toml::Table = text::parse_toml(source)?;
        text::check_schema(
            table.get("schema").map_or(Some(1), |schema| schema.as_integer().map(i64::unsigned_abs)),
            SCHEMA,
        )?;
        let config: Self = text::parse_toml(source)?;
        Ok(Self { digest: digest::of(format!("{config:?}")), ..config })
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?).map_err(|error| error.about(path.display()))
    }

    /// `base` is the folder that the file's paths count from.
    pub fn jobs(&self, base: &Path) -> Result<Vec<Job>> {
        let mut jobs: Vec<Job> = self
            .run
            .iter()
            .map(|matrix| matrix.jobs(base))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        if jobs.is_empty() {
            refuse!("there is no [[run]], so the gate would check nothing. Add one.");
        }
        let mut names = HashSet::new();
        if let Some(job) = jobs.iter().find(|job| !names.insert(&job.name)) {
            refuse!("two runs are both called {}. Give one [[run]] a `name`.", job.name);
        }
        for known in &self.known_breach {
            if known.reason.trim().is_empty() {
                refuse!("the known breach at {} has no reason. Say why it is accepted.", known.stage);
            }
            if !jobs.iter().any(|job| fits(&known.run, &job.name)) {
                return Err(Error::unknown(
                    "run",
                    &known.run,
                    &jobs.iter().map(|job| &job.name).collect::<Vec<_>>(),
                )
                .about("[[known_breach]]"));
            }
        }
        for job in &mut jobs {
            job.known =
                self.known_breach.iter().filter(|known| fits(&known.run, &job.name)).cloned().collect();
            // Stopping at a known breach would hide every new one behind it.
            job.words.extend((!job.known.is_empty()).then(|| "--keep-going".to_owned()));
            job.words
                .extend(self.lock.iter().map(|lock| format!("--lock={}", resolve(base, lock).display())));
        }
        Ok(jobs)
    }
}
