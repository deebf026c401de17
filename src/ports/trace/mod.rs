//! Another port's dump, as a system under test.

mod dtypes;
mod folder;
pub mod map;
mod read;
mod sglang;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use dtypes::Dtypes;
use map::Map;
pub use read::Trace;

use super::adapter::weights::Shipped;
use super::recorded::Recorded;
use super::{Candidate, Guide, Heading, Job, Runtime, Started};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::files::digest;
use crate::formats::{capture, dump};
use crate::plan::provenance::{Inputs, PortFacts, Provenance};
use crate::plan::request::Request;
use crate::plan::weights::WeightFile;
use crate::plan::{Event, Events, Naming, Pairing, Tolerance, TracedCase, TracedCases};

pub const RUNTIME: Runtime = Runtime { name: "trace", read };

type DumpNames = BTreeMap<String, String>;

struct Traced {
    path: PathBuf,
    checkpoint: Checkpoint,
    family: String,
    cases: Vec<TracedCase>,
    dump_names: Vec<DumpNames>,
    /// The same two under the model's names, where the dump has its own.
    paired: OnceLock<(Vec<TracedCase>, Vec<DumpNames>)>,
    /// The user's, if it leaves the names to be found.
    open_map: Option<Map>,
    own_captures: Vec<String>,
    digest: String,
    notes: Vec<String>,
    weights: Option<Shipped>,
    tolerance: Option<Tolerance>,
}

fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    let path = job.trace.unwrap_or(Path::new(""));
    job.request.iter().flat_map(Request::files).try_for_each(job.check_picture)?;
    let (mut cases, mut digests, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    let (files, mut own_captures, mut dump_names) = (folder::traces(path)?, Vec::new(), Vec::new());
    for (name, file) in &files {
        let trace = Trace::read(file, job.map)?;
        if !trace.has_outputs() && job.request.is_none() {
            refuse!(
                "{} holds inputs only, so there is nothing to compare. Dump some modules' outputs too.",
                file.display()
            );
        }
        if !trace.may_have_inputs() && job.request.is_none() {
            refuse!(
                "{}: the trace has no input for the first call. Dump the model's arguments, as `input.input_ids` or \
                 `input.pixel_values` and so on.",
                file.display()
            );
        }
        own_captures.extend(capture::is_unchanged(file, &trace.digest).then(|| name.clone()));
        digests.push(trace.digest.clone());
        dump_names.push(trace.dump_names.clone());
        notes.extend(trace.notes.iter().filter(|note| !notes.contains(*note)).cloned().collect::<Vec<_>>());
        cases.push(
            trace
                .into_case(name, job.dtype, job.request.clone())
                .map_err(|error| error.about(file.display()))?,
        );
    }
    let digest = if files.len() == 1 { digests.concat() } else { digest::of(digests.concat()) };
    let weights = job.weights.map(Shipped::overlay).transpose()?;
    let checkpoint = (job.open_checkpoint)()?;
    if checkpoint.adapter.is_some() && weights.is_some() {
        refuse!(
            "--weights cannot be compared with a base and its adapter. Merge them, and give that as --model."
        );
    }
    checkpoint.shards()?;
    let family = (job.family_name)(&checkpoint)?;
    let (tolerance, map) = (job.tolerance, job.map.map(Map::read).transpose()?.unwrap_or_default());
    Ok(Box::new(Traced {
        path: path.to_owned(),
        checkpoint,
        family,
        cases,
        paired: OnceLock::new(),
        dump_names,
        open_map: Some(map)
            .filter(|map| (job.map.is_none() || map.leaves_names_open()) && job.weights.is_none()),
        own_captures,
        digest,
        notes,
        weights,
        tolerance,
    }))
}

/// Hands over the tensors of traces that have been read, whoever wrote them.
pub fn replay<'s>(traces: TracedCases<'s>) -> Started<'s> {
    let cases = traces.cases.clone();
    let port = Recorded(move |case: usize| Ok(cases[case].tensors.iter().cloned().collect()));
    Started { port: Box::new(port), naming: Naming::Modules(traces) }
}

impl Candidate for Traced {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn heading(&self) -> Heading {
        let dtype = self.cases[0].dtype;
        let subject = format!("the trace {} in {dtype}", self.path.display());
        Heading { family: self.family.clone(), dtype, subject, short_name: RUNTIME.name.into() }
    }

    fn own_captures(&self) -> Vec<String> {
        self.own_captures.clone()
    }

    fn weights(&self, events: &dyn Events) -> Result<Option<&WeightFile>> {
        self.weights.as_ref().map(|shipped| shipped.read(&self.checkpoint, events)).transpose()
    }

    fn consult(&self, guide: &dyn Guide) -> Result<()> {
        let Some(stated) = &self.open_map else { return Ok(()) };
        let paired = |case: &TracedCase| {
            let Some(pairing) = guide.pair_by_value(case)? else {
                return Ok((case.clone(), DumpNames::new()));
            };
            let pairing = Pairing { map: stated.added_to(&pairing.map)?, ..pairing };
            let file =
                if self.cases.len() == 1 { "map.toml".into() } else { format!("maps/{}.toml", case.name) };
            guide.keep_pairing(&pairing, &case.name, &file)?;
            let trace = Trace::adapted(case.tensors.clone(), Map::parse(&pairing.map)?, Vec::new())?;
            let (names, dtype) = (trace.dump_names.clone(), case.is_dtype_stated.then_some(case.dtype));
            Ok((trace.into_case(&case.name, dtype, case.request.clone())?, names))
        };
        let _ = self.paired.set(self.cases.iter().map(paired).collect::<Result<_>>()?);
        Ok(())
    }

    fn start<'s>(&'s self, events: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        let weights = self.weights(events)?.map(WeightFile::tensors).transpose()?;
        events.send(Event::Provenance(Provenance::Port(PortFacts::Trace {
            name: RUNTIME.name,
            module_dtypes: self.cases[0].module_dtypes.iter().cloned().collect(),
            cache_dtype: self.cases[0].cache_dtype,
            gate: self.tolerance,
        })));
        events.send(Event::Provenance(Provenance::Inputs(Inputs::Trace {
            trace: self.digest.clone(),
            weights: weights.as_deref().map(dump::digest_of),
            request: self.cases[0].request.as_ref().map(Request::digest),
        })));
        self.notes.iter().for_each(|note| events.send(Event::Warning(note.clone())));
        let (cases, names) =
            self.paired.get().map_or((&self.cases, &self.dump_names), |(cases, names)| (cases, names));
        events.send(Event::DumpNames(names.clone()));
        Ok(replay(TracedCases { cases: cases.into(), weights: weights.map(Into::into) }))
    }
}
