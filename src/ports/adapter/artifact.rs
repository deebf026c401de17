//! A runtime that runs a file which was converted from the checkpoint, and leaves a trace.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Options;
use super::advice::{Advice, shapes_in};
use super::child::{Adapter, Child, ChildRequest};
use super::live::LiveChild;
use super::weights::{FileKind, Shipped};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::{digest, folders};
use crate::formats::safetensors;
use crate::host;
use crate::plan::provenance::{Inputs, Provenance};
use crate::plan::request::Request;
use crate::plan::weights::WeightFile;
use crate::plan::{Event, Events, TracedCases};
use crate::ports::live::{Live, StepPort};
use crate::ports::trace::{self, Trace};
use crate::ports::{Candidate, Guide, Heading, Job, Started};
use crate::tensor::{DType, Tensor};

const CASE: &str = "custom";
/// The outputs alone, where reading the layers has changed them.
const UNWATCHED: &str = "unwatched";
/// A batch of unequal lengths, which an adapter adds where the inputs are parity's choice.
const PADDED: &str = "padded";
const NEW_TOKENS: usize = 4;
/// The limits on a mean over rows are tighter the more rows there are.
const DEFAULT_PROMPT: &str = "A baker sells 12 loaves on Monday and twice as many on Tuesday. On Wednesday it rains, \
    so she closes early, walks home along the river, and writes a long letter to her brother in Lyon about \
    flour prices, a broken oven and the neighbour's cat. How many loaves has she sold, and what should he reply?";
/// The output head's weight, whatever the model calls it and even where the checkpoint ties it.
const HEAD: &str = "lm_head.weight";

pub struct FileRuntime {
    pub adapter: Adapter,
    pub kind: FileKind,
    /// As in "a GGUF file".
    pub takes: &'static str,
    /// Whether it makes its own inputs from the request. Otherwise it is given the processor's.
    pub has_tokenizer: bool,
}

struct Artifact {
    runtime: &'static FileRuntime,
    options: Options,
    shipped: Shipped,
    checkpoint: Checkpoint,
    request: Request,
    chooses_inputs: bool,
    advice: OnceCell<Advice>,
}

/// `parity_child/job.py` explains the fields.
#[derive(Serialize)]
struct ArtifactJob<'a> {
    artifact: &'a Path,
    checkpoint: &'a Path,
    listing: PathBuf,
    parameters: &'a BTreeMap<String, String>,
    inputs: PathBuf,
    request: ChildRequest,
    options: RunOptions<'a>,
    threads: usize,
    cache: PathBuf,
    scratch: &'a Path,
    map: PathBuf,
    unwatched: PathBuf,
    result: PathBuf,
}

#[derive(Serialize)]
struct RunOptions<'a> {
    #[serde(flatten)]
    flags: &'a Options,
    /// Where a padded batch's trace goes, if one is wanted.
    padded: Option<PathBuf>,
    /// The artifact, and the other parts of its export.
    files: &'a [PathBuf],
}

pub fn read(runtime: &'static FileRuntime, job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    let (name, options) = (runtime.adapter.name, job.adapter);
    super::refuse_engine_flags(name, job)?;
    if job.dtype.is_some() || job.map.is_some() {
        refuse!(
            "--port {name} works out its names and precision from the file. Leave out --dtype and --map."
        );
    }
    let Some(path) = &options.artifact else {
        refuse!("--port {name} runs {}. Name it with --artifact.", runtime.takes);
    };
    let mut shipped = Shipped::to_run(path, runtime.kind)?;
    shipped.paths.extend(options.mmproj.clone());
    for path in &shipped.paths {
        if FileKind::of(path)? != runtime.kind {
            refuse!(
                "{} is not {}, which --port {name} runs. Choose another --port.",
                path.display(),
                runtime.takes
            );
        }
    }
    let asked =
        job.request.clone().unwrap_or_else(|| Request::user_turn(Vec::new(), None, DEFAULT_PROMPT, 0));
    let request = Request { max_new_tokens: job.max_new_tokens.unwrap_or(NEW_TOKENS), ..asked };
    request.files().try_for_each(job.check_picture)?;
    let checkpoint = (job.open_checkpoint)()?;
    checkpoint.shards()?;
    let (options, advice) = (options.clone(), OnceCell::new());
    let chooses_inputs = job.request.is_none();
    Ok(Box::new(Artifact { runtime, options, shipped, checkpoint, request, chooses_inputs, advice }))
}

impl Artifact {
    fn job<'a>(&'a self, child: &Child, checkpoint: &'a Path, scratch: &'a Path) -> Result<ArtifactJob<'a>> {
        let advice = self.advice.get_or_init(Advice::default);
        let inputs = scratch.join("inputs.safetensors");
        safetensors::write(&inputs, &advice.inputs)?;
        Ok(ArtifactJob {
            artifact: &self.shipped.paths[0],
            checkpoint,
            listing: self.shipped.listing(),
            parameters: &advice.parameters,
            inputs,
            request: child.request(0, &self.request, &[])?,
            options: RunOptions {
                flags: &self.options,
                files: &self.shipped.paths,
                padded: self.chooses_inputs.then(|| child.trace(2)),
            },
            threads: host::threads(),
            cache: folders::cache(),
            scratch,
            map: scratch.join("map.toml"),
            unwatched: child.trace(1),
            result: child.result(),
        })
    }

    fn loaded_weights(&self, events: &dyn Events) -> Result<Vec<(String, Tensor)>> {
        let mut weights = self.shipped.read(&self.checkpoint, events)?.tensors()?;
        self.advice.get_or_init(Advice::default).keep_loaded(&mut weights);
        Ok(weights)
    }

    fn digest(&self) -> Result<String> {
        Ok(self.shipped.paths.iter().map(|path| digest::of_file(path)).collect::<Result<Vec<_>>>()?.join(" "))
    }
}

impl Candidate for Artifact {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn heading(&self) -> Heading {
        let Adapter { name, title, .. } = self.runtime.adapter;
        Heading {
            family: self.checkpoint.model_type().unwrap_or_default(),
            dtype: DType::F32,
            subject: format!("{} on {title}", self.shipped.paths[0].display()),
            short_name: name.into(),
        }
    }

    fn weights(&self, events: &dyn Events) -> Result<Option<&WeightFile>> {
        self.shipped.read(&self.checkpoint, events).map(Some)
    }

    fn first_case(&self) -> &str {
        CASE
    }

    fn consult(&self, guide: &dyn Guide) -> Result<()> {
        let mut shapes = shapes_in(&self.checkpoint)?;
        shapes.push((HEAD.to_owned(), None));
        let inputs = match (!self.runtime.has_tokenizer).then(|| guide.inputs(&self.request)) {
            // The model takes no text, so the adapter draws its inputs.
            Some(Err(Error::Input(_))) if self.chooses_inputs => Vec::new(),
            inputs => inputs.transpose()?.unwrap_or_default(),
        };
        let parameters = guide.parameters(shapes)?;
        self.advice.get_or_init(|| Advice { parameters, inputs });
        Ok(())
    }

    fn start<'s>(&'s self, events: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        let advice = self.advice.get_or_init(Advice::default);
        let (child, copy, scratch) =
            (Child::new(&self.runtime.adapter)?, self.checkpoint.clean_copy()?, folders::scratch()?);
        let weights = self.loaded_weights(events)?;
        let job = self.job(&child, copy.path(), scratch.path())?;
        let dtype = child.run(&job, events)?;

        let trace = Trace::read(&child.trace(0), Some(&job.map))?;
        events.send(Event::Provenance(Provenance::Inputs(Inputs::Trace {
            trace: trace.digest.clone(),
            weights: Some(self.digest()?),
            request: Some(self.request.digest()),
        })));
        let request = (self.runtime.has_tokenizer || !advice.inputs.is_empty()).then(|| self.request.clone());
        let mut cases = vec![trace.into_case(CASE, dtype, request.clone())?];
        if job.unwatched.exists() {
            let trace = Trace::read(&job.unwatched, Some(&job.map))?;
            cases.push(trace.into_case(UNWATCHED, dtype, request)?);
        }
        if let Some(padded) = job.options.padded.filter(|path| path.exists()) {
            cases.push(Trace::read(&padded, Some(&job.map))?.into_case(PADDED, dtype, None)?);
        }
        Ok(trace::replay(TracedCases { cases: cases.into(), weights: Some(weights.into()) }))
    }

    fn live<'s>(&'s self, events: &'s dyn Events) -> Result<Live<'s>> {
        let (child, copy, scratch) =
            (Child::new(&self.runtime.adapter)?, self.checkpoint.clean_copy()?, folders::scratch()?);
        let weights = Some(self.loaded_weights(events)?);
        let job = serde_json::json!(self.job(&child, copy.path(), scratch.path())?);
        let child = LiveChild::start(child, &job, None, vec![copy, scratch])?;
        Ok(Live::Steps(Box::new(StepPort { child, map: None, weights, digest: Some(self.digest()?) })))
    }
}
