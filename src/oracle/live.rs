//! The live oracle, as the judge's reference.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Interpreter;
use super::endpoint::{Endpoint, Tensors};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::host::stopwatch::Work;
use crate::judge::{Expectations, Expected, Inquiry, Noise, Outline, Pair, Reference};
use crate::request::Request;
use crate::tensor::{DType, Tensor};

/// Which passes run besides the truth and the baseline.
#[derive(Clone, Copy, Debug, Default)]
pub struct Passes {
    pub chained: bool,
    /// The chained run in the truth's precision, to show whether a fixed gate can be met at all.
    pub chained_truth: bool,
    /// The chained run on the checkpoint's own weights, where the port's lie over them.
    pub unquantised: bool,
}

impl Passes {
    fn names(self) -> Vec<&'static str> {
        let all = [
            ("chained", self.chained),
            ("chained_truth", self.chained_truth),
            ("unquantised", self.unquantised),
        ];
        all.into_iter().filter_map(|(name, wanted)| wanted.then_some(name)).collect()
    }
}

fn describe(request: &Request) -> (Value, Vec<(String, Tensor)>) {
    let video = request.video.as_ref();
    let kinds = [("pictures", &request.pictures[..]), ("video", video.map_or(&[][..], |video| &video.files))];
    let files = kinds.iter().flat_map(|(kind, files)| {
        files.iter().enumerate().map(move |(at, file)| {
            (format!("{kind}.{at}"), Tensor::new(&[file.bytes.len()], file.bytes.to_vec()))
        })
    });
    let description = json!({
        "conversation": request.conversation(true),
        "plain_conversation": request.conversation(false),
        "pictures": kinds[0].1.len(),
        "video": kinds[1].1.len(),
        "fps": video.map_or(0.0, |video| video.fps),
        "patch_cap": request.patch_cap,
    });
    (description, files.collect())
}

/// A model that transformers has loaded from a clean copy of a checkpoint.
struct Loaded {
    endpoint: Endpoint,
    origin: String,
    _copy: TempDir,
}

impl Loaded {
    fn new(method: &str, checkpoint: &Checkpoint, mut settings: Value) -> Result<Self> {
        // Loading in the stored dtype keeps one copy of the weights, and loses none of their bits.
        let stored = checkpoint
            .shards()?
            .tensors
            .values()
            .filter_map(|(_, tensor)| tensor.as_ref().ok().map(Tensor::dtype));
        let dtype =
            stored.filter(|dtype| dtype.is_float()).reduce(|a, b| if a == b { a } else { DType::F32 });
        let copy = checkpoint.clean_copy()?;
        settings["dtype"] = json!(dtype.unwrap_or(DType::F32));
        settings["folder"] = json!(copy.path().to_string_lossy());
        let endpoint = Interpreter::get()?
            .root
            .open(method, settings, &[])
            .map_err(|error| error.about(&checkpoint.label))?;
        Ok(Self { origin: endpoint.ask("origin", json!({}), &[])?.0, endpoint, _copy: copy })
    }
}

pub struct FamilyOracle {
    loaded: Loaded,
    dtype: DType,
    passes: Passes,
}

impl FamilyOracle {
    pub fn load(
        checkpoint: &Checkpoint,
        family: &str,
        dtype: DType,
        passes: Passes,
        max_patches: Option<usize>,
        trust_remote_code: bool,
    ) -> Result<Self> {
        Interpreter::get()?.require_current()?;
        let settings =
            json!({"name": family, "max_patches": max_patches, "trust_remote_code": trust_remote_code});
        Ok(Self { loaded: Loaded::new("family", checkpoint, settings)?, dtype, passes })
    }

    /// `native`, `assembled` or `remote code`.
    pub fn origin(&self) -> &str {
        &self.loaded.origin
    }
}

impl Reference for FamilyOracle {
    fn stage_names(&self, request: &Request) -> Result<Vec<String>> {
        let (request, files) = describe(request);
        Ok(self.loaded.endpoint.ask("stage_names", json!({"request": request}), &files)?.0)
    }

    fn open(&self, request: &Request) -> Result<Box<dyn Expectations>> {
        let (request, files) = describe(request);
        let settings = json!({"request": request, "dtype": self.dtype, "extras": self.passes.names()});
        Ok(Box::new(Lockstep(self.loaded.endpoint.open("session", settings, &files)?)))
    }
}

/// Any model that transformers loads, addressed by its module paths.
pub struct ModelOracle(Loaded);

/// What one plain run of the model says of a trace.
#[derive(Deserialize)]
pub struct Survey {
    /// The traced tensors, in the order that the model computes them.
    pub stages: Vec<String>,
    pub widest_span: usize,
    pub uncovered: Vec<String>,
    pub untraced_blocks: Vec<String>,
}

pub struct TraceSetup<'a> {
    pub inputs: &'a [(String, Tensor)],
    pub stages: &'a [(String, Tensor)],
    pub dtype: DType,
    /// By module pattern.
    pub module_dtypes: Value,
    pub cache_dtype: Option<DType>,
    pub passes: Passes,
}

impl TraceSetup<'_> {
    fn shapes(&self) -> serde_json::Map<String, Value> {
        self.stages.iter().map(|(name, tensor)| (name.clone(), json!(tensor.shape()))).collect()
    }
}

impl ModelOracle {
    pub fn load(checkpoint: &Checkpoint, trust_remote_code: bool) -> Result<Self> {
        Loaded::new("model", checkpoint, json!({"trust_remote_code": trust_remote_code})).map(Self)
    }

    pub fn origin(&self) -> &str {
        &self.0.origin
    }

    pub fn lay_over(&self, weights: &[(String, Tensor)]) -> Result<()> {
        weights.chunks(1).try_for_each(|one| self.0.endpoint.tell("lay_over", json!({}), one))
    }

    pub fn survey(&self, setup: &TraceSetup<'_>) -> Result<Survey> {
        let names: Vec<&String> = setup.stages.iter().map(|(name, _)| name).collect();
        let unknown: Vec<String> = self.0.endpoint.ask("unknown_names", json!({"names": names}), &[])?.0;
        let to_match = setup.stages.iter().filter(|(name, _)| unknown.contains(name));
        let tensors: Vec<_> = setup.inputs.iter().chain(to_match).cloned().collect();
        Ok(self.0.endpoint.ask("survey", json!({"shapes": setup.shapes()}), &tensors)?.0)
    }

    pub fn open(&self, setup: &TraceSetup<'_>) -> Result<Box<dyn Expectations>> {
        let settings = json!({
            "shapes": setup.shapes(),
            "dtype": setup.dtype,
            "extras": setup.passes.names(),
            "module_dtypes": setup.module_dtypes,
            "cache_dtype": setup.cache_dtype,
        });
        Ok(Box::new(Lockstep(self.0.endpoint.open("session", settings, setup.inputs)?)))
    }

    /// The model's inputs for a request, by the processor's `torchvision` or `pil` backend.
    pub fn process(&self, request: &Request, backend: &str) -> Result<Tensors> {
        let (request, files) = describe(request);
        Ok(self.0.endpoint.ask::<()>("process", json!({"request": request, "backend": backend}), &files)?.1)
    }

    /// The oracle's own trace, in the order computed.
    pub fn capture(&self, request: &Request, dtype: DType) -> Result<Vec<(String, Tensor)>> {
        let (description, files) = describe(request);
        let settings = json!({"request": description, "dtype": dtype, "new_tokens": request.max_new_tokens});
        let (order, mut tensors): (Vec<String>, _) = self.0.endpoint.ask("capture", settings, &files)?;
        Ok(order.iter().filter_map(|name| tensors.remove_entry(name)).collect())
    }
}

struct Lockstep(Endpoint);

#[derive(Deserialize)]
struct Arrival {
    stage: String,
    depends: Vec<String>,
    span: Vec<String>,
    dtype: DType,
    longest_sum: usize,
}

fn pair(mut tensors: Tensors) -> Option<Pair> {
    Some(Pair { truth: tensors.remove("truth")?, baseline: tensors.remove("baseline")? })
}

fn port(tensor: &Tensor) -> [(String, Tensor); 1] {
    [("port".to_owned(), tensor.clone())]
}

impl Expectations for Lockstep {
    fn next(&mut self) -> Result<Option<Expected>> {
        let _timing = Work::Oracle.start();
        let (arrival, mut tensors) = self.0.ask::<Option<Arrival>>("advance", json!({}), &[])?;
        let Some(Arrival { stage, depends, span, dtype, longest_sum }) = arrival else { return Ok(None) };
        let [chained, chained_truth, unquantised, masked_rows] =
            ["chained", "chained_truth", "unquantised", "masked_rows"].map(|name| tensors.remove(name));
        let Pair { truth, baseline } = pair(tensors)
            .ok_or_else(|| Error::Environment(format!("the oracle gave no truth for {stage}")))?;
        let expected = Expected::new(stage, truth, Noise::Baseline(baseline));
        Ok(Some(Expected {
            chained,
            chained_truth,
            unquantised,
            masked_rows,
            depends,
            span,
            dtype: Some(dtype),
            longest_sum,
            ..expected
        }))
    }

    fn supply(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        self.0.tell("supply", json!({}), &port(tensor)).map(|()| None)
    }

    fn token(&mut self, token: u32) -> Result<u32> {
        self.0.tell("token", json!({"token": token}), &[]).map(|()| token)
    }

    fn in_f32(&self) -> Result<Option<Pair>> {
        Ok(pair(self.0.ask::<()>("in_f32", json!({}), &[])?.1))
    }

    fn inquire(&self, tensor: &Tensor) -> Result<Option<Box<dyn Inquiry>>> {
        Ok(Some(Box::new(Questions(self.0.open("inquire", json!({}), &port(tensor))?))))
    }
}

impl Drop for Lockstep {
    fn drop(&mut self) {
        let _ = self.0.tell("close", json!({}), &[]);
    }
}

struct Questions(Endpoint);

impl Inquiry for Questions {
    fn outline(&self) -> Result<Outline> {
        Ok(self.0.ask("outline", json!({}), &[])?.0)
    }

    fn evaluate(&self, hypothesis: usize) -> Result<Option<Pair>> {
        Ok(pair(self.0.ask::<()>("evaluate", json!({"index": hypothesis}), &[])?.1))
    }

    fn materials(&self) -> Result<Vec<(String, Tensor)>> {
        Ok(self.0.ask::<()>("materials", json!({}), &[])?.1.into_iter().collect())
    }

    fn parts(&self) -> Result<BTreeMap<String, Pair>> {
        let [truths, baselines] =
            [true, false].map(|is_truth| self.0.ask::<()>("parts", json!({"is_truth": is_truth}), &[]));
        let pairs = truths?.1.into_iter().zip(baselines?.1.into_values());
        Ok(pairs.map(|((name, truth), baseline)| (name, Pair { truth, baseline })).collect())
    }
}
