//! `parity.toml`: the gate's matrix, and the breaches that are known.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;

use crate::error::{Error, Result, refuse};
use crate::files::{digest, text};
use crate::plan::{KnownBreach, Sources};

const SCHEMA: u32 = 1;
const MOST_RUNS: usize = 10_000;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    schema: Option<u64>,
    lock: Option<String>,
    run: Vec<Matrix>,
    pub known_breach: Vec<KnownBreach>,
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
    references: Vec<String>,
    dtypes: Vec<String>,
    traces: Vec<String>,
    cases: Vec<String>,
    images: Vec<String>,
    audio: Option<String>,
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
    partial: bool,
    artifact: Option<String>,
    inputs: Option<String>,
    entry: Option<String>,
    iree_flags: Vec<String>,
    keep_graphs: bool,
    mmproj: Option<String>,
    cache_type: Option<String>,
    flash_attn: Option<String>,
    calibrated: bool,
    fast: bool,
    oracle_device: Option<String>,
    ray: Option<String>,
    no_below_floor: bool,
    no_diagnosis: bool,
    reproducer_weights: bool,
    diagnosis_seconds: Option<u64>,
    url: Option<String>,
    served_model: Option<String>,
    token_budget: Option<u64>,
    request_seconds: Option<u64>,
    port_python: Option<String>,
    without: Vec<String>,
    max_tokens: Option<u64>,
    step_seconds: Option<u64>,
    /// Makes it a hunt, as either of the next two does.
    hunt: bool,
    seconds: Option<u64>,
    max_inputs: Option<u64>,
    seed: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Job {
    pub name: String,
    /// `run` or `hunt`, then its flags.
    pub words: Vec<String>,
    pub known: Vec<KnownBreach>,
    /// Its `files` are left to be hashed when the run begins.
    pub sources: Sources,
    /// The other files that it reads, each by the name that `parity.toml` gives it.
    pub files: Vec<(String, PathBuf)>,
}

/// One value on one axis of a matrix.
#[derive(Default)]
struct Choice {
    /// Its part of the run's name.
    name: String,
    flag: String,
    sources: Sources,
}

impl Job {
    fn with(&self, choice: &Choice) -> Self {
        let mut job = self.clone();
        job.add_to_name(&choice.name);
        job.words.push(choice.flag.clone());
        job.sources.model = job.sources.model.or(choice.sources.model.clone());
        job.sources.trace = job.sources.trace.or(choice.sources.trace.clone());
        job
    }

    fn add_to_name(&mut self, part: &str) {
        let separator = if self.name.is_empty() { "" } else { "-" };
        self.name = format!("{}{separator}{part}", self.name);
    }
}

/// A name or a path, the same however it was typed.
fn tidy(written: &str) -> String {
    written.trim().nfc().collect()
}

/// As `tidy`, and with no `./` or final `/`.
fn tidy_path(written: &str) -> String {
    let parts = Path::new(written.trim()).components().filter(|part| *part != Component::CurDir);
    tidy(&parts.collect::<PathBuf>().to_string_lossy())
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
            ("audio", self.audio.iter().map(path).collect()),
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
            ("artifact", self.artifact.iter().map(path).collect()),
            ("inputs", self.inputs.iter().map(path).collect()),
            ("entry", self.entry.iter().map(word).collect()),
            ("iree-flag", self.iree_flags.iter().map(word).collect()),
            ("mmproj", self.mmproj.iter().map(path).collect()),
            ("cache-type", self.cache_type.iter().map(word).collect()),
            ("flash-attn", self.flash_attn.iter().map(word).collect()),
            ("oracle-device", self.oracle_device.iter().map(word).collect()),
            ("ray", self.ray.iter().map(word).collect()),
            ("diagnosis-seconds", self.diagnosis_seconds.iter().map(u64::to_string).collect()),
            ("url", self.url.iter().map(word).collect()),
            ("served-model", self.served_model.iter().map(word).collect()),
            ("token-budget", self.token_budget.iter().map(u64::to_string).collect()),
            ("request-seconds", self.request_seconds.iter().map(u64::to_string).collect()),
            ("port-python", self.port_python.iter().map(path).collect()),
            ("without", self.without.iter().map(word).collect()),
            ("max-tokens", self.max_tokens.iter().map(u64::to_string).collect()),
            ("step-seconds", self.step_seconds.iter().map(u64::to_string).collect()),
            ("seconds", self.seconds.iter().map(u64::to_string).collect()),
            ("max-inputs", self.max_inputs.iter().map(u64::to_string).collect()),
            ("seed", self.seed.iter().map(u64::to_string).collect()),
        ];
        let switches = [
            ("--golden", self.golden),
            ("--trust-remote-code", self.trust_remote_code),
            ("--require-coverage", self.require_coverage),
            ("--partial", self.partial),
            ("--calibrated", self.calibrated),
            ("--keep-graphs", self.keep_graphs),
            ("--fast", self.fast),
            ("--no-below-floor", self.no_below_floor),
            ("--no-diagnosis", self.no_diagnosis),
            ("--reproducer-weights", self.reproducer_weights),
        ];
        let valued = flags
            .into_iter()
            .flat_map(|(flag, values)| values.into_iter().map(move |value| format!("--{flag}={value}")));
        valued
            .chain(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(switch, _)| switch.to_owned()))
            .collect()
    }

    fn axes(&self, base: &Path) -> [Vec<Choice>; 3] {
        let family = |name: &String| Choice {
            name: tidy(name),
            flag: format!("--family={}", name.trim()),
            ..Choice::default()
        };
        let model = |model: &String| {
            let folder = resolve(base, model);
            let place = if folder.exists() { folder.display().to_string() } else { model.trim().to_owned() };
            let sources = Sources { model: Some(tidy_path(model)), ..Sources::default() };
            Choice { name: last_part(model), flag: format!("--model={place}"), sources }
        };
        let reference = |written: &String| {
            let (file, function) = written.rsplit_once(':').unwrap_or((written, ""));
            let flag = format!("--reference={}:{}", resolve(base, file).display(), function.trim());
            let sources = Sources { model: Some(tidy_path(written)), ..Sources::default() };
            Choice { name: tidy(function), flag, sources }
        };
        let models = self.models.iter().map(model).chain(self.references.iter().map(reference));
        let dtype = |dtype: &String| Choice {
            name: dtype.trim().to_lowercase(),
            flag: format!("--dtype={}", dtype.trim()),
            ..Choice::default()
        };
        let trace = |trace: &String| Choice {
            name: last_part(trace),
            flag: format!("--trace={}", resolve(base, trace).display()),
            sources: Sources { trace: Some(tidy_path(trace)), ..Sources::default() },
        };
        [
            self.families.iter().map(family).chain(models).collect(),
            self.dtypes.iter().map(dtype).collect(),
            self.traces.iter().map(trace).collect(),
        ]
    }

    fn files(&self, base: &Path) -> Vec<(String, PathBuf)> {
        let manifest = self.golden_dir.as_ref().map(|folder| format!("{}/manifest.json", folder.trim()));
        let written = self.images.iter().chain(
            [&self.audio, &self.map, &self.weights, &self.artifact, &self.inputs, &self.mmproj, &manifest]
                .into_iter()
                .flatten(),
        );
        written.map(|file| (tidy_path(file), resolve(base, file))).collect()
    }

    fn jobs(&self, base: &Path) -> Result<Vec<Job>> {
        // Refused first, so that a password in it reaches no file of the gate.
        self.url.as_deref().map(crate::ports::openai::base_url).transpose()?;
        let mut name = self.name.as_deref().map(tidy);
        if self.families.is_empty() && self.models.is_empty() && self.references.is_empty() {
            // A module with its inputs needs no model.
            let Some(module) = self.artifact.as_ref().filter(|_| self.inputs.is_some()) else {
                refuse!("a [[run]] has neither `families` nor `models`. Name at least one, or `references`.");
            };
            name.get_or_insert_with(|| last_part(module));
        }
        let is_hunt = self.hunt || self.seconds.or(self.max_inputs).is_some();
        let mut jobs = vec![Job {
            name: name.unwrap_or_default(),
            words: vec![if is_hunt { "hunt" } else { "run" }.to_owned()],
            files: self.files(base),
            ..Job::default()
        }];
        for choices in self.axes(base).into_iter().filter(|choices| !choices.is_empty()) {
            if jobs.len() * choices.len() > MOST_RUNS {
                refuse!("the matrix has over {MOST_RUNS} runs. Split it.");
            }
            jobs = jobs.iter().flat_map(|job| choices.iter().map(|choice| job.with(choice))).collect();
        }
        let shared_words = self.shared_words(base);
        for job in &mut jobs {
            job.words.extend_from_slice(&shared_words);
            if self.golden {
                job.add_to_name("golden");
            }
            if is_hunt {
                job.add_to_name("hunt");
            }
        }
        Ok(jobs)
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
            if !jobs.iter().any(|job| known.is_of_run(&job.name)) {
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
                self.known_breach.iter().filter(|known| known.is_of_run(&job.name)).cloned().collect();
            // Stopping at a known breach would hide every new one behind it.
            job.words.extend((!job.known.is_empty()).then(|| "--keep-going".to_owned()));
            job.words
                .extend(self.lock.iter().map(|lock| format!("--lock={}", resolve(base, lock).display())));
        }
        Ok(jobs)
    }
}
