//! The cases that a stepped port's report has: a hunt's outcome, a saved input, or the suite.

use std::fs;

use super::calls::{self, IDS, MASK, find};
use super::patience::Patience;
use super::requests::{self, Steps};
use super::stepped::{Learnt, Stepped};
use super::{Named, SMALLEST, hunt, narrow};
use crate::commands::first_stages::FirstStages;
use crate::commands::run::Run;
use crate::error::{Result, refuse};
use crate::files::{self, digest};
use crate::formats::dump;
use crate::hunt::{Budget, Care, Ending, Input, Space, Symptom};
use crate::plan::provenance::{Inputs, PortFacts, Provenance};
use crate::plan::{Breach, CaseReport, Event, Events, TracedCase, TracedCases};
use crate::ports::Guide;
use crate::ports::adapter::live::LiveChild;
use crate::ports::live::StepPort;
use crate::ports::trace::{self, Trace};

/// As in `parity capture --suite`, where the last new token is not fed back.
const NEW_TOKENS: usize = 3;
const LOG: &str = "port.log";

/// By the name of its case.
type Requests<T> = Vec<(String, T)>;

#[derive(Default)]
struct Recorded {
    whole: Requests<Steps>,
    broken: Vec<(CaseReport, Breach)>,
}

impl Run<'_> {
    fn join(&self, mut child: LiveChild, map: Option<std::path::PathBuf>) -> Result<Stepped> {
        let (oracle, options) = (self.take_model()?, &self.args.adapter.live);
        self.model.set(Some(oracle.clone()));
        let model = oracle.edges()?;
        let (name, title) = (child.adapter.name, child.adapter.title);
        self.reporter.send(Event::Activity(format!("loading {title}")));
        let facts = child.facts()?.clone();
        facts
            .changes
            .iter()
            .for_each(|change| self.reporter.send(Event::Note(format!("for {title}: {change}"))));
        let described = PortFacts::Adapter { name, versions: facts.versions, changes: facts.changes };
        self.reporter.send(Event::Provenance(Provenance::Port(described)));
        let own_map = child.child.folder().join("map.toml");
        files::write(&own_map, &facts.map)?;

        let mut space = Space::of(&model, options.max_tokens.map(|most| most as usize), facts.most_tokens);
        space.most_sequences = space.most_sequences.min(facts.most_sequences.unwrap_or(usize::MAX));
        narrow(&mut space, self.args, &facts.without, self.reporter);
        Ok(Stepped {
            child,
            oracle,
            model,
            space,
            map: map.or((!facts.map.is_empty()).then_some(own_map)),
            stated_dtype: facts.dtype.or(self.args.port_args.dtype),
            can_restart: facts.can_restart,
            patience: Patience::new(options.step_seconds),
            learnt: Learnt::default(),
            seconds: 0.0,
        })
    }

    /// The user's own request, or else the inputs of `parity capture --suite`.
    fn suite(&self, port: &Stepped) -> Result<Requests<Vec<Named>>> {
        let (space, options) = (&port.space, &self.args.adapter.live);
        let request = self.args.sound.request(&self.args.media)?;
        let prompts = match &request {
            Some(request) => vec![("custom".to_owned(), port.oracle.inputs(request)?)],
            None => {
                let (cases, notes) = port.oracle.plan_suite(None)?;
                notes.into_iter().for_each(|note| self.reporter.send(Event::Note(note)));
                let inputs = |(at, name): (usize, String)| Ok((name, port.oracle.suite_inputs(at)?));
                cases.into_iter().map(|case| case.name).enumerate().map(inputs).collect::<Result<_>>()?
            }
        };
        let decode =
            if space.can_decode { self.args.media.max_new_tokens.unwrap_or(NEW_TOKENS) - 1 } else { 0 };
        let mut requests = Vec::new();
        for (name, prompt) in prompts {
            let (batch, length) =
                find(&prompt, IDS).map_or((1, 0), |ids| (ids.len() / ids.width(), ids.width()));
            let is_padded = find(&prompt, MASK).is_some_and(|mask| mask.to_indexes().contains(&0));
            let has_pictures = prompt.iter().any(|(name, _)| name.starts_with("pixel"));
            let is_ruled_out = batch > space.most_sequences
                || is_padded && !space.can_pad
                || has_pictures && options.without.contains(&crate::ports::live::Feature::Pictures)
                || options.max_tokens.is_some_and(|most| length + decode > most as usize);
            if is_ruled_out && request.is_none() {
                self.reporter.send(Event::Note(format!(
                    "left out the case {name}, which the port or the model does not take"
                )));
                continue;
            }
            let drawn = Input { padding: vec![0; batch], ..Input::prompt(decode) };
            let rows: Vec<Vec<u32>> = (0..batch).map(|sequence| drawn.tokens(sequence, space)).collect();
            let later =
                (0..decode).map(|step| rows.iter().map(|row| vec![row[step] as usize]).collect()).collect();
            requests.push((name, calls::following(prompt, later, &port.model)));
        }
        if requests.is_empty() {
            refuse!(
                "--without and --max-tokens leave none of the suite's inputs. Allow more, or give --prompt."
            );
        }
        Ok(requests)
    }

    fn saved(&self, port: &mut Stepped, path: &std::path::Path) -> Result<Requests<Vec<Named>>> {
        let requests = requests::read_calls(path)?;
        let last = requests.len() - 1;
        let name = |at: usize| if at == last { "saved".to_owned() } else { format!("earlier-{}", at + 1) };
        let named = requests
            .into_iter()
            .enumerate()
            .map(|(at, calls)| (name(at), calls::with_whole_masks(calls, &port.model)));
        Ok(named.collect())
    }

    fn record_all(&self, port: &mut Stepped, requests: Requests<Vec<Named>>) -> Result<Recorded> {
        let mut recorded = Recorded::default();
        for (name, calls) in requests {
            self.reporter.send(Event::Activity(format!("running the port on {name}")));
            let recording = port.record(&calls, crate::judge::contract::CONTRACT.hunt.second_wait)?;
            if let Some(breach) = recording.breach(&name) {
                if !port.is_valid(&calls)? {
                    refuse!(
                        "neither the port nor the model runs on the inputs of {name}. Check that they are this model's."
                    );
                }
                recorded.broken.push(breach);
                if self.args.verdict.keep_going { continue } else { break }
            }
            let steps = match port.has_two_ways(&recording.steps) {
                true => port.judge_either_way(recording.steps, Care { below_floor: false, patience: 1.0 })?.0,
                false => recording.steps,
            };
            // The first case says what the port computes in.
            port.case_of(&name, &steps)?;
            recorded.whole.push((name, steps));
        }
        Ok(recorded)
    }

    fn hunted(&self, port: &mut Stepped, budget: Budget) -> Result<Recorded> {
        if !port.model.takes_text {
            refuse!(
                "a hunt varies tokens, and this model takes none by themselves. Judge the port with `parity run`."
            );
        }
        let space = port.space.clone();
        match hunt(port, &space, budget, self.reporter)? {
            Ending::Found(failure) if matches!(failure.symptom, Symptom::Breach(_)) => {
                let steps = requests::split(failure.trace).pop().unwrap_or_default();
                Ok(Recorded { whole: vec![(SMALLEST.into(), steps)], broken: Vec::new() })
            }
            Ending::Found(failure) => {
                Ok(Recorded { whole: Vec::new(), broken: vec![(failure.case, failure.breach)] })
            }
            Ending::Clean(shown) => {
                let mut requests = Vec::new();
                for (name, input) in shown {
                    requests.extend(port.calls_of(&input)?.map(|calls| (name.to_owned(), calls)));
                }
                self.record_all(port, requests)
            }
        }
    }

    /// Under the model's names, where the port has its own.
    fn paired(&self, case: TracedCase, is_alone: bool) -> Result<TracedCase> {
        let file = if is_alone { "map.toml".to_owned() } else { format!("maps/{}.toml", case.name) };
        let Some(pairing) = self.pair_by_value(&case)? else { return Ok(case) };
        self.keep_pairing(&pairing, &case.name, &file)?;
        let trace = Trace::of(case.tensors, Some(&self.reporter.folder.join(file)))?;
        trace.into_case(&case.name, case.is_dtype_stated.then_some(case.dtype), None)
    }

    pub(super) fn drive_steps(&self, port: StepPort, events: &FirstStages<'_>) -> Result<()> {
        let StepPort { child, map, weights, digest } = port;
        let mut port = self.join(child, map)?;
        weights.as_deref().map(|weights| port.oracle.lay_over(weights)).transpose()?;
        let Recorded { mut whole, broken } = match (self.args.hunt, self.saved_inputs()) {
            (Some(budget), _) => self.hunted(&mut port, budget),
            (None, Some(path)) => {
                self.saved(&mut port, path).and_then(|saved| self.record_all(&mut port, saved))
            }
            (None, None) => self.suite(&port).and_then(|suite| self.record_all(&mut port, suite)),
        }?;
        if let Some(printed) = fs::read(port.child.log()).ok().filter(|printed| !printed.is_empty()) {
            files::write(&self.reporter.folder.join(LOG), printed)?;
        }
        if port.learnt.counts_padding {
            let note = "the port's positions count padding, as transformers' `forward` does. `generate` does not count it";
            self.reporter.send(Event::Note(note.into()));
        }
        if let (Some((name, _)), true) = (whole.first_mut(), weights.is_some()) {
            // The weights' stages have begun that case.
            *name = events.case.to_owned();
        }
        let mut cases = Vec::new();
        for (name, steps) in &whole {
            let case = port.case_of(name, steps)?;
            cases.push(if port.map.is_none() { self.paired(case, whole.len() == 1)? } else { case });
        }
        let trace = digest::of(cases.iter().map(|case| dump::digest_of(&case.tensors)).collect::<String>());
        self.reporter.send(Event::Provenance(Provenance::Inputs(Inputs::Trace {
            trace,
            weights: digest,
            request: None,
        })));
        port.learnt.dtype.into_iter().for_each(|dtype| self.reporter.send(Event::ComputesIn(dtype)));
        drop(port);
        if !cases.is_empty() {
            self.judge_started(trace::replay(TracedCases { cases: cases.into(), weights: None }), events)?;
        }
        if !broken.is_empty() {
            self.reporter.send(Event::Provisional(broken));
        }
        Ok(())
    }
}
