//! A built-in family's engine as the subject of a hunt. It takes text and pictures, and chooses its own tokens.

use std::collections::HashMap;

use super::calls::find;
use super::stepped::unless_refused;
use super::{Named, SMALLEST, attempt_of, hunt, judge_quietly, narrow, pictures_of};
use crate::commands::first_stages::FirstStages;
use crate::commands::run::Run;
use crate::error::{Result, refuse};
use crate::formats::dump::{self, Dump};
use crate::hunt::{Attempt, Care, Ending, Input, Space, Subject};
use crate::plan::provenance::{Inputs, Provenance};
use crate::plan::request::{Picture, Request};
use crate::plan::{
    Action, Case, CaseRequest, Event, Events, Flow, Plan, Port, RequestId, StageOutput, StageSink,
};
use crate::ports::iree::LiveEngine;
use crate::ports::iree::prompt::Prompter;
use crate::references::oracle::{FamilyOracle, Passes};
use crate::tensor::Tensor;

const LABELS: [&str; 12] = ["1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12"];
const ENOUGH_WORDS: usize = 64;

struct BuiltIn<'s> {
    engine: LiveEngine<'s>,
    oracle: FamilyOracle<'s>,
    space: Space,
    words: HashMap<u32, String>,
}

/// A case's requests in groups. Each group is admitted together, once the one before it has ended.
type Groups = Vec<Vec<Request>>;

fn case_of(name: &'static str, groups: &Groups) -> Case {
    let (count, mut requests, mut actions) = (groups.iter().flatten().count(), Vec::new(), Vec::new());
    for group in groups {
        for request in group {
            actions.push(Action::Admit(requests.len()));
            let label = if count == 1 { "" } else { LABELS[requests.len()] };
            requests.push(CaseRequest { label, request: request.clone(), repeats: None });
        }
        actions.push(Action::Drain);
    }
    Case { name, requests, actions }
}

/// As tensors: each request's text, its pictures' files, and its group and number of new tokens.
fn saved(groups: &Groups) -> Named {
    let bytes = |bytes: &[u8]| Tensor::new(&[bytes.len()], bytes.to_vec());
    let requests =
        groups.iter().enumerate().flat_map(|(group, requests)| requests.iter().map(move |one| (group, one)));
    let mut tensors = Named::new();
    for (at, (group, request)) in requests.enumerate() {
        let mut add = |name: &str, tensor: Tensor| tensors.push((format!("request.{at}.{name}"), tensor));
        add("text", bytes(request.text().as_bytes()));
        add("group", Tensor::index_vector(vec![group]));
        add("new_tokens", Tensor::index_vector(vec![request.max_new_tokens]));
        (0..).zip(&request.pictures).for_each(|(at, file)| add(&format!("picture.{at}"), bytes(&file.bytes)));
    }
    tensors
}

fn restored(tensors: &Named) -> Groups {
    let request = |at: usize| {
        let part = |name: &str| find(tensors, &format!("request.{at}.{name}"));
        let number = |name: &str| part(name)?.to_indexes().first().copied();
        let picture = |at| {
            Some(Picture {
                name: format!("picture {}", at + 1),
                bytes: part(&format!("picture.{at}"))?.bytes().into(),
            })
        };
        let text = String::from_utf8_lossy(part("text")?.bytes());
        let new_tokens = number("new_tokens").filter(|&count| count > 0)?;
        Some((
            number("group")?,
            Request::user_turn((0..).map_while(picture).collect(), None, &text, new_tokens),
        ))
    };
    let requests: Vec<(usize, Request)> = (0..LABELS.len()).map_while(request).collect();
    requests
        .chunk_by(|a, b| a.0 == b.0)
        .map(|group| group.iter().map(|(_, one)| one.clone()).collect())
        .collect()
}

/// The tokens that spell a word, or a part of one, and so survive being written out.
fn words_of(prompter: &Prompter, ids: &[u32]) -> HashMap<u32, String> {
    let is_spelt_back =
        |(id, text): &(u32, String)| prompter.encode(text, false).is_ok_and(|ids| ids.contains(id));
    let spelt = ids.iter().map(|&id| (id, prompter.decode(&[id]))).filter(is_spelt_back);
    let is_plain = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let (whole, parts): (HashMap<_, _>, HashMap<_, _>) = spelt
        .filter(|(_, text)| is_plain(text.strip_prefix(' ').unwrap_or(text)))
        .partition(|(_, text)| text.starts_with(' '));
    if whole.len() >= ENOUGH_WORDS { whole } else { whole.into_iter().chain(parts).collect() }
}

/// Keeps what the port hands over.
struct Keeping<'a, P: ?Sized> {
    inner: &'a mut P,
    plan: Option<&'a Plan>,
    kept: &'a mut Named,
}

impl Port for Keeping<'_, dyn Port + '_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        self.inner.run(plan, &mut Keeping { inner: sink, plan: Some(plan), kept: self.kept })
    }
}

impl StageSink for Keeping<'_, dyn StageSink + '_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        self.kept.extend(self.plan.map(|plan| (plan.name_of(&output.id), output.tensor.clone())));
        self.inner.stage(output)
    }

    fn token(&mut self, request: RequestId, token: u32) -> Flow<u32> {
        self.inner.token(request, token)
    }
}

impl BuiltIn<'_> {
    fn length_of(&self, text: &str) -> Result<usize> {
        Ok(self.engine.model().prepare(&Request::user_turn(Vec::new(), None, text, 1))?.ids.len())
    }

    /// A text that the template and the tokenizer make just as long as the sequence's prompt.
    fn text_of(&self, input: &Input, sequence: usize) -> Result<Option<String>> {
        let (wanted, prompter) = (input.length(sequence) - input.decode, &self.engine.model().prompter);
        let spell =
            |id: u32| self.words.get(&id).cloned().or_else(|| prompter.token_text(id)).unwrap_or_default();
        let longer = input.clone().decoding(input.decode + wanted + ENOUGH_WORDS);
        let words: Vec<String> = longer.tokens(sequence, &self.space).into_iter().map(spell).collect();
        // Words may join or part as they are tokenized, so each addition is measured.
        let (mut text, mut rest, mut count) =
            (String::new(), &words[..], wanted + 1 - self.space.least_tokens);
        while !rest.is_empty() {
            count = count.min(rest.len());
            let longer = text.clone() + &rest[..count].concat();
            match unless_refused(self.length_of(&longer))? {
                Some(length) if length == wanted => return Ok(Some(longer)),
                Some(length) if length < wanted => {
                    (text, rest, count) = (longer, &rest[count..], wanted - length)
                }
                _ if count > 1 => count /= 2,
                _ => rest = &rest[1..],
            }
        }
        Ok(None)
    }

    fn groups_of(&self, input: &Input) -> Result<Option<Groups>> {
        let mut groups = Groups::new();
        for input in input.earlier.iter().chain([input]) {
            let mut group = Vec::new();
            for sequence in 0..input.padding.len() {
                let Some(text) = self.text_of(input, sequence)? else { return Ok(None) };
                let pictures = if sequence == 0 { pictures_of(input) } else { Vec::new() };
                group.push(Request::user_turn(pictures, None, &text, input.decode + 1));
            }
            groups.push(group);
        }
        Ok((groups.iter().flatten().count() <= LABELS.len()).then_some(groups))
    }
}

impl Subject for BuiltIn<'_> {
    fn attempt(&mut self, input: &Input, care: Care) -> Result<Attempt> {
        let Some(groups) = self.groups_of(input)? else { return Ok(Attempt::Invalid) };
        let (cases, mut kept) = ([case_of(SMALLEST, &groups)], Named::new());
        let asked = self.engine.asking(&cases);
        let reference = self.oracle.asked_for(asked, Passes::default());
        let judged = self.engine.schedule(&cases).and_then(|mut engine| {
            let mut port = Keeping { inner: &mut engine as &mut dyn Port, plan: None, kept: &mut kept };
            judge_quietly(&mut port, &reference, Some(asked.vocabulary), care)
        });
        let Some(report) = unless_refused(judged)? else { return Ok(Attempt::Invalid) };
        // An end token has cut it short of the shape that it was meant to have.
        let steps = report.stages().map(|stage| stage.id.step).max().unwrap_or(0);
        if report.first_breach.is_none() && steps < input.decode {
            return Ok(Attempt::Invalid);
        }
        Ok(attempt_of(report, dump::digest_of(&kept), || [saved(&groups), kept].concat()))
    }

    /// Every case starts with an empty cache.
    fn can_restart(&self) -> bool {
        true
    }

    fn restart(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Run<'_> {
    fn hunted_cases(&self, port: &mut BuiltIn<'_>, budget: crate::hunt::Budget) -> Result<Vec<Case>> {
        let model = port.oracle.edges()?;
        let mut space = Space::of(&model, Some(port.engine.most_tokens), None);
        port.words = words_of(&port.engine.model().prompter, &space.ordinary_tokens);
        space.ordinary_tokens.retain(|id| port.words.contains_key(id));
        space.special_tokens.retain(|(_, id)| port.engine.model().prompter.token_text(*id).is_some());
        space.least_tokens = port.length_of("a")?;
        if space.ordinary_tokens.is_empty() || space.least_tokens + 2 > space.most_tokens {
            refuse!(
                "no text fits: the chat template alone has {} tokens. Raise --max-tokens.",
                space.least_tokens - 1
            );
        }
        // One more than there are slots has to wait for one.
        (space.most_sequences, space.can_chunk, space.can_pad) = (port.engine.slots() + 1, false, true);
        narrow(&mut space, self.args, &[], self.reporter);
        port.space = space.clone();
        match hunt(port, &space, budget, self.reporter)? {
            Ending::Found(failure) => Ok(vec![case_of(SMALLEST, &restored(&failure.trace))]),
            Ending::Clean(shown) => {
                let case = |(name, input)| Ok(port.groups_of(&input)?.map(|groups| case_of(name, &groups)));
                shown.into_iter().map(case).filter_map(Result::transpose).collect()
            }
        }
    }

    pub(super) fn drive_engine(&self, engine: LiveEngine<'_>, events: &FirstStages<'_>) -> Result<()> {
        let oracle = self.load_family_oracle(engine.asking(&[]))?;
        let mut port = BuiltIn { engine, oracle, space: Space::default(), words: HashMap::new() };
        let cases = match (self.args.hunt, self.saved_inputs()) {
            (Some(budget), _) => self.hunted_cases(&mut port, budget)?,
            (None, path) => {
                let groups =
                    path.map(|path| Dump::open(path)?.tensors()).transpose()?.map(|saved| restored(&saved));
                let Some(groups) = groups.filter(|groups| !groups.is_empty()) else {
                    refuse!(
                        "--inputs has no requests for a built-in port. Give the smallest.safetensors of a hunt of one, \
                         or choose --port stablehlo or --port python."
                    );
                };
                vec![case_of("saved", &groups)]
            }
        };
        self.reporter.send(Event::Provenance(Provenance::Inputs(Inputs::Cases(Case::hashes(&cases)))));
        let asked = port.engine.asking(&cases);
        let reference = port.oracle.asked_for(asked, self.passes());
        self.judge_against(&mut port.engine.schedule(&cases)?, &reference, Some(asked.vocabulary), events)
    }
}
