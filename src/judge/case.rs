//! Judges one case as its stages arrive, and stops both sides at the first breach.

use std::collections::{HashMap, HashSet};

use super::assess::{Assessment, assess};
use super::choices::{self, Tally};
use super::coverage::Exercised;
use super::keeper::Keeper;
use super::steps::StepEvidence;
use super::tokens::{self, Logits, Tokens};
use super::{Judged, Settings, below_floor};
use crate::error::{Error, Result};
use crate::files::digest;
use crate::plan::{
    Answer, Breach, Choices, Event, Expectations, Expected, Flow, Halt, Holds, Part, Plan, Port, Reference,
    RequestId, StageId, StageOutput, StageReport, StageSink, Status,
};
use crate::tensor::Tensor;

/// Beyond this many stages of a case, only those that fail are drawn.
const DRAWN_STAGES: usize = 2000;

#[derive(Default)]
struct RequestState<'a> {
    /// `None` once the request has ended.
    expectations: Option<Box<dyn Expectations + 'a>>,
    /// The integer stages that have passed.
    plans: HashMap<Holds, Tensor>,
    logits: Option<Logits>,
    have_logits_failed: bool,
    tokens: Tokens,
}

#[derive(Default)]
pub struct Ended {
    pub has_breach: bool,
    pub exercised: Exercised,
    /// Whether the fast path was not enough.
    pub is_in_doubt: bool,
    pub open: Vec<below_floor::OpenStage>,
}

pub struct CaseJudge<'a> {
    plan: &'a Plan,
    settings: Settings<'a>,
    requests: Vec<RequestState<'a>>,
    /// The planned stages that have not arrived, each with those that it depends on.
    awaited: HashMap<StageId, Vec<StageId>>,
    parts: HashMap<&'a StageId, &'a Part>,
    /// The stages that are wrong in themselves.
    failed: HashSet<StageId>,
    /// Of the stages of requests that are run again.
    digests: HashMap<StageId, String>,
    choices: Tally,
    steps: StepEvidence,
    keeper: Option<Keeper>,
    drawn: usize,
    /// Whether no earlier case had a breach.
    is_run_clean: bool,
    ended: Ended,
    /// Why the remaining stages were not run.
    stopped: Option<String>,
}

fn out_of_step(port: impl std::fmt::Display, reference: &str) -> Error {
    Error::Environment(format!(
        "the port gave `{port}` where the reference has {reference}. The two disagree on this model's stages."
    ))
}

impl<'a> CaseJudge<'a> {
    pub fn new(
        plan: &'a Plan,
        reference: &'a dyn Reference,
        settings: Settings<'a>,
        is_run_clean: bool,
    ) -> Result<Self> {
        let open = |request| {
            Ok(RequestState { expectations: Some(reference.open(plan, request)?), ..RequestState::default() })
        };
        Ok(Self {
            plan,
            settings,
            requests: (0..plan.requests.len()).map(open).collect::<Result<_>>()?,
            awaited: plan.stages().map(|stage| (stage.id.clone(), stage.depends.clone())).collect(),
            parts: plan.stages().filter_map(|stage| Some((&stage.id, stage.part.as_ref()?))).collect(),
            failed: HashSet::new(),
            digests: HashMap::new(),
            choices: Tally::default(),
            steps: StepEvidence::default(),
            keeper: settings.folder.map(|folder| Keeper::new(folder, &plan.name)),
            drawn: 0,
            is_run_clean,
            ended: Ended::default(),
            stopped: None,
        })
    }

    pub fn judge(mut self, port: &mut dyn Port) -> Result<Ended> {
        match port.run(self.plan, &mut self) {
            // A port that goes on from its own wrong plan may find that nothing fits any more.
            Err(Halt::Failed(Error::Input(reason))) if self.ended.has_breach => {
                self.stopped = Some(format!("the port stopped: {reason}"))
            }
            Err(Halt::Failed(error)) => return Err(error),
            Err(Halt::Stopped) | Ok(()) => {}
        }
        self.choices
            .note(&self.plan.name)
            .into_iter()
            .for_each(|note| self.settings.events.send(Event::Note(note)));
        self.settings.events.send(Event::CaseEnded { case: self.plan.case, reason: self.stopped });
        Ok(self.ended)
    }

    /// Takes a stage off the plan, and gives those that it depends on.
    fn arrive(&mut self, stage: &StageId) -> Result<Vec<StageId>> {
        let (plan, events) = (self.plan, self.settings.events);
        events.send(Event::Activity(format!("{}: {}", plan.name, plan.name_of(stage))));
        let tokens_chosen = self.requests[stage.request].tokens.steps.len();
        if stage.step > 0 && stage.step == tokens_chosen && !self.awaited.contains_key(stage) {
            let step: Vec<_> = plan.requests[stage.request].decode_step(stage.step).collect();
            let stages = step.iter().map(|stage| StageReport::planned(plan, stage)).collect();
            events.send(Event::PlanGrew { case: plan.case, stages });
            self.awaited.extend(step.into_iter().map(|stage| (stage.id, stage.depends)));
            self.ended.exercised.has_decoded = true;
        }
        self.awaited.remove(stage).ok_or_else(|| out_of_step(stage, "no such stage"))
    }

    /// The reference's side of the stage that has just arrived.
    fn expect(&mut self, stage: &StageId) -> Result<Expected> {
        let next = self.requests[stage.request].expectations.as_mut().map(|reference| reference.next());
        let mut expected = next.transpose()?.flatten().ok_or_else(|| out_of_step(stage, "ended"))?;
        expected.stage.request = stage.request;
        if expected.stage != *stage {
            return Err(out_of_step(stage, &format!("`{}`", expected.stage)));
        }
        Ok(expected)
    }

    fn hold(&mut self, output: &StageOutput<'_>, expected: &Expected) -> Result<()> {
        let (Some(keeper), name) = (&mut self.keeper, self.plan.name_of(&output.id)) else { return Ok(()) };
        let whose = self.parts.get(&output.id).map(|part| format!("@{}.{}", part.request, part.positions[0]));
        let name = name + &whose.unwrap_or_default();
        match output.reload.clone().zip(expected.reload.clone()) {
            Some((actual, reference)) => keeper.remember(&name, actual, reference),
            None => keeper.hold(&name, &output.tensor, &expected.truth)?,
        }
        Ok(())
    }

    /// The result goes out before anything is written or diagnosed, so that neither can lose it.
    fn publish(&mut self, report: StageReport, breach: Option<Breach>) {
        let (name, events) = (self.plan.name_of(&report.id), self.settings.events);
        let report = Box::new(StageReport { name: name.clone(), ..report });
        events.send(Event::Stage { case: self.plan.case, report });
        if let Some(breach) = breach {
            self.ended.has_breach = true;
            self.stopped = Some(format!("the run stopped at {name}"));
            events.send(Event::Breach(Box::new(breach.placed(&self.plan.name, &name))));
        }
    }

    /// Writes what is held if the stage failed, and says whether to go on.
    fn settle(&mut self, has_failed: bool) -> Flow {
        if has_failed || self.settings.keep_tensors {
            match self.keeper.as_mut().map(Keeper::flush) {
                // The breach stands without its tensors.
                Some(Err(error)) if self.ended.has_breach => {
                    self.keeper = None;
                    self.settings
                        .events
                        .send(Event::Warning(format!("this case's tensors were not kept: {error}")));
                }
                flushed => flushed.unwrap_or(Ok(()))?,
            }
        }
        if has_failed && !self.settings.finish_case { Err(Halt::Stopped) } else { Ok(()) }
    }

    fn tokens(&mut self, output: &StageOutput<'_>) -> Flow {
        let (stage, vocabulary) = (&output.id, self.settings.vocabulary);
        let state = &mut self.requests[stage.request];
        state.expectations = None;
        let listed: Vec<u32> = output.tensor.to_indexes().into_iter().map(|token| token as u32).collect();
        let may_end = listed.len() >= self.plan.requests[stage.request].least_tokens;
        let end_tokens = vocabulary.map_or(&[][..], |vocabulary| vocabulary.end_tokens());
        let (report, breach) = state.tokens.verdict(stage, &listed, end_tokens, may_end);

        let spell =
            |tokens: &[u32]| vocabulary.map(|vocabulary| vocabulary.spell(tokens)).unwrap_or_default();
        let mut steps = std::mem::take(&mut state.tokens.steps);
        for step in &mut steps {
            (step.text, step.reference_text) = (spell(&[step.token]), spell(&[step.reference]));
        }
        let own: Vec<u32> = steps.iter().map(|step| step.token).collect();
        let reference: Vec<u32> = steps.iter().map(|step| step.reference).collect();
        let name = self.plan.name_of(stage);
        let answer =
            Answer { stage: name.clone(), text: spell(&own), reference_text: spell(&reference), steps };
        self.settings.events.send(Event::Answer { case: self.plan.case, answer });

        let has_failed = breach.is_some();
        self.publish(report, breach);
        if let Some(keeper) = &mut self.keeper {
            let ids =
                |tokens: &[u32]| Tensor::index_vector(tokens.iter().map(|&token| token as usize).collect());
            keeper.hold(&name, &ids(&own), &ids(&reference))?;
        }
        self.settle(has_failed)
    }

    /// The same request, run again, may not differ in a single bit.
    fn check_repeat(&mut self, output: &StageOutput<'_>, assessment: &mut Assessment) {
        let (request, requests) = (output.id.request, &self.plan.requests);
        let digest = || digest::of(output.tensor.bytes());
        if requests.iter().any(|other| other.repeats == Some(request)) {
            self.digests.insert(output.id.clone(), digest());
        }
        let first = requests[request].repeats.map(|first| output.id.clone().of_request(first));
        let earlier = first.and_then(|first| self.digests.get(&first));
        if earlier.is_some_and(|earlier| *earlier != digest()) && assessment.breach.is_none() {
            assessment.is_own = false;
            assessment.fail(Breach::new("is not bit-identical to the first run of the same request.".into()));
        }
    }

    fn assess(
        &mut self,
        output: &StageOutput<'_>,
        expected: &Expected,
        choices: Option<Choices>,
        depends: &[StageId],
    ) -> Result<Assessment> {
        let mut assessment = assess(&output.tensor, expected, self.settings.fixed_limit);
        if let Some(choices) = choices {
            self.choices.judge(choices, &mut assessment);
        }
        if !self.requests[output.id.request].have_logits_failed {
            tokens::hold_to_truth(&expected.margins, &mut assessment);
        }
        self.check_repeat(output, &mut assessment);
        if let Some(cause) = depends.iter().find(|stage| self.failed.contains(stage)) {
            assessment.breach = None;
            assessment.report.skip(&format!("it depends on {cause}, which failed"));
        }
        if let Some(expectations) = self.requests[output.id.request].expectations.as_deref()
            && self.settings.below_floor
        {
            self.ended.is_in_doubt |= below_floor::test(
                &mut assessment,
                expected,
                expectations,
                self.plan,
                &mut self.ended.open,
                self.settings.events,
            )?;
        }
        // Evidence adds up within a request, so that the others of a flat step do not dilute it.
        let in_request =
            |part: &&Part| output.id.holds.clone().in_step(part.positions[0]).of_request(part.request);
        self.steps.judge(
            self.parts.get(&output.id).map(in_request).as_ref().unwrap_or(&output.id),
            &mut assessment,
        );
        if self.settings.is_fast_path {
            self.ended.is_in_doubt |=
                assessment.report.status != Status::Pass || assessment.is_near_a_limit();
        }
        if let Some(expectations) = self.requests[output.id.request].expectations.as_deref()
            && expected.chained.is_none()
            && assessment.fits
            && assessment.is_near_a_limit()
        {
            let mut in_full = expected.clone();
            expectations.add_totals(&mut in_full)?;
            assessment.in_total(&in_full, None);
        }
        assessment.report.label = output.label.map(str::to_owned);
        // Decode steps are many, so only those that fail are drawn.
        if assessment.breach.is_some()
            || self.settings.draws && output.id.step == 0 && self.drawn < DRAWN_STAGES
        {
            self.drawn += 1;
            assessment.report.detail = Some(assessment.detail(expected));
        }
        if let Some(breach) = &mut assessment.breach {
            breach.span.clone_from(&expected.span);
            self.failed.extend(assessment.is_own.then(|| output.id.clone()));
        }
        Ok(assessment)
    }

    /// Keeps what later stages are judged or explained by.
    fn remember(&mut self, output: &StageOutput<'_>, expected: &Expected, assessment: &Assessment) {
        let (state, holds) = (&mut self.requests[output.id.request], &output.id.holds);
        let passed = assessment.report.status == Status::Pass;
        state.have_logits_failed |= holds.is_logits() && !passed;
        if *holds == Holds::Logits && assessment.fits {
            state.logits = Some(Logits::new(&output.tensor, expected, passed));
        }
        if passed && matches!(holds, Holds::WindowBounds | Holds::FrameBounds) {
            state.plans.insert(holds.clone(), expected.truth.clone());
        }
    }

    fn explain(
        &self,
        output: &StageOutput<'_>,
        expected: &Expected,
        assessment: &Assessment,
        is_first: bool,
    ) -> Result<()> {
        let state = &self.requests[output.id.request];
        let (Some(explain), Some(breach), Some(expectations)) =
            (self.settings.explain, &assessment.breach, state.expectations.as_deref())
        else {
            return Ok(());
        };
        let mut breach = breach.clone().placed(&self.plan.name, &self.plan.name_of(&output.id));
        explain(
            &Judged { output, expected, assessment, expectations, plans: &state.plans, is_first },
            &mut breach,
        )?;
        let router = breach.router.take().and_then(|router| {
            let is_beside = |id: &StageId| (id.request, id.step) == (output.id.request, output.id.step);
            self.plan.stages().find(|stage| is_beside(&stage.id) && stage.modules.last() == Some(&router))
        });
        self.settings.events.send(Event::Breach(Box::new(breach)));
        if let Some(router) = router {
            let (case, from, to) = (self.plan.case, output.id.clone(), router.id.clone());
            self.settings.events.send(Event::BreachMoved { case, from, to });
        }
        Ok(())
    }
}

impl StageSink for CaseJudge<'_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        let stage = &output.id;
        let depends = self.arrive(stage)?;
        if stage.holds == Holds::Tokens {
            return self.tokens(&output).map(|()| None);
        }
        let mut expected = self.expect(stage)?;
        self.ended.exercised.add_experts(std::mem::take(&mut expected.experts));
        let choices = match &mut self.requests[stage.request].expectations {
            Some(reference) => choices::settle(&mut **reference, &output.tensor, &mut expected)?,
            None => None,
        };
        let assessment = self.assess(&output, &expected, choices, &depends)?;
        if self.ended.is_in_doubt {
            return Err(Halt::Stopped);
        }
        self.remember(&output, &expected, &assessment);

        let is_first = self.is_run_clean && !self.ended.has_breach;
        self.publish(assessment.report.clone(), assessment.breach.clone());
        self.hold(&output, &expected)?;
        let flow = self.settle(assessment.breach.is_some());
        self.explain(&output, &expected, &assessment, is_first)?;
        flow?;

        if !assessment.fits {
            if stage.holds.stands_alone() {
                return Ok(None);
            }
            self.stopped =
                Some(format!("it depends on the shape of {}, which is wrong", self.plan.name_of(stage)));
            return Err(Halt::Stopped);
        }
        let reference = self.requests[stage.request].expectations.as_mut();
        let replacement =
            reference.map(|reference| reference.supply(&assessment.actual)).transpose()?.flatten();
        Ok(replacement.map(|tensor| tensor.reshape(output.tensor.shape())))
    }

    fn missing(&mut self, stage: StageId) -> Flow {
        self.arrive(&stage)?;
        self.expect(&stage)?;
        let message = "is in the reference, and missing from the candidate.".to_owned();
        let report = StageReport {
            status: Status::Fail,
            reason: Some(message.clone()),
            ..StageReport::not_run(&stage)
        };
        self.publish(report, Some(Breach::new(message)));
        self.settle(true)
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
