//! Any server with OpenAI's API, seen from outside. `python/adapters/parity_openai` speaks to it, in a
//! child process, so that the key never enters this one's reports.

mod url;

use std::fs;

use clap::Args;
use include_dir::{Dir, include_dir};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Candidate, Job, Runtime};
use crate::error::{Error, Result, refuse};
use crate::files::{self, folders};
use crate::host::python;
use crate::limits;
use crate::plan::served::{Abilities, Prompt, Question, Reply, ServedModel};

static PACKAGES: [(&str, Dir<'_>); 2] = [
    ("parity_openai", include_dir!("$CARGO_MANIFEST_DIR/python/adapters/parity_openai")),
    ("parity_child", include_dir!("$CARGO_MANIFEST_DIR/python/adapters/parity_child")),
];
const START: &str =
    "import sys; sys.path.append(sys.argv[1]); import parity_openai; parity_openai.main(sys.argv[2])";
const USUAL_SECONDS: u32 = 120;

pub const RUNTIME: Runtime = Runtime { name: "openai", read };

/// The other runtimes are given their inputs, and `parity run` chooses a server's as it goes.
fn read(_: &Job<'_>) -> Result<Box<dyn Candidate>> {
    refuse!("a server shows no tensors. Judge it with `parity run --port openai`.")
}

#[derive(Args, Clone, Debug, Default)]
#[group(id = "openai")]
pub struct Options {
    /// A server with OpenAI's API, such as http://127.0.0.1:8080/v1; its key is PARITY_API_KEY or OPENAI_API_KEY
    #[arg(long, value_name = "URL")]
    pub url: Option<String>,
    /// The model's name on that server [default: its only one, or the checkpoint's]
    #[arg(long, requires = "url", value_name = "NAME")]
    pub served_model: Option<String>,
    /// Stop sampling a server once about this many tokens are judged [default: 8192]
    #[arg(long, requires = "url", value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub token_budget: Option<u32>,
    /// How long a server may take over one request, or three times that over several at once [default: 120]
    #[arg(long, requires = "url", value_parser = clap::value_parser!(u32).range(1..=86_400), value_name = "N")]
    pub request_seconds: Option<u32>,
}

impl Options {
    pub fn check(&self, runtime: &Runtime) -> Result<()> {
        if self.url.is_some() && runtime.name != RUNTIME.name {
            refuse!("--url is for --port openai. Give that, or leave it out.");
        }
        Ok(())
    }
}

pub use url::base_url;

#[derive(Serialize)]
#[serde(tag = "type")]
enum Task<'a> {
    ListModels { name: &'a str, is_stated: bool },
    TryRoutes { model: &'a ServedModel, prompts: &'a [Prompt] },
    Ask { abilities: &'a Abilities, questions: &'a [Question], is_together: bool },
}

#[derive(Serialize)]
struct ChildJob<'a> {
    url: &'a str,
    seconds: u32,
    reply_bytes: usize,
    task: Task<'a>,
}

#[derive(Deserialize)]
pub struct Refusal {
    status: u16,
    /// It starts with the route.
    pub reason: String,
}

impl Refusal {
    /// As when a prompt is too long, where any other is the server's own failure.
    pub fn is_of_the_input(&self) -> bool {
        [400, 413, 422].contains(&self.status)
    }
}

#[derive(Deserialize)]
pub struct Answers {
    pub replies: Vec<Reply>,
    /// There are no replies then.
    pub refusal: Option<Refusal>,
}

pub struct Server {
    pub url: String,
    seconds: u32,
    stated_name: Option<String>,
    sources: TempDir,
}

impl Server {
    pub fn new(options: &Options) -> Result<Self> {
        let Some(url) = &options.url else {
            refuse!(
                "--port openai asks a running server. Give its address, as in --url http://127.0.0.1:8080/v1."
            );
        };
        let (url, sources) = (base_url(url)?, folders::scratch()?);
        for (name, package) in &PACKAGES {
            let folder = sources.path().join(name);
            let written = fs::create_dir(&folder).and_then(|()| package.extract(&folder));
            written.map_err(|cause| Error::writing(&folder, cause))?;
        }
        let seconds = options.request_seconds.unwrap_or(USUAL_SECONDS);
        Ok(Self { url, seconds, stated_name: options.served_model.clone(), sources })
    }

    fn call<T: DeserializeOwned>(&self, task: Task<'_>) -> Result<T> {
        let (root, file) = (self.sources.path(), self.sources.path().join("job.json"));
        let job = ChildJob { url: &self.url, seconds: self.seconds, reply_bytes: limits::REPLY_BYTES, task };
        files::write_json(&file, &job)?;
        let arguments = [&*root.to_string_lossy(), &file.to_string_lossy()];
        serde_json::from_str(&python::run_script(&python::executable(), START, &arguments)?)
            .map_err(|cause| Error::Environment(format!("the client's answer is malformed: {cause}")))
    }

    /// `label` is the checkpoint's, which tells the model from others that the server has.
    pub fn model(&self, label: &str) -> Result<ServedModel> {
        let stated = self.stated_name.as_deref();
        self.call(Task::ListModels { name: stated.unwrap_or(label), is_stated: stated.is_some() })
    }

    pub fn abilities(&self, model: &ServedModel, prompts: &[Prompt]) -> Result<Abilities> {
        self.call(Task::TryRoutes { model, prompts })
    }

    pub fn ask(&self, abilities: &Abilities, questions: &[Question], is_together: bool) -> Result<Answers> {
        self.call(Task::Ask { abilities, questions, is_together })
    }
}
