//! mlx-lm, on the checkpoint itself or on a folder that `mlx_lm.convert` made of it.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::advice::{Advice, shapes_in};
use super::child::{Adapter, Child};
use super::live::LiveChild;
use super::weights::{FileKind, Shipped};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::files::folders;
use crate::formats::{dump, safetensors};
use crate::plan::provenance::{Inputs, Provenance};
use crate::plan::request::Request;
use crate::plan::weights::WeightFile;
use crate::plan::{Event, Events, TracedCases};
use crate::ports::live::{Live, StepPort};
use crate::ports::trace::{self, Trace};
use crate::ports::{Candidate, Guide, Heading, Job, Runtime, Started};
use crate::tensor::{DType, Tensor};

const ADAPTER: Adapter = Adapter { name: "mlx-lm", title: "mlx-lm", package: "parity_mlx_lm" };
pub const RUNTIME: Runtime = Runtime { name: ADAPTER.name, read };

const CASE: &str = "custom";
const NEW_TOKENS: usize = 4;
/// Longer than a twin's windows, under any tokenizer.
const DEFAULT_PROMPT: &str = "The ferry leaves at 7:40 and takes 55 minutes, unless fog keeps it in the harbour. Mara has \
    two crates of lemons, a borrowed bicycle and an appointment at nine with a notary who never waits. Should \
    she take the long road over the bridge instead, and what must she tell her uncle if she is late?";

struct MlxLm {
    checkpoint: Checkpoint,
    converted: Option<Shipped>,
    dtype: Option<DType>,
    request: Request,
    advice: OnceCell<Advice>,
}

/// `parity_mlx_lm/run.py` explains the fields.
#[derive(Serialize)]
struct MlxLmJob<'a> {
    folder: &'a Path,
    dtype: Option<DType>,
    parameters: Vec<&'a String>,
    inputs: PathBuf,
    new_tokens: usize,
    out: PathBuf,
    result: PathBuf,
}

fn converted_folder(path: &Path) -> Result<Shipped> {
    let shipped = Shipped::whole(path)?;
    if shipped.kind != FileKind::Safetensors || !path.join("config.json").exists() {
        refuse!(
            "{} is not a folder that mlx_lm.convert wrote. Name the one that has config.json and the weights.",
            path.display()
        );
    }
    Ok(shipped)
}

fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    super::refuse_engine_flags(ADAPTER.name, job)?;
    if job.map.is_some() {
        refuse!("--port mlx-lm works out its names itself. Leave out --map.");
    }
    if job.request.as_ref().is_some_and(|request| request.files().next().is_some()) {
        refuse!("mlx-lm reads only text. Leave out --image and --video, or judge mlx-vlm with --port mlx.");
    }
    let converted = job.adapter.artifact.as_deref().map(converted_folder).transpose()?;
    let asked =
        job.request.clone().unwrap_or_else(|| Request::user_turn(Vec::new(), None, DEFAULT_PROMPT, 0));
    let request = Request { max_new_tokens: job.max_new_tokens.unwrap_or(NEW_TOKENS), ..asked };
    let checkpoint = (job.open_checkpoint)()?;
    checkpoint.shards()?;
    // A converted folder runs in its own dtype, as it does for its users.
    let dtype = job.dtype.or(converted.is_none().then_some(DType::F32));
    Ok(Box::new(MlxLm { checkpoint, converted, dtype, request, advice: OnceCell::new() }))
}

impl MlxLm {
    fn job<'a>(&'a self, child: &Child, checkpoint: &'a Path, scratch: &Path) -> Result<MlxLmJob<'a>> {
        let (advice, inputs) = (self.advice.get_or_init(Advice::default), scratch.join("inputs.safetensors"));
        safetensors::write(&inputs, &advice.inputs)?;
        Ok(MlxLmJob {
            folder: self.converted.as_ref().map_or(checkpoint, |converted| &converted.paths[0]),
            dtype: self.dtype,
            parameters: advice.parameters.values().collect(),
            inputs,
            new_tokens: self.request.max_new_tokens,
            out: child.trace(0),
            result: child.result(),
        })
    }

    fn loaded_weights(&self, events: &dyn Events) -> Result<Option<Vec<(String, Tensor)>>> {
        let advice = self.advice.get_or_init(Advice::default);
        let mut weights = self.weights(events)?.map(WeightFile::tensors).transpose()?;
        weights.iter_mut().for_each(|all| advice.keep_loaded(all));
        Ok(weights)
    }
}

impl Candidate for MlxLm {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn heading(&self) -> Heading {
        let dtype = self.dtype.unwrap_or(DType::F32);
        let subject = match &self.converted {
            Some(converted) => format!("{} on mlx-lm", converted.paths[0].display()),
            None => format!("mlx-lm in {dtype}"),
        };
        let family = self.checkpoint.model_type().unwrap_or_default();
        Heading { family, dtype, subject, short_name: ADAPTER.name.into() }
    }

    fn weights(&self, events: &dyn Events) -> Result<Option<&WeightFile>> {
        self.converted.as_ref().map(|converted| converted.read(&self.checkpoint, events)).transpose()
    }

    fn first_case(&self) -> &str {
        CASE
    }

    fn consult(&self, guide: &dyn Guide) -> Result<()> {
        let parameters = guide.parameters(shapes_in(&self.checkpoint)?)?;
        let mut inputs = guide.inputs(&self.request)?;
        inputs.retain(|(name, _)| name == "input_ids");
        self.advice.get_or_init(|| Advice { parameters, inputs });
        Ok(())
    }

    fn start<'s>(&'s self, events: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        let (child, copy, scratch) =
            (Child::new(&ADAPTER)?, self.checkpoint.clean_copy()?, folders::scratch()?);
        let job = self.job(&child, copy.path(), scratch.path())?;
        let dtype = child.run(&job, events)?;

        let trace = Trace::read(&job.out, None)?;
        let weights = self.loaded_weights(events)?;
        events.send(Event::Provenance(Provenance::Inputs(Inputs::Trace {
            trace: trace.digest.clone(),
            weights: weights.as_deref().map(dump::digest_of),
            request: Some(self.request.digest()),
        })));
        let cases = vec![trace.into_case(CASE, dtype, Some(self.request.clone()))?];
        Ok(trace::replay(TracedCases { cases: cases.into(), weights: weights.map(Into::into) }))
    }

    fn live<'s>(&'s self, events: &'s dyn Events) -> Result<Live<'s>> {
        let (child, copy, scratch) =
            (Child::new(&ADAPTER)?, self.checkpoint.clean_copy()?, folders::scratch()?);
        let job = serde_json::json!(self.job(&child, copy.path(), scratch.path())?);
        let (child, weights) =
            (LiveChild::start(child, &job, None, vec![copy, scratch])?, self.loaded_weights(events)?);
        let digest = weights.as_deref().map(dump::digest_of);
        Ok(Live::Steps(Box::new(StepPort { child, map: None, weights, digest })))
    }
}
