//! The captures of lablup/mlxcel's checks, read as traces.

mod llava;
mod youtu;

use std::path::PathBuf;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::formats::dump::{self, Dump, DumpCase};
use crate::plan::provenance::{Inputs, PortFacts, Provenance};
use crate::plan::request::Request;
use crate::plan::{Event, Events, Identity, TracedCase, TracedCases};
use crate::ports::trace::{self, Trace};
use crate::ports::{Candidate, Heading, Job, Runtime, Started};
use crate::tensor::Tensor;

pub const RUNTIME: Runtime = Runtime { name: "mlxcel", read };

/// One case's arrays. Each is taken out as it finds its place.
struct Capture {
    arrays: Vec<(String, Tensor)>,
    trace: Vec<(String, Tensor)>,
    identities: Vec<Identity>,
    /// Of the form "`name` is `module`".
    places: Vec<String>,
}

impl Capture {
    fn read(dump: &Dump, case: &DumpCase) -> Result<Self> {
        let arrays = case.entries.iter().map(|entry| Ok((entry.name.clone(), dump.load(entry)?)));
        let arrays = arrays.collect::<Result<_>>()?;
        Ok(Self { arrays, trace: Vec::new(), identities: Vec::new(), places: Vec::new() })
    }

    fn names(&self) -> Vec<String> {
        self.arrays.iter().map(|(name, _)| name.clone()).collect()
    }

    fn peek(&self, name: &str) -> Option<Tensor> {
        self.arrays.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor.clone())
    }

    fn take(&mut self, name: &str) -> Option<Tensor> {
        let at = self.arrays.iter().position(|(own, _)| own == name)?;
        Some(self.arrays.remove(at).1)
    }

    fn require(&mut self, name: &str) -> Result<Tensor> {
        let lacking =
            || Error::Input(format!("it has no `{name}`. Check that --model is the one that was captured."));
        self.take(name).ok_or_else(lacking)
    }

    fn add(&mut self, stage: &str, tensor: Tensor) {
        self.trace.push((stage.to_owned(), tensor));
    }

    /// Makes the array, if it is there, the trace's `stage`.
    fn rename(&mut self, name: &str, stage: &str) {
        if let Some(tensor) = self.take(name) {
            self.places.push(format!("{name} is {stage}"));
            self.add(stage, tensor);
        }
    }

    /// Holds the array, if it is there, to what the capture's other arrays say it must be.
    fn hold_to(&mut self, name: &str, expected: Option<Tensor>) {
        if let Some((expected, actual)) = expected.and_then(|expected| Some((expected, self.take(name)?))) {
            let fits = actual.len() == expected.len();
            let expected = if fits { expected.reshape(actual.shape()) } else { expected };
            self.identities.push(Identity { name: name.to_owned(), actual, expected });
        }
    }

    /// Only the first token has logits in the capture.
    fn logits(&mut self, name: &str, head: &str) {
        let Some(logits) = self.take(name) else { return };
        if let Some(tokens) = self.take("greedy_tokens").filter(|tokens| tokens.len() > 0) {
            let first = tokens.to_indexes()[0];
            // Among equal logits, the port's own choice is as good as any.
            let candidates = (0..logits.len()).chain((first < logits.len()).then_some(first));
            let best = candidates.max_by(|&a, &b| logits.at(a).total_cmp(&logits.at(b)));
            let (actual, expected) =
                (Tensor::index_vector(vec![first]), Tensor::index_vector(Vec::from_iter(best)));
            self.identities.push(Identity { name: "greedy_tokens".into(), actual, expected });
        }
        self.add(head, one_row(&logits));
    }
}

fn one_row(tensor: &Tensor) -> Tensor {
    tensor.reshape(&[1, tensor.len()])
}

struct Mlxcel {
    path: PathBuf,
    checkpoint: Checkpoint,
    cases: Vec<TracedCase>,
    identities: Vec<Identity>,
    digest: String,
    changes: Vec<String>,
}

fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    super::refuse_engine_flags(RUNTIME.name, job)?;
    let Some(path) = job.adapter.artifact.as_deref().filter(|path| path.join("manifest.json").is_file())
    else {
        refuse!("--port mlxcel reads a capture. Name the folder that has its manifest.json with --artifact.");
    };
    let dump = Dump::open(path)?;
    if dump.cases.len() > 1 && job.request.is_some() {
        refuse!(
            "{} has {} cases, and --image and --prompt describe one. Leave them out.",
            path.display(),
            dump.cases.len()
        );
    }
    let checkpoint = (job.open_checkpoint)()?;
    checkpoint.shards()?;
    let (cases, identities, changes) = (Vec::new(), Vec::new(), Vec::new());
    let mut port =
        Mlxcel { path: path.to_owned(), checkpoint, cases, identities, digest: String::new(), changes };
    for case in &dump.cases {
        port.add(Capture::read(&dump, case)?, case.name.as_deref().unwrap_or(RUNTIME.name), job)
            .map_err(|error| error.about(path.display()))?;
    }
    port.changes.dedup();
    Ok(Box::new(port))
}

impl Mlxcel {
    fn add(&mut self, mut capture: Capture, name: &str, job: &Job<'_>) -> Result<()> {
        self.digest += &dump::digest_of(&capture.arrays);
        match self.checkpoint.model_type()?.as_str() {
            "youtu_vl" => youtu::lay_out(&mut capture, &self.checkpoint)?,
            "llava" => llava::lay_out(&mut capture)?,
            other => {
                refuse!("mlxcel captures youtu_vl and llava, and this is {other}. Use --trace and --map.")
            }
        }
        if self.cases.is_empty() {
            self.changes.push(format!("{}.", capture.places.join("; ")));
            self.changes.push("Only the first token is checked, since no later one has logits.".into());
        }
        if !capture.arrays.is_empty() {
            self.changes.push(format!("Nothing was compared with {}.", capture.names().join(", ")));
        }
        let of_case = |identity: Identity| match self.cases.is_empty() {
            true => identity,
            false => Identity { name: format!("{}@{name}", identity.name), ..identity },
        };
        self.identities.extend(capture.identities.into_iter().map(of_case));
        self.cases.push(Trace::of(capture.trace, job.map)?.into_case(
            name,
            job.dtype,
            job.request.clone(),
        )?);
        Ok(())
    }
}

impl Candidate for Mlxcel {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn heading(&self) -> Heading {
        let (family, dtype) = (self.checkpoint.model_type().unwrap_or_default(), self.cases[0].dtype);
        let subject = format!("mlxcel's capture {} in {dtype}", self.path.display());
        Heading { family, dtype, subject, short_name: RUNTIME.name.into() }
    }

    fn identities(&self) -> &[Identity] {
        &self.identities
    }

    fn first_case(&self) -> &str {
        &self.cases[0].name
    }

    fn start<'s>(&'s self, events: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        self.changes.iter().for_each(|change| events.send(Event::Note(format!("for mlxcel: {change}"))));
        let (versions, changes) = (Default::default(), self.changes.clone());
        events.send(Event::Provenance(Provenance::Port(PortFacts::Adapter {
            name: RUNTIME.name,
            versions,
            changes,
        })));
        events.send(Event::Provenance(Provenance::Inputs(Inputs::Trace {
            trace: crate::files::digest::of(&self.digest),
            weights: None,
            request: self.cases[0].request.as_ref().map(Request::digest),
        })));
        Ok(trace::replay(TracedCases { cases: self.cases[..].into(), weights: None }))
    }
}
