//! Judges one case as its stages arrive, and stops both sides at the first breach.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::assess::{Assessment, Gate, assess};
use super::keeper::Keeper;
use super::reference::{Expectations, Expected};
use super::tokens::{Logits, Tokens};
use crate::error::{Error, Result};
use crate::files::digest;
use crate::report::{Answer, Breach, Event, Events, StageReport, Status, TokenStep};
use crate::stage::{Flow, Halt, RequestId, StageOutput, StageSink, Subject};
use crate::tensor::{DType, Tensor};

/// A failing stage, while both sides still stand at it.
pub struct Judged<'a> {
    pub output: &'a StageOutput<'a>,
    pub expected: &'a Expected,
    pub assessment: &'a Assessment,
    pub expectations: &'a dyn Expectations,
    /// The integer stages that this request has passed: its plans.
    pub plans: &'a HashMap<String, Tensor>,
}

pub type Explain<'a> = &'a dyn Fn(&Judged<'_>, &mut Breach) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub keep_going: bool,
    pub keep_tensors: bool,
    pub gate: Option<Gate>,
    pub end_tokens: &'a [u32],
    /// Gives tokens as text.
    pub spell: &'a dyn Fn(&[u32]) -> String,
    /// Adds a diagnosis to the case's first breach.
    pub explain: Option<Explain<'a>>,
    pub folder: &'a Path,
    pub events: &'a dyn Events,
}

struct RequestState {
    /// Follows each stage's name, where a case has several requests.
    suffix: String,
    expectations: Option<Box<dyn Expectations>>,
    /// The fewest tokens that it may end with, short of an end token.
    least_tokens: usize,
    /// An earlier request that it must match bit for bit.
    repeats: Option<RequestId>,
    digests: HashMap<String, String>,
    failed: HashSet<String>,
    plans: HashMap<String, Tensor>,
    logits: Option<Logits>,
    tokens: Tokens,
}

pub struct CaseJudge<'a> {
    case: &'a str,
    settings: Settings<'a>,
    requests: Vec<RequestState>,
    keeper: Keeper,
    has_breach: bool,
    /// Why the remaining stages were not run.
    stopped: Option<String>,
}

impl<'a> CaseJudge<'a> {
    pub fn new(case: &'a str, settings: Settings<'a>) -> Self {
        Self {
            case,
            settings,
            requests: Vec::new(),
            keeper: Keeper::new(settings.folder, case),
            has_breach: false,
            stopped: None,
        }
    }

    /// Requests are numbered in the order added.
    pub fn add_request(
        &mut self,
        suffix: String,
        expectations: Box<dyn Expectations>,
        least_tokens: usize,
        repeats: Option<RequestId>,
    ) {
        let (digests, failed, plans, logits, tokens) = Default::default();
        let expectations = Some(expectations);
        self.requests.push(RequestState {
            suffix,
            expectations,
            least_tokens,
            repeats,
            digests,
            failed,
            plans,
            logits,
            tokens,
        });
    }

    /// Whether the case had a breach.
    pub fn judge(mut self, subject: &mut dyn Subject) -> Result<bool> {
        match subject.run(&mut self) {
            // A port that goes on from its own wrong plan may find that nothing fits any more.
            Err(Halt::Failed(Error::Input(reason))) if self.has_breach => {
                self.stopped = Some(format!("the port stopped: {reason}"))
            }
            Err(Halt::Failed(error)) => return Err(error),
            Err(Halt::Stopped) | Ok(()) => {}
        }
        self.settings.events.send(Event::CaseEnded { case: self.case.to_owned(), reason: self.stopped });
        Ok(self.has_breach)
    }

    fn publish(&mut self, request: RequestId, mut report: StageReport, breach: Option<Breach>) -> Flow {
        let (suffix, events) = (&self.requests[request].suffix, self.settings.events);
        report.name += suffix;
        let stage = report.name.clone();
        events.send(Event::Stage { case: self.case.to_owned(), report: Box::new(report) });
        if breach.is_some() || self.settings.keep_tensors {
            self.keeper.flush()?;
        }
        let Some(breach) = breach else { return Ok(()) };
        self.has_breach = true;
        events.send(Event::Breach(Box::new(breach.placed(self.case, &stage))));
        self.stopped = Some(format!("the run stopped at {stage}"));
        if self.settings.keep_going { Ok(()) } else { Err(Halt::Stopped) }
    }

    fn tokens(&mut self, output: &StageOutput<'_>) -> Flow {
        let (state, settings) = (&mut self.requests[output.request], self.settings);
        state.expectations = None;
        let listed: Vec<u32> = output.tensor.to_indexes().into_iter().map(|token| token as u32).collect();
        let (report, breach) =
            state.tokens.verdict(&listed, settings.end_tokens, listed.len() >= state.least_tokens);
        let mut steps = std::mem::take(&mut state.tokens.steps);
        for step in &mut steps {
            (step.text, step.reference_text) =
                ((settings.spell)(&[step.token]), (settings.spell)(&[step.reference]));
        }
        let [own, reference] = [|step: &TokenStep| step.token, |step: &TokenStep| step.reference]
            .map(|pick| steps.iter().map(pick).collect::<Vec<u32>>());
        let [actual, expected] = [&own, &reference]
            .map(|tokens| Tensor::index_vector(tokens.iter().map(|&token| token as usize).collect()));
        let stage = format!("tokens{}", state.suffix);
        self.keeper.hold(&stage, &actual, &expected)?;
        let answer = Answer {
            stage,
            text: (settings.spell)(&own),
            reference_text: (settings.spell)(&reference),
            steps,
        };
        settings.events.send(Event::Answer { case: self.case.to_owned(), answer });
        self.publish(output.request, report, breach)
    }

    /// The same request, run again, may not differ in a single bit.
    fn check_repeat(&mut self, output: &StageOutput<'_>, assessment: &mut Assessment) {
        let repeats = self.requests[output.request].repeats;
        if repeats.is_none() && self.requests.iter().all(|other| other.repeats != Some(output.request)) {
            return;
        }
        let digest = digest::of(output.tensor.bytes());
        let earlier = repeats.and_then(|first| self.requests[first].digests.get(output.name));
        if earlier.is_some_and(|earlier| *earlier != digest) && assessment.breach.is_none() {
            assessment.is_own = false;
            assessment.fail(Breach::new(
                output.name,
                "is not bit-identical to the first run of the same request.".into(),
            ));
        }
        self.requests[output.request].digests.insert(output.name.to_owned(), digest);
    }
}

fn out_of_step(port: &str, reference: &str) -> Error {
    Error::Environment(format!(
        "the port gave `{port}` where the reference has {reference}. The two disagree on this model's stages."
    ))
}

impl StageSink for CaseJudge<'_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        let (settings, request, name) = (self.settings, output.request, output.name);
        let shown = format!("{name}{}", self.requests[request].suffix);
        settings.events.send(Event::Activity(format!("{}: {shown}", self.case)));
        if name == "tokens" {
            return self.tokens(&output).map(|()| None);
        }
        let mut expectations =
            self.requests[request].expectations.take().ok_or_else(|| out_of_step(name, "ended"))?;
        let expected = expectations.next()?.ok_or_else(|| out_of_step(name, "ended"))?;
        if expected.stage != name {
            return Err(out_of_step(name, &format!("`{}`", expected.stage)).into());
        }

        let mut assessment = assess(&output.tensor, &expected, settings.gate);
        self.check_repeat(&output, &mut assessment);
        let state = &mut self.requests[request];
        if let Some(cause) = expected.depends.iter().find(|stage| state.failed.contains(*stage)) {
            assessment.breach = None;
            assessment.report.skip(&format!("it depends on {cause}, which failed"));
        }
        assessment.report.label = output.label.map(str::to_owned);
        // Decode steps are many, so only those that fail are drawn.
        if assessment.breach.is_some() || !name.starts_with("decode.") && !name.starts_with("step.") {
            assessment.report.detail = Some(assessment.detail(&expected.truth));
        }
        self.keeper.hold(&shown, &output.tensor, &expected.truth)?;

        let passed = assessment.report.status == Status::Pass;
        if name.ends_with("logits") && assessment.fits {
            state.logits = Some(Logits::new(&output.tensor, &expected, passed));
        }
        if passed && !expected.truth.dtype().is_float() && expected.truth.shape().len() == 1 {
            state.plans.insert(name.to_owned(), expected.truth.clone());
        }
        let mut breach = assessment.breach.clone();
        if let Some(breach) = &mut breach {
            if assessment.is_own {
                state.failed.insert(name.to_owned());
            }
            breach.span.clone_from(&expected.span);
        }
        // The verdict goes out first, so that a diagnosis that is cut short loses nothing.
        let is_first = breach.is_some() && !self.has_breach;
        let flow = self.publish(request, assessment.report.clone(), breach.clone());
        if let (true, Some(explain), Some(mut breach)) =
            (is_first && assessment.is_own, settings.explain, breach)
        {
            let plans = &self.requests[request].plans;
            explain(
                &Judged {
                    output: &output,
                    expected: &expected,
                    assessment: &assessment,
                    expectations: &*expectations,
                    plans,
                },
                &mut breach,
            )?;
            settings.events.send(Event::Breach(Box::new(breach.placed(self.case, &shown))));
        }
        flow?;
        // The reference keeps its own plans, so it can go on past one of the wrong length.
        let is_plan = expected.span.is_empty()
            && expected.truth.dtype() != DType::U8
            && !expected.truth.dtype().is_float();
        if !assessment.fits && !is_plan {
            self.stopped = Some(format!("it depends on the shape of {shown}, which is wrong"));
            return Err(Halt::Stopped);
        }
        let replacement =
            assessment.fits.then(|| expectations.supply(&assessment.actual)).transpose()?.flatten();
        self.requests[request].expectations = Some(expectations);
        Ok(replacement.map(|tensor| tensor.reshape(output.tensor.shape())))
    }

    fn token(&mut self, request: RequestId, token: u32) -> Flow<u32> {
        let state = &mut self.requests[request];
        let (Some(logits), Some(expectations)) = (state.logits.take(), &mut state.expectations) else {
            return Err(out_of_step("a token", "no logits").into());
        };
        state.tokens.add(logits, token);
        let followed = expectations.token(token)?;
        state.tokens.followed.push(followed);
        Ok(followed)
    }
}
