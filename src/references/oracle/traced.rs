//! The oracle as the reference of traces.

use std::collections::VecDeque;

use super::endpoint::Endpoint;
use super::lockstep::Lockstep;
use super::messages::{OpenTrace, Survey};
use super::{ModelOracle, Passes};
use crate::error::{Result, refuse};
use crate::plan::provenance::Provenance;
use crate::plan::request::Request;
use crate::plan::{
    Choices, Event, Events, Expectations, Expected, Holds, Inquiry, Noise, Pair, Plan, PlannedStage,
    Reference, RequestId, RequestPlan, Role, StageReport, Status, TracedCase,
};
use crate::tensor::Tensor;

/// transformers' name for each processor backend, and the library behind it.
const BACKENDS: [(&str, &str); 2] = [("torchvision", "torchvision"), ("pil", "Pillow")];

/// The judge's view of a tensor, for choosing between references that are equally right.
pub type Assess<'a> = &'a dyn Fn(&Tensor, &Expected) -> StageReport;

pub struct TraceOracle {
    traces: Vec<Read>,
    passes: Passes,
    _model: ModelOracle,
}

struct Read {
    plan: Plan,
    endpoint: Endpoint,
    /// What the processor makes of the request.
    inputs: Vec<Expected>,
}

impl TraceOracle {
    pub fn new(
        model: ModelOracle,
        cases: &[TracedCase],
        passes: Passes,
        assess: Assess<'_>,
        events: &dyn Events,
    ) -> Result<Self> {
        events.send(Event::Activity("finding the trace's tensors in the model".into()));
        let read = |(index, case): (usize, &TracedCase)| {
            let processed = |request| expected_inputs(&model, case, request, assess, events);
            let (inputs, failures) = case.request.as_ref().map(processed).transpose()?.unwrap_or_default();
            let endpoint = model.read_trace(case)?;
            let mut plan = match endpoint.ask(&Survey {}) {
                Ok(surveyed) => {
                    surveyed.notes.into_iter().for_each(|note| events.send(Event::Note(note)));
                    surveyed.plan
                }
                // Wrong inputs may be why the model does not run, and that is the better answer.
                Err(_) if failures > 0 => RequestPlan::default(),
                Err(error) => return Err(error),
            };
            plan.stages.splice(..0, inputs.iter().map(|input| PlannedStage::alone(input.stage.clone())));
            Ok(Read { plan: Plan::single(index, &case.name, plan), endpoint, inputs })
        };
        Ok(Self { traces: cases.iter().enumerate().map(read).collect::<Result<_>>()?, passes, _model: model })
    }
}

/// What the processor makes of the request, by whichever backend is nearer to the trace, and how
/// many of the trace's inputs differ from it.
fn expected_inputs(
    model: &ModelOracle,
    case: &TracedCase,
    request: &Request,
    assess: Assess<'_>,
    events: &dyn Events,
) -> Result<(Vec<Expected>, usize)> {
    let mut candidates = Vec::new();
    for (backend, library) in &BACKENDS[..if request.pictures.is_empty() { 1 } else { 2 }] {
        let mut made = match model.process(request, backend) {
            Err(_) if !candidates.is_empty() => continue,
            made => made?,
        };
        let expect = |(name, given): &(String, Tensor)| {
            let truth = made.remove(name.strip_prefix("input.")?)?;
            let stage = Holds::named(Role::Input, name).in_prompt();
            let expected = Expected {
                dtype: Some(case.dtype.coarser(given.dtype())),
                ..Expected::new(stage, truth.clone(), Noise::Baseline(truth))
            };
            Some((assess(given, &expected), expected))
        };
        let (reports, inputs): (Vec<_>, Vec<_>) = case.tensors.iter().filter_map(expect).unzip();
        let error: f64 = reports.iter().filter_map(|report| report.own_error).map(|error| error.0).sum();
        let failures = reports.iter().filter(|report| report.status != Status::Pass).count();
        candidates.push((failures, error, *library, inputs));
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
        events.send(Event::Provenance(Provenance::ProcessorBackend((failures == 0).then_some(library))));
        events.send(Event::Note(note));
    }
    Ok((inputs, failures))
}

impl Reference for TraceOracle {
    fn plans(&self) -> Result<Vec<Plan>> {
        Ok(self.traces.iter().map(|trace| trace.plan.clone()).collect())
    }

    fn open(&self, plan: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        let trace = &self.traces[plan.case];
        let model = Lockstep(trace.endpoint.open(&OpenTrace { passes: self.passes })?);
        Ok(Box::new(InputsFirst { inputs: trace.inputs.iter().cloned().collect(), model, in_model: false }))
    }
}

/// The processor's tensors, and then the model's.
struct InputsFirst {
    inputs: VecDeque<Expected>,
    model: Lockstep,
    in_model: bool,
}

impl Expectations for InputsFirst {
    fn next(&mut self) -> Result<Option<Expected>> {
        self.in_model = self.inputs.is_empty();
        if self.in_model { self.model.next() } else { Ok(self.inputs.pop_front()) }
    }

    fn choose_as(&mut self, tensor: &Tensor, near_tie: f64) -> Result<(Choices, Option<Pair>)> {
        self.model.choose_as(tensor, near_tie)
    }

    fn supply(&mut self, tensor: &Tensor) -> Result<Option<Tensor>> {
        if self.in_model { self.model.supply(tensor) } else { Ok(None) }
    }

    fn inquire(&self, tensor: &Tensor) -> Result<Option<Box<dyn Inquiry>>> {
        if self.in_model { self.model.inquire(tensor) } else { Ok(None) }
    }
}
