//! Takes one architecture after another from its twin to its row. A survey has a lane for each core.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::args::SurveyArgs;
use super::server::{Server, Setback};
use super::worker::{self, Judged, Order};
use crate::commands::gate::config::Job;
use crate::commands::gate::part::run_folder;
use crate::error::{Error, Result};
use crate::files::text::file_name_for;
use crate::host::python;
use crate::plan::{Outcome, Report};
use crate::ports::adapter::twin::{Original, Packages, TwinJob};
use crate::report::index::Row;

/// The survey is in f32, so its twins need not be wide enough for every quantiser.
const WIDTH: usize = 128;
/// Each is longer than a twin's windows and its RoPE switch: one in bytes, the other in any tokens.
const PROMPT_IN_BYTES: &str = "Jack, my boxer, vows: \"47 quiet zebras (plus 9) fed High & Dry?\"";
const PROMPT: &str = "Jack, my boxer, has counted 47 quiet zebras and 9 more behind the old mill. Before noon he must \
    feed them all, mend a gate, answer three letters from Oslo, and decide whether the vet should come on \
    Friday or wait until the new year. What would you do first, and why?";

#[derive(Serialize, Deserialize)]
pub struct Architecture {
    pub model_type: String,
    model_class: String,
    pub kind: String,
}

#[derive(Deserialize)]
pub struct Known {
    /// Its name and version, or its path.
    pub converter: String,
    pub architectures: Vec<Architecture>,
}

/// `parity_survey` answers these.
#[derive(Serialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
enum Request<'a> {
    Architectures,
    Known { port: &'a str, among: &'a [Architecture] },
    Twin(TwinJob<'a>),
    Convert { port: &'a str, model: &'a Path, out: &'a Path },
}

pub struct Lane<'a> {
    args: &'a SurveyArgs,
    maker: Server,
    /// Where the converter has an environment of its own.
    converter: Option<Server>,
    judge: Server,
}

impl<'a> Lane<'a> {
    pub fn new(args: &'a SurveyArgs, packages: &Packages) -> Result<Self> {
        let patience = Duration::from_secs(args.timeout as u64);
        let helper = |python: &Path| {
            let mut command = packages.command(python, "parity_survey");
            command.env("OMP_NUM_THREADS", "1");
            Server::new(command, patience)
        };
        Ok(Self {
            args,
            maker: helper(&python::executable()),
            converter: args.converter_python.as_deref().map(helper),
            judge: Server::new(worker::command(args.baseline.as_deref())?, patience),
        })
    }

    fn converter(&mut self) -> &mut Server {
        self.converter.as_mut().unwrap_or(&mut self.maker)
    }

    /// Those that transformers has.
    pub fn architectures(&mut self) -> Result<Vec<Architecture>> {
        Ok(self.maker.ask(&Request::Architectures)?)
    }

    pub fn known(&mut self, among: &[Architecture]) -> Result<Known> {
        let port = self.args.port.runtime.name;
        Ok(self.converter().ask(&Request::Known { port, among })?)
    }

    fn words(&self, job: &Job, original: &Original, twin: &Path, artifact: &Path) -> Vec<String> {
        let prompt = if original.is_a_model() { PROMPT } else { PROMPT_IN_BYTES };
        let mut words = vec![
            "run".to_owned(),
            format!("--model={}", twin.display()),
            format!("--port={}", self.args.port.runtime.name),
            format!("--artifact={}", artifact.display()),
            format!("--prompt={prompt}"),
            "--max-new-tokens=3".to_owned(),
            format!("--diagnosis-seconds={}", self.args.timeout / 5),
        ];
        words.extend(self.args.port.flags.iter().map(|&flag| flag.to_owned()));
        // Stopping at a known breach would hide every new one behind it.
        words.extend((!job.known.is_empty()).then(|| "--keep-going".to_owned()));
        words
    }

    fn try_row(
        &mut self,
        job: &Job,
        original: &Original,
        files: &Path,
        out: PathBuf,
    ) -> Result<Row, Box<Row>> {
        let ended = |state: &'static str| {
            move |setback| {
                let (outcome, state, why) = match setback {
                    Setback::Unsupported(why) => (Outcome::Refused, "Not supported", why),
                    Setback::Refused(why) => (Outcome::Refused, state, why),
                    Setback::Broken(why) => (Outcome::Broken, state, why),
                };
                Box::new(Row::without_report(&job.name, outcome, format!("{state}: {why}")))
            }
        };
        let (port, twin) = (self.args.port.runtime.name, files.join("twin"));
        let made = fs::create_dir_all(&twin).map_err(|cause| Error::writing(&twin, cause).into());
        made.and_then(|()| self.maker.ask::<()>(&Request::Twin(original.job(WIDTH, self.args.seed, &twin))))
            .map_err(ended("Has no twin"))?;
        let artifact: PathBuf = (self.converter().ask(&Request::Convert { port, model: &twin, out: files }))
            .map_err(ended("Could not be converted"))?;

        let words = self.words(job, original, &twin, &artifact);
        let order = Order { name: job.name.clone(), words, known: job.known.clone(), out };
        let Judged { outcome, headline, has_report } =
            self.judge.ask(&order).map_err(ended("Could not be judged"))?;
        Ok(match Report::read(&order.out) {
            Ok(report) if has_report => Row::of(&job.name, outcome, &report, order.out),
            _ => Row::without_report(&job.name, outcome, format!("Could not be judged: {headline}")),
        })
    }

    /// Whatever goes wrong is the row's outcome. The files of a row that did not pass stay in the
    /// survey's folder, so that its command can be run again.
    pub fn row(&mut self, job: &Job, original: &Original, folder: &Path) -> Row {
        let files = folder.join("models").join(file_name_for(&job.name));
        let row =
            self.try_row(job, original, &files, run_folder(folder, &job.name)).unwrap_or_else(|row| *row);
        if row.outcome == Outcome::Pass {
            let _ = fs::remove_dir_all(&files);
        }
        row
    }
}
