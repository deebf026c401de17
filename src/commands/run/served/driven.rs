//! A server on prompts of ids that a hunt has chosen, or saved.

use std::path::Path;

use super::precision::Precision;
use super::sides::{Against, Given, logprobs};
use super::state::{Progress, ServedRun};
use crate::commands::run::live::{self, Named, SMALLEST, attempt_of, judge_quietly};
use crate::error::{Error, Result, refuse};
use crate::files::digest;
use crate::formats::dump::Dump;
use crate::hunt::{Attempt, Budget, Care, Ending, Failure, Input, Space, Subject, Symptom};
use crate::plan::served::{Abilities, Arithmetic, Prompt, Question, Reply};
use crate::ports::live::Feature;
use crate::ports::openai::Server;
use crate::references::oracle::{Demand, ServedCase, ServerOracle};
use crate::tensor::Tensor;

const MOST_AT_ONCE: usize = 17;
/// The last new token has a place too, and some servers keep one free.
const SPARE_PLACES: usize = 2;

/// The questions of a group are sent at once, when the group before it has been answered. The last is judged.
struct Groups(Vec<Vec<Question>>);

impl Groups {
    fn of(input: &Input, space: &Space) -> Self {
        let question = |input: &Input, sequence: usize| {
            let mut ids = input.tokens(sequence, space);
            ids.truncate(ids.len() - input.decode);
            Question { prompt: Prompt::Ids(ids), new_tokens: input.decode + 1, scores_prompt: false }
        };
        let group = |input: &Input| (0..input.padding.len()).map(|at| question(input, at)).collect();
        Self(input.earlier.iter().chain([input]).map(group).collect())
    }

    fn saved(&self) -> Named {
        let mut tensors = Named::new();
        for (group, questions) in self.0.iter().enumerate() {
            for (at, question) in questions.iter().enumerate() {
                let Prompt::Ids(ids) = &question.prompt else { continue };
                let ids = ids.iter().map(|&id| id as usize).collect();
                for (name, values) in [("ids", ids), ("new_tokens", vec![question.new_tokens])] {
                    tensors.push((format!("group.{group}.{at}.{name}"), Tensor::index_vector(values)));
                }
            }
        }
        tensors
    }

    fn restored(tensors: &Named) -> Self {
        let question = |group: usize, at: usize| {
            let values = |name: &str| {
                let name = format!("group.{group}.{at}.{name}");
                tensors.iter().find(|(own, _)| *own == name).map(|(_, tensor)| tensor.to_indexes())
            };
            let prompt = Prompt::Ids(values("ids")?.into_iter().map(|id| id as u32).collect());
            Some(Question { prompt, new_tokens: *values("new_tokens")?.first()?, scores_prompt: false })
        };
        let groups = (0..).map(|group| (0..).map_while(|at| question(group, at)).collect::<Vec<_>>());
        Self(groups.take_while(|group| !group.is_empty()).collect())
    }

    fn read(path: &Path) -> Result<Self> {
        let groups = Self::restored(&Dump::open(path)?.tensors()?);
        if groups.0.is_empty() {
            refuse!("--inputs has no requests for a server. Give the smallest.safetensors of a hunt of one.");
        }
        Ok(groups)
    }

    fn case(&self, name: &str) -> ServedCase {
        let questions = self.0.last().cloned().unwrap_or_default();
        let (name, purpose) = (name.to_owned(), "prompts that a hunt has chosen".to_owned());
        ServedCase { name, purpose, is_together: questions.len() > 1, questions, demand: Demand::Nothing }
    }
}

enum Answered {
    With(Vec<Reply>),
    Refused(String),
    Failed(String),
}

struct Hunted<'a> {
    server: &'a Server,
    oracle: &'a ServerOracle,
    abilities: &'a Abilities,
    arithmetic: Arithmetic,
    space: Space,
}

impl Hunted<'_> {
    fn ask_once(&self, groups: &Groups) -> Result<Answered> {
        let mut answered = Answered::With(Vec::new());
        // An earlier group's own faults are not the last one's.
        for group in &groups.0 {
            answered = match self.server.ask(self.abilities, group, group.len() > 1) {
                Ok(answers) => match answers.refusal {
                    Some(refusal) if refusal.is_of_the_input() => Answered::Refused(refusal.reason),
                    Some(refusal) => Answered::Failed(refusal.reason),
                    None => Answered::With(answers.replies),
                },
                Err(Error::Environment(reason)) => Answered::Failed(reason),
                Err(error) => return Err(error),
            };
        }
        Ok(answered)
    }

    /// One lost request may be the network's fault.
    fn ask(&self, groups: &Groups) -> Result<Answered> {
        match self.ask_once(groups)? {
            Answered::Failed(_) => self.ask_once(groups),
            answered => Ok(answered),
        }
    }
}

impl Subject for Hunted<'_> {
    fn attempt(&mut self, input: &Input, care: Care) -> Result<Attempt> {
        let groups = Groups::of(input, &self.space);
        let replies = match self.ask(&groups)? {
            Answered::With(replies) => replies,
            Answered::Refused(_) => return Ok(Attempt::Invalid),
            Answered::Failed(reason) => {
                let (case, breach) = live::never_given(SMALLEST, &logprobs(), reason.trim_end_matches('.'));
                let (symptom, excess, answer) = (Symptom::Crash, f64::INFINITY, String::new());
                let failure = Failure {
                    symptom,
                    excess,
                    is_below_floor: false,
                    answer,
                    case,
                    breach,
                    trace: groups.saved(),
                };
                return Ok(Attempt::Failed(Box::new(failure)));
            }
        };
        // A server's rounding changes with its batches and its prefix cache, so only its texts are its answer.
        let answer = digest::of(format!("{:?}", replies.iter().map(|reply| &reply.text).collect::<Vec<_>>()));
        let is_cut_short = replies.iter().all(|reply| reply.generated.len() <= input.decode);
        let case = groups.case(SMALLEST);
        let replies = self.oracle.read_chosen(&case.questions, replies)?;
        let given = Given::of(&replies)?;
        let plan = Progress::default().plan(&case, given.stages());
        let reference = Against { replies: &replies, plan, arithmetic: self.arithmetic };
        let report = judge_quietly(&mut given.port(), &reference, None, Care { below_floor: false, ..care })?;
        if report.first_breach.is_none() && is_cut_short {
            return Ok(Attempt::Invalid);
        }
        Ok(attempt_of(report, answer, || groups.saved()))
    }

    fn can_restart(&self) -> bool {
        false
    }

    fn restart(&mut self) -> Result<()> {
        Ok(())
    }
}

impl ServedRun<'_> {
    fn space(&self, oracle: &ServerOracle, abilities: &Abilities) -> Result<Space> {
        let mut model = oracle.model.edges()?;
        let context = [model.context, abilities.model.context].into_iter().flatten().min();
        model.context = context.map(|context| context.saturating_sub(SPARE_PLACES));
        let mut space = Space::of(&model, self.args.adapter.live.max_tokens.map(|most| most as usize), None);
        (space.most_sequences, space.can_pad) = (MOST_AT_ONCE, true);
        live::narrow(&mut space, self.args, &[Feature::Chunks, Feature::Pictures], self.reporter);
        Ok(space)
    }

    fn judge_chosen(
        &self,
        name: &str,
        groups: &Groups,
        hunted: &Hunted<'_>,
        (precision, progress): (&mut Precision, &mut Progress),
    ) -> Result<()> {
        let case = groups.case(name);
        match hunted.ask(groups)? {
            Answered::With(replies) => self.judge_case(
                &case,
                &hunted.oracle.read_chosen(&case.questions, replies)?,
                precision,
                progress,
            ),
            Answered::Refused(reason) | Answered::Failed(reason) => {
                Err(Error::Environment(format!("the server does not answer the {name} input: {reason}")))
            }
        }
    }

    /// What is left to judge of a hunt that found nothing, or `None` if it found something.
    fn hunt(
        &self,
        hunted: &mut Hunted<'_>,
        budget: Budget,
        (precision, progress): (&mut Precision, &mut Progress),
    ) -> Result<Option<Vec<(&'static str, Groups)>>> {
        let space = hunted.space.clone();
        let failure = match live::hunt(hunted, &space, budget, self.reporter)? {
            Ending::Clean(shown) => {
                return Ok(Some(
                    shown.iter().map(|(name, input)| (*name, Groups::of(input, &space))).collect(),
                ));
            }
            Ending::Found(failure) => failure,
        };
        if matches!(failure.symptom, Symptom::Breach(_)) {
            // The weights' stages have begun that case.
            let name = if self.args.adapter.artifact.is_some() { self.events.case } else { SMALLEST };
            self.judge_chosen(name, &Groups::restored(&failure.trace), hunted, (precision, progress))?;
        }
        progress.has_breach = true;
        Ok(None)
    }

    /// The first of the usual cases tells the server's precision. Unless the hunt finds a fault, it is judged too.
    pub(super) fn drive(
        &self,
        oracle: &ServerOracle,
        abilities: &Abilities,
        precision: &mut Precision,
        progress: &mut Progress,
    ) -> Result<()> {
        if abilities.ids.is_none_or(|route| route.top.is_none()) {
            refuse!(
                "this server gives no logprobs for a prompt of token ids, which a hunt needs. Use `parity run`."
            );
        }
        let saved = self.args.module.inputs.as_deref().map(Groups::read).transpose()?;
        let Some(first) = oracle.next_case(true)? else { return Ok(()) };
        let Some(replies) = self.ask(oracle, abilities, &first, progress)? else { return Ok(()) };
        if let Some(actual) = Given::of(&replies)?.logprobs() {
            precision.measure(&replies, actual, self.reporter)?;
        }
        let (server, space) = (self.server, self.space(oracle, abilities)?);
        let mut hunted = Hunted { server, oracle, abilities, arithmetic: precision.judged_as(), space };
        let chosen = match self.args.hunt {
            Some(budget) => self.hunt(&mut hunted, budget, (precision, progress))?,
            None => saved.map(|groups| vec![("saved", groups)]),
        };
        let Some(chosen) = chosen else { return Ok(()) };
        self.judge_case(&first, &replies, precision, progress)?;
        for (name, groups) in chosen {
            if !progress.has_breach || self.args.verdict.keep_going {
                self.judge_chosen(name, &groups, &hunted, (precision, progress))?;
            }
        }
        Ok(())
    }
}
