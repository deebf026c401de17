//! A port that runs one forward call at a time, with the oracle that judges each request as a trace.

use std::path::PathBuf;
use std::time::Instant;

use super::calls::{self, IDS, MASK, POSITIONS, find};
use super::patience::Patience;
use super::requests::{self, Steps};
use super::{Named, Quiet, SMALLEST, attempt_of, judge_quietly, never_given, pictures_of};
use crate::error::{Error, Result, refuse};
use crate::formats::dump;
use crate::hunt::{Attempt, Care, Failure, Input, Space, Subject, Symptom};
use crate::plan::request::Request;
use crate::plan::{
    Breach, CaseReport, Holds, ModelEdges, Report, Role, StageReport, Status, TracedCase, TracedCases,
};
use crate::ports::adapter::live::{LiveChild, NoAnswer, ReplyKind};
use crate::ports::trace::{self, Trace};
use crate::references::oracle::{ModelOracle, Passes, TraceOracle};
use crate::tensor::DType;

pub struct Stepped {
    pub child: LiveChild,
    pub oracle: ModelOracle,
    pub model: ModelEdges,
    pub space: Space,
    pub map: Option<PathBuf>,
    pub stated_dtype: Option<DType>,
    pub can_restart: bool,
    pub patience: Patience,
    pub learnt: Learnt,
    /// How long the port has worked.
    pub seconds: f64,
}

/// What the port's answers have shown of it.
#[derive(Default)]
pub struct Learnt {
    /// Its first trace's, so that a wrong answer cannot choose its own limits.
    pub dtype: Option<DType>,
    /// Whether it gives tensors under names of its own, which only the report's cases pair by value.
    has_own_names: Option<bool>,
    /// Whether its positions count padding, as `forward`'s do and `generate`'s do not.
    pub counts_padding: bool,
    has_answered: bool,
}

pub struct Recording {
    pub steps: Steps,
    /// What became of the last step, if it gave no tensors.
    pub broken: Option<NoAnswer>,
}

impl Recording {
    /// The breach of a request that ended so.
    pub fn breach(&self, case: &str) -> Option<(CaseReport, Breach)> {
        let step = self.steps.len() - 1;
        let id = Holds::named(Role::Output, &requests::step_name(step, "output.logits")).in_step(step);
        Some(never_given(case, &id, &format!("the port {}", self.broken.as_ref()?.message)))
    }
}

/// A port may show its positions. Any other input, or a choice of tokens, would steer the reference.
fn is_the_ports_to_give(name: &str) -> bool {
    let is_position =
        [POSITIONS, "cache_position"].iter().any(|own| name.strip_prefix("input.") == Some(own));
    is_position || !name.starts_with("input.") && !name.starts_with("step.") && name != "tokens"
}

impl Stepped {
    pub fn record(&mut self, calls: &[Named], patience: f64) -> Result<Recording> {
        let mut steps = Steps::new();
        for call in calls {
            self.child.facts()?;
            let (elements, start) = (call.iter().map(|(_, tensor)| tensor.len()).sum(), Instant::now());
            let answer =
                self.child.step(call, steps.is_empty(), self.patience.seconds(elements, patience))?;
            let mut step = requests::as_inputs(call);
            match answer {
                Ok(tensors) => {
                    step.extend(tensors.into_iter().filter(|(name, _)| is_the_ports_to_give(name)))
                }
                Err(NoAnswer { kind: ReplyKind::Malformed, message }) if !self.learnt.has_answered => {
                    refuse!(
                        "`step` {message}. It must return `(tensors, state)`, where `tensors` is a dict with `output.logits`."
                    )
                }
                Err(broken) => {
                    return Ok(Recording { steps: [steps, vec![step]].concat(), broken: Some(broken) });
                }
            }
            self.patience.add(elements, start.elapsed().as_secs_f64());
            self.learnt.has_answered = true;
            self.seconds += start.elapsed().as_secs_f64();
            steps.push(step);
        }
        Ok(Recording { steps, broken: None })
    }

    pub fn case_of(&mut self, name: &str, steps: &Steps) -> Result<TracedCase> {
        let trace = Trace::of(requests::joined(std::slice::from_ref(steps)), self.map.as_deref())?;
        let case = trace.into_case(name, self.stated_dtype.or(self.learnt.dtype), None)?;
        self.learnt.dtype = Some(case.dtype);
        Ok(TracedCase { is_dtype_stated: self.stated_dtype.is_some(), ..case })
    }

    fn oracle_of(&self, case: &TracedCase) -> Result<TraceOracle> {
        let passes = Passes { on_demand: true, ..Passes::default() };
        TraceOracle::new(self.oracle.clone(), std::slice::from_ref(case), passes, &Quiet::default())
    }

    fn judge(&mut self, steps: &Steps, care: Care) -> Result<Report> {
        let mut case = self.case_of(SMALLEST, steps)?;
        if self.learnt.has_own_names.is_none() {
            self.learnt.has_own_names =
                Some(self.map.is_none() && self.oracle.pair_by_value(&case)?.is_some());
        }
        if self.learnt.has_own_names == Some(true) {
            let is_at_an_end = |name: &str| name.starts_with("input.") || name.starts_with("output.");
            case.tensors.retain(|(name, _)| is_at_an_end(trace::map::without_step(name)));
        }
        let judge = || {
            let mut started =
                trace::replay(TracedCases { cases: std::slice::from_ref(&case).into(), weights: None });
            judge_quietly(&mut *started.port, &self.oracle_of(&case)?, None, care)
        };
        self.oracle.reuse_surveys(true)?;
        let judged = judge();
        self.oracle.reuse_surveys(false)?;
        // A model may take another path at another size, which only this trace's own survey shows.
        judged.or_else(|_| judge())
    }

    /// The steps with the positions that `generate` would give, where those are not `forward`'s own.
    fn as_generate_counts(&self, steps: &Steps) -> Option<Steps> {
        let name = |argument: &str| format!("input.{argument}");
        let has_pictures = steps[0].iter().any(|(name, _)| name.starts_with("input.pixel"));
        let is_open = self.model.pads_left
            && self.model.takes_positions
            && !(self.model.has_spatial_positions && has_pictures);
        let with_positions = |step: &Named| {
            let positions = calls::counted_positions(find(step, &name(IDS))?, find(step, &name(MASK))?)?;
            let is_unstated = is_open && find(step, &name(POSITIONS)).is_none();
            is_unstated.then(|| [&step[..], &[(name(POSITIONS), positions)]].concat())
        };
        steps.iter().map(with_positions).collect()
    }

    /// Transformers has two ways to count a padded sequence's positions, and a port may follow either.
    /// Gives the steps in the way that fits, with their report.
    pub fn judge_either_way(&mut self, steps: Steps, care: Care) -> Result<(Steps, Report)> {
        let Some(counted) = self.as_generate_counts(&steps) else {
            return self.judge(&steps, care).map(|report| (steps, report));
        };
        let (likely, other) = if self.learnt.counts_padding { (steps, counted) } else { (counted, steps) };
        let first = self.judge(&likely, care)?;
        if first.first_breach.is_none() {
            return Ok((likely, first));
        }
        let second = self.judge(&other, care)?;
        let progress = |report: &Report| {
            let is_computed =
                |stage: &&StageReport| !matches!(stage.id.holds, Holds::Named { role: Role::Input, .. });
            let passed =
                report.stages().filter(is_computed).filter(|stage| stage.status == Status::Pass).count();
            let failed = report.stages().find(|stage| stage.status == Status::Fail);
            // A clearly smaller error, since the two differ by rounding alone where positions are relative.
            (passed, failed.and_then(|stage| stage.own_error).map_or(0.0, |error| error.0))
        };
        let ((passed, error), (other_passed, other_error)) = (progress(&first), progress(&second));
        self.learnt.counts_padding ^= second.first_breach.is_none();
        let is_other = other_passed > passed || other_passed == passed && 2.0 * other_error < error;
        Ok(if is_other { (other, second) } else { (likely, first) })
    }

    pub fn has_two_ways(&self, steps: &Steps) -> bool {
        self.as_generate_counts(steps).is_some()
    }

    /// Whether the reference runs on these calls.
    pub fn is_valid(&mut self, calls: &[Named]) -> Result<bool> {
        let inputs = requests::joined(&[calls.iter().map(requests::as_inputs).collect()]);
        let surveyed = Trace::of(inputs, None)?.into_case(SMALLEST, Some(DType::F32), None);
        Ok(unless_refused(surveyed.and_then(|case| self.oracle_of(&case)))?.is_some())
    }

    /// `None` if the processor refuses its pictures, or they leave no room for its tokens.
    pub fn calls_of(&self, input: &Input) -> Result<Option<Vec<Named>>> {
        let mut pictures = Named::new();
        if !input.pictures.is_empty() {
            let request = Request::user_turn(pictures_of(input), None, "", 1);
            let Some(made) = unless_refused(self.oracle.inputs(&request))? else { return Ok(None) };
            pictures = made;
        }
        let length = find(&pictures, IDS).map_or(0, |ids| ids.len()) + input.width() + input.decode;
        let fits = length <= self.space.most_tokens && length * input.padding.len() <= self.space.most_in_all;
        Ok(fits.then(|| calls::of_input(input, &self.space, &self.model, pictures)))
    }
}

pub fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Input(_)) => Ok(None),
        other => other.map(Some),
    }
}

impl Subject for Stepped {
    fn attempt(&mut self, input: &Input, care: Care) -> Result<Attempt> {
        let is_first = self.learnt.has_own_names.is_none();
        let Some(calls) = self.calls_of(input)? else { return Ok(Attempt::Invalid) };
        let mut earlier: Vec<Steps> = Vec::new();
        for request in &input.earlier {
            let Some(calls) = self.calls_of(request)? else { return Ok(Attempt::Invalid) };
            // Their own faults are not this input's.
            let given = self.record(&calls, care.patience)?.steps.len();
            earlier.push(calls[..given].iter().map(requests::as_inputs).collect());
        }
        let trace = |steps: Steps| requests::joined(&[earlier, vec![steps]].concat());
        let recording = self.record(&calls, care.patience)?;
        if let Some(((case, breach), broken)) = recording.breach(SMALLEST).zip(recording.broken) {
            if !self.is_valid(&calls)? {
                return Ok(Attempt::Invalid);
            }
            let symptom = if broken.kind == ReplyKind::Hung { Symptom::Hang } else { Symptom::Crash };
            let (excess, answer, trace) = (f64::INFINITY, breach.stage.clone(), trace(recording.steps));
            let failure = Failure { symptom, excess, is_below_floor: false, answer, case, breach, trace };
            return Ok(Attempt::Failed(Box::new(failure)));
        }
        let outputs = recording.steps.iter().flatten().filter(|(name, _)| name.starts_with("output."));
        let answer = dump::digest_of(&outputs.cloned().collect::<Named>());
        match self.judge_either_way(recording.steps, care) {
            Ok((steps, report)) => Ok(attempt_of(report, answer, || trace(steps))),
            Err(Error::Input(_)) if !is_first => {
                Ok(if self.is_valid(&calls)? { Attempt::Unjudged } else { Attempt::Invalid })
            }
            Err(error) => Err(error),
        }
    }

    fn seconds_in_port(&self) -> Option<f64> {
        Some(self.seconds)
    }

    fn can_restart(&self) -> bool {
        self.can_restart
    }

    fn restart(&mut self) -> Result<()> {
        self.child.restart();
        Ok(())
    }
}
