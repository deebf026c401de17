//! Changes one thing at a time in the smallest failing input, and says what the failure needs. Each clause rests
//! on a variant that was run.

use super::input::listed;
use super::knobs::Knob;
use super::shrink::{Part, part_of, parts_of, with_part};
use super::suspicion::Suspicion;
use super::trials::{Outcome, Trials};
use super::{Failure, Input, Symptom};
use crate::error::Result;
use crate::plan::{Status, Variation};
use crate::report::counted;

/// Under this multiple of its limit, a breach may owe its edge to the limits, which tighten with more rows.
const FAINT: f64 = 1.5;

pub struct Trigger<'t, 'a> {
    trials: &'t mut Trials<'a>,
    smallest: &'t Input,
    /// What the input needs, each with what was seen without it.
    needs: Vec<(String, String)>,
    varied: Vec<Variation>,
}

/// How a knob's value is worded.
struct Wording {
    /// Before the number, as in "with".
    lead: String,
    /// After it, as in "sequences".
    unit: String,
}

fn wording(knob: Knob, input: &Input, part: Part) -> Wording {
    let whose = if part.is_some() { " in the earlier request" } else { "" };
    let (lead, unit) = match knob {
        Knob::Sequences => ("with", "sequences".into()),
        Knob::Pictures => ("with", "pictures".into()),
        Knob::Decode => ("with", "decode steps".into()),
        Knob::Chunk(at) if input.chunks.len() > 1 => ("with", format!("tokens in chunk {}", at + 1)),
        Knob::Chunk(_) if !input.pictures.is_empty() => ("with", "tokens of text".into()),
        Knob::Chunk(_) if input.decode > 0 => ("with", "prompt tokens".into()),
        Knob::Chunk(_) => ("with", "tokens".into()),
        Knob::Padding(_) => ("with", "tokens of padding".into()),
        Knob::Edge(at, axis) => {
            let which =
                if input.pictures.len() > 1 { format!("picture {}", at + 1) } else { "a picture".into() };
            return Wording {
                lead: format!("with {which}"),
                unit: format!("pixels {}{whose}", ["high", "wide"][axis]),
            };
        }
        Knob::Place(_) => ("with", "tokens before it".into()),
        Knob::Id(_) => ("with token id", String::new()),
    };
    Wording { lead: lead.into(), unit: unit + whose }
}

/// What an input does, if that is not to fail as the smallest one does.
fn unlike(outcome: &Outcome) -> Option<String> {
    match outcome {
        Outcome::Passes => Some("passes".into()),
        Outcome::FailsOtherwise(Symptom::Breach(stage)) => Some(format!("fails at {stage} instead")),
        Outcome::FailsOtherwise(Symptom::Crash) => Some("crashes instead".into()),
        Outcome::FailsOtherwise(Symptom::Hang) => Some("hangs instead".into()),
        Outcome::Fails | Outcome::Unknown => None,
    }
}

/// As in "15 passes" and "15 and 17 pass".
fn saying(values: &[usize], of_one: &str, of_several: &str) -> Option<String> {
    let verb = if values.len() == 1 { of_one } else { of_several };
    (!values.is_empty()).then(|| format!("{} {verb}", listed(values.iter().copied())))
}

impl<'t, 'a> Trigger<'t, 'a> {
    pub fn new(trials: &'t mut Trials<'a>, smallest: &'t Input) -> Self {
        Self { trials, smallest, needs: Vec::new(), varied: Vec::new() }
    }

    fn vary(&mut self, input: Option<Input>) -> Result<Outcome> {
        let space = self.trials.space;
        let Some(input) = input.map(|input| input.tidied(space)).filter(|input| space.holds(input)) else {
            return Ok(Outcome::Unknown);
        };
        let (outcome, text) = (self.trials.outcome(&input)?, input.to_string());
        if outcome != Outcome::Unknown && self.varied.iter().all(|known| known.input != text) {
            let status = if outcome == Outcome::Passes { Status::Pass } else { Status::Fail };
            self.varied.push(Variation { input: text, status });
        }
        Ok(outcome)
    }

    /// Adds a need, if the variant that lacks it does not fail alike. `lacking` names that variant.
    fn contrast(&mut self, variant: Option<Input>, need: String, lacking: &str) -> Result<bool> {
        let seen = unlike(&self.vary(variant)?).map(|verb| (need, format!("{lacking} {verb}")));
        self.needs.extend(seen.clone());
        Ok(seen.is_some())
    }

    /// The kinds of input that it needs, whatever their sizes.
    fn kinds(&mut self) -> Result<()> {
        let input = self.smallest;
        let this = || input.clone();
        if !input.earlier.is_empty() {
            let before = match &input.earlier[..] {
                [only] if only.seed == input.seed => {
                    format!("an earlier request of {only} that begins alike")
                }
                [only] => format!("an earlier request of {only}"),
                several => counted(several.len(), "earlier request"),
            };
            self.contrast(
                Some(Input { earlier: Vec::new(), ..this() }),
                format!("only after {before}"),
                "alone it",
            )?;
        }
        if input.decode > 0 {
            let is_prefilled = self.trials.space.decode_extends_prompt
                && self.contrast(
                    Some(input.prefilling(input.decode)),
                    "only in decode".into(),
                    "as one prompt it",
                )?;
            if !is_prefilled && input.decode == 1 {
                self.contrast(Some(this().decoding(0)), "only in decode".into(), "the prompt alone")?;
            }
        }
        if input.chunks.len() > 1 {
            let need = format!("only with the prompt in {} chunks", input.chunks.len());
            self.contrast(Some(input.unchunked()), need, "in one piece it")?;
        }
        if input.padding.iter().any(|&padding| padding > 0) {
            let even = Input { padding: vec![0; input.padding.len()], ..this() };
            self.contrast(Some(even), "only in a batch with padding".into(), "with equal lengths it")?;
        }
        if input.pictures.len() == 1 {
            let text = Input { pictures: Vec::new(), ..this() };
            self.contrast(Some(text), "only with a picture".into(), "text alone")?;
        }
        Ok(())
    }

    fn knob(&mut self, part: Part, knob: Knob) -> Result<()> {
        let (whole, space) = (self.smallest, self.trials.space);
        let own = part_of(whole, part);
        let (value, least) = (knob.value(own).unwrap_or(0), knob.least(own, space));
        let is_a_kind = match knob {
            Knob::Decode | Knob::Pictures | Knob::Padding(_) => value == 1,
            Knob::Sequences => value == 2 && own.padding.iter().any(|&padding| padding > 0),
            _ => false,
        };
        let is_id = matches!(knob, Knob::Id(_));
        // A failure at one length only is worth saying, even if no length is shorter.
        let is_length = knob == Knob::Chunk(0) && part.is_none() && own.chunks.len() == 1;
        if is_a_kind || value <= least && !is_id && !is_length {
            return Ok(());
        }
        let turned =
            |value: usize| knob.set(own, value, space).map(|changed| with_part(whole, part, changed));
        let (mut failing, mut passing) = (Vec::new(), Vec::new());
        for other in knob.above(value, space, self.trials.is_dear()) {
            match self.vary(turned(other))? {
                Outcome::Passes => passing.push(other),
                Outcome::Unknown => {}
                Outcome::Fails | Outcome::FailsOtherwise(_) => failing.push(other),
            }
        }
        let Wording { lead, unit } = wording(knob, own, part);
        let unit = if value == 1 { unit.replacen("tokens", "token", 1) } else { unit };
        let is_threshold = passing.is_empty() && !failing.is_empty();
        let need = match knob {
            Knob::Chunk(_) if is_threshold => format!("from {value} {unit} on"),
            _ if is_threshold => format!("{lead} {value} or more {unit}"),
            _ => format!("{lead} {value} {unit}"),
        };
        let name = space.name_of(value as u32).filter(|_| is_id && !is_threshold);
        let need = name
            .map_or_else(|| need.trim_end().to_owned(), |name| format!("{}, the {name}", need.trim_end()));
        let below =
            (least..value).rev().take(if is_id { 64 } else { 1 }).find(|&lower| turned(lower).is_some());
        let mut seen = Vec::new();
        if let Some(lower) = below {
            match self.vary(turned(lower))? {
                Outcome::Passes => passing.insert(0, lower),
                other => seen.extend(unlike(&other).map(|verb| format!("{lower} {verb}"))),
            }
        }
        seen.extend(saying(&passing, "passes", "pass"));
        if !seen.is_empty() {
            seen.extend(saying(&failing, "fails too", "fail too").filter(|_| !is_threshold));
            self.needs.push((need, seen.join("; ")));
        }
        Ok(())
    }

    fn caveats(&mut self, failure: &Failure) -> Result<Vec<String>> {
        let mut caveats = Vec::new();
        if self.trials.runs > 1 && !self.needs.is_empty() {
            caveats.push(format!("What passes did so {} times", self.trials.runs));
        }
        let draws = self.trials.draws_for(self.smallest);
        if self.trials.is_out_of_time {
            caveats.push("Shrinking ran out of time, so a smaller input may fail too".into());
        } else if self.trials.runs == 1 && !self.trials.fails_afresh(self.smallest, draws)? {
            caveats.push("It also depends on the values: other tokens in the same shape pass".into());
        }
        if (failure.is_below_floor || failure.excess < FAINT) && !self.needs.is_empty() {
            caveats.push("The error is near its limit, so what passes may have the fault too".into());
        }
        Ok(caveats)
    }

    /// The sentence, and the variants that it rests on.
    pub fn describe(mut self, suspicion: &Suspicion, failure: &Failure) -> Result<(String, Vec<Variation>)> {
        let verb = match failure.symptom {
            Symptom::Breach(_) => "fails",
            Symptom::Crash => "crashes",
            Symptom::Hang => "hangs",
        };
        if suspicion.is_spoiled {
            let sentence = format!(
                "is not deterministic: it now {verb} on an input that it passed, so it keeps something of earlier \
                 requests. Hunt it as a file, with --port python, to have those shrunk"
            );
            return Ok((sentence, Vec::new()));
        }
        self.kinds()?;
        for part in parts_of(self.smallest) {
            Knob::all_of(part_of(self.smallest, part))
                .into_iter()
                .try_for_each(|knob| self.knob(part, knob))?;
        }
        let finding = match &self.needs[..] {
            [] => format!("{verb} on the smallest input that was tried: {}", self.smallest),
            [(need, seen)] => format!("{verb} {need}; {seen}"),
            several => {
                let clauses: Vec<String> =
                    several.iter().map(|(need, seen)| format!("{need} ({seen})")).collect();
                format!("{verb} {}", clauses.join(", "))
            }
        };
        let finding = match self.trials.chance {
            Some((failed, runs)) => {
                format!("is not deterministic: one input failed in {failed} of {runs} runs. It {finding}")
            }
            None if suspicion.has_two_answers => {
                format!("is not deterministic: one input has had two answers. It {finding}")
            }
            None => finding,
        };
        let sentences = [vec![finding], self.caveats(failure)?].concat();
        Ok((sentences.join(". "), self.varied))
    }
}
