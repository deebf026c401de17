//! `parity run --trace`: any port's dump against the live oracle.

use std::collections::VecDeque;
use std::path::Path;

use serde_json::json;

use super::pin::Lock;
use super::{Context, RunArgs, describe_checkpoint, describe_oracle, warn};
use crate::checkpoint::{Checkpoint, Needs};
use crate::diagnosis::Diagnosis;
use crate::error::{Result, refuse};
use crate::fixture::DEFAULT_GEOMETRY;
use crate::formats::dump::{self, Dump};
use crate::judge::contract::coarser;
use crate::judge::{CaseJudge, Expectations, Expected, Inquiry, Judged, Noise, Settings, assess};
use crate::oracle::{Interpreter, ModelOracle, Passes, TraceSetup};
use crate::port::families::Family;
use crate::port::media::decode;
use crate::report::{Breach, CaseReport, Event, Events, Report, Reporter, Status};
use crate::request::Request;
use crate::tensor::{DType, Tensor};
use crate::trace::{Recorded, Trace};

const CASE: &str = "trace";
/// transformers' name for each processor backend, and the library behind it.
const BACKENDS: [(&str, &str); 2] = [("torchvision", "torchvision"), ("pil", "Pillow")];

struct Job<'a> {
    args: &'a RunArgs,
    lock: Option<Lock>,
    checkpoint: Checkpoint,
    trace: Trace,
    request: Option<Request>,
    weights: Option<Vec<(String, Tensor)>>,
    dtype: DType,
}

pub fn run(path: &Path, args: &RunArgs, context: &Context) -> Result<Report> {
    Interpreter::start_in_background();
    let (trace, request) = (Trace::read(path, args.map.as_deref())?, args.media.request(1)?);
    if trace.stages.is_empty() && request.is_none() {
        refuse!(
            "{} holds inputs only, so there is nothing to compare. Dump some modules' outputs too.",
            path.display()
        );
    }
    request.iter().flat_map(Request::files).try_for_each(decode::check)?;
    let dtype = args.port_args.dtype.map_or_else(|| trace.dtype(), Ok)?;
    let weights = args.weights.as_deref().map(|path| Dump::open(path)?.tensors()).transpose()?;
    let lock = Lock::find(args.lock.as_deref())?;
    let checkpoint = args.model.checkpoint(Needs::Weights, DEFAULT_GEOMETRY, lock.as_ref())?;
    checkpoint.shards()?;

    let family =
        Family::of(&checkpoint).map(|family| family.name.to_owned()).or_else(|_| checkpoint.model_type())?;
    let title =
        format!("{}: the trace {} in {dtype}, against Hugging Face eager", checkpoint.label, path.display());
    let header = Report { family: Some(family), dtype: Some(dtype.to_string()), title, ..Report::default() };
    let reporter = context.start_report(args.verdict.out.as_deref(), CASE, header)?;
    let outcome = Job { args, lock, checkpoint, trace, request, weights, dtype }.judge(&reporter);
    reporter.finish(outcome)
}

impl Job<'_> {
    fn load_oracle(&self, events: &dyn Events) -> Result<ModelOracle> {
        describe_checkpoint(&self.checkpoint, events)?;
        events.send(Event::Activity("importing torch and transformers".into()));
        let versions = &Interpreter::get()?.versions;
        if let Some(pin) = self
            .lock
            .as_ref()
            .map(|lock| lock.pin_for(&self.args.model, &self.checkpoint))
            .transpose()?
            .flatten()
        {
            pin.check_files(&self.checkpoint)?;
            pin.check_oracle(versions)?;
        }
        events.send(Event::Activity("loading the oracle".into()));
        let oracle = ModelOracle::load(&self.checkpoint, self.args.trust_remote_code)?;
        describe_oracle(oracle.origin(), json!(versions), events);
        self.weights.as_ref().map(|weights| oracle.lay_over(weights)).transpose()?;
        Ok(oracle)
    }

    fn judge(&self, reporter: &Reporter) -> Result<()> {
        let (args, trace) = (self.args, &self.trace);
        let setup = TraceSetup {
            inputs: &trace.inputs,
            stages: &trace.stages,
            dtype: self.dtype,
            module_dtypes: trace.map.module_dtypes(),
            cache_dtype: trace.cache_dtype(self.dtype),
            passes: Passes {
                chained: true,
                chained_truth: args.verdict.gate().is_some(),
                unquantised: self.weights.is_some(),
            },
        };
        let weights = self.weights.as_deref().map(dump::digest_of);
        let port = json!({"name": CASE, "module_dtypes": setup.module_dtypes, "cache_dtype": setup.cache_dtype, "gate": args.verdict.gate().map(|gate| gate.tolerance)});
        reporter.send(Event::Provenance("port", port));
        reporter.send(Event::Provenance("inputs", json!({"trace": trace.digest, "weights": weights, "request": self.request.as_ref().map(Request::digest)})));
        trace.notes.iter().for_each(|note| warn(note, reporter));
        let oracle = self.load_oracle(reporter)?;

        reporter.send(Event::Activity("finding the trace's tensors in the model".into()));
        let inputs = self
            .request
            .as_ref()
            .map(|request| self.expected_inputs(&oracle, request, reporter))
            .transpose()?
            .unwrap_or_default();
        let mut order: Vec<String> = inputs.iter().map(|expected| expected.stage.clone()).collect();
        match oracle.survey(&setup) {
            Ok(survey) => {
                let is_narrow = self.dtype.size() == 2
                    || setup.module_dtypes.as_object().is_some_and(|modules| !modules.is_empty());
                reporter.send(Event::Coverage {
                    coarse: is_narrow && survey.widest_span > 1,
                    uncovered: survey.uncovered,
                });
                if let [first, ..] = &survey.untraced_blocks[..] {
                    reporter.send(Event::Note(format!(
                        "{} blocks, from {first} on, are judged only as part of a longer span",
                        survey.untraced_blocks.len()
                    )));
                }
                order.extend(survey.stages);
            }
            // Wrong inputs may be why the model does not run, and that is the better answer.
            Err(_) if self.failures(&inputs) > 0 && !args.verdict.keep_going => {
                order.extend(trace.stages.iter().map(|(name, _)| name.clone()))
            }
            Err(error) => return Err(error),
        }
        reporter.send(Event::Planned(CaseReport::planned(CASE, order.clone())));

        let diagnosis = Diagnosis { folder: &reporter.folder, events: reporter, is_trace: true };
        let explain = |judged: &Judged<'_>, breach: &mut Breach| diagnosis.explain(judged, breach);
        let settings = Settings {
            keep_going: args.verdict.keep_going,
            keep_tensors: args.verdict.keep_tensors,
            gate: args.verdict.gate(),
            end_tokens: &[],
            spell: &|_| String::new(),
            explain: (!args.no_diagnosis).then_some(&explain),
            folder: &reporter.folder,
            events: reporter,
        };
        let mut judge = CaseJudge::new(CASE, settings);
        judge.add_request(
            String::new(),
            Box::new(InputsFirst { inputs: inputs.into(), model: oracle.open(&setup)?, in_model: false }),
            0,
            None,
        );
        let tensors =
            trace.inputs.iter().chain(&trace.stages).map(|(name, tensor)| (name.as_str(), tensor)).collect();
        judge.judge(&mut Recorded { tensors, order: &order }).map(drop)
    }

    fn reports(&self, inputs: &[Expected]) -> impl Iterator<Item = crate::report::StageReport> {
        let given = |expected: &Expected| {
            self.trace
                .inputs
                .iter()
                .find(|(name, _)| *name == expected.stage)
                .map(|(_, tensor)| assess(tensor, expected, None).report)
        };
        inputs.iter().filter_map(given).collect::<Vec<_>>().into_iter()
    }

    fn failures(&self, inputs: &[Expected]) -> usize {
        self.reports(inputs).filter(|report| report.status != Status::Pass).count()
    }

    /// What the processor makes of the request, by whichever backend is nearer to the trace.
    fn expected_inputs(
        &self,
        oracle: &ModelOracle,
        request: &Request,
        events: &dyn Events,
    ) -> Result<Vec<Expected>> {
        let mut candidates = Vec::new();
        for (backend, library) in &BACKENDS[..if request.pictures.is_empty() { 1 } else { 2 }] {
            let mut made = match oracle.process(request, backend) {
                Err(_) if !candidates.is_empty() => continue,
                made => made?,
            };
            let expect = |(name, given): &(String, Tensor)| {
                let truth = made.remove(name.strip_prefix("input.")?)?;
                Some(Expected {
                    dtype: Some(coarser(self.dtype, given.dtype())),
                    ..Expected::new(name.clone(), truth.clone(), Noise::Baseline(truth))
                })
            };
            let inputs: Vec<Expected> = self.trace.inputs.iter().filter_map(expect).collect();
            let error: f64 =
                self.reports(&inputs).filter_map(|report| report.own_error).map(|error| error.0).sum();
            candidates.push((self.failures(&inputs), error, *library, inputs));
        }
        candidates.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let (failures, _, library, inputs) = candidates.swap_remove(0);
        if inputs.is_empty() {
            refuse!(
                "the trace has no `input.*` tensor that the processor makes, so --image and --prompt check nothing. Leave them out."
            );
        }
        if !request.pictures.is_empty() {
            let note = if failures == 0 {
                format!("the inputs match the processor's {library} backend")
            } else {
                format!("the inputs match neither backend; {library} is nearer")
            };
            events.send(Event::Provenance("processor_backend", json!((failures == 0).then_some(library))));
            events.send(Event::Note(note));
        }
        Ok(inputs)
    }
}

/// The processor's tensors, and then the model's.
struct InputsFirst {
    inputs: VecDeque<Expected>,
    model: Box<dyn Expectations>,
    in_model: bool,
}

impl Expectations for InputsFirst {
    fn next(&mut self) -> Result<Option<Expected>> {
        self.in_model = self.inputs.is_empty();
        if self.in_model { self.model.next() } else { Ok(self.inputs.pop_front()) }
    }

    fn supply(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        if self.in_model { self.model.supply(tensor) } else { Ok(None) }
    }

    fn token(&mut self, token: u32) -> Result<u32> {
        Ok(token)
    }

    fn inquire(&self, tensor: &Tensor) -> Result<Option<Box<dyn Inquiry>>> {
        if self.in_model { self.model.inquire(tensor) } else { Ok(None) }
    }
}
