//! Decides whether one failure among many inputs counts, and what it takes to bring it about again.

use super::dice::Dice;
use super::input::Pin;
use super::trials::{Trials, bisect};
use super::{Attempt, Care, Failure, Input, Symptom};
use crate::error::Result;
use crate::judge::contract::CONTRACT;

/// For an input that fails by chance: how many runs measure that chance, and the most that a pass then takes.
const MEASURING_RUNS: usize = 16;
const MOST_RUNS: usize = 24;
/// A faulty variant passes all of its runs about once in e to this power.
const CERTAINTY: usize = 5;

pub struct Suspicion {
    pub input: Input,
    pub has_two_answers: bool,
    /// Whether the port now fails on an input that it has passed, and cannot be started anew.
    pub is_spoiled: bool,
}

impl Trials<'_> {
    /// Whether the input fails each time, and gives one answer.
    fn is_steady(&mut self, input: &Input) -> Result<bool> {
        let Some(first) = self.failure_of(input)? else { return Ok(false) };
        for _ in 0..2 {
            if self.failure_of(input)?.is_none_or(|again| again.answer != first.answer) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The input with enough of the requests before it to make a new port fail.
    fn with_its_history(&mut self, input: &Input, history: &[Input]) -> Result<Option<Input>> {
        let mut count = 0;
        loop {
            let earlier = [&history[history.len() - count..], &input.earlier].concat();
            let longer = Input { earlier, ..input.clone() };
            if self.is_steady(&longer)? {
                return Ok(Some(longer));
            }
            if count == history.len() {
                return Ok(None);
            }
            count = (4 * count).clamp(1, history.len());
        }
    }

    fn measure_chance(&mut self, input: &Input) -> Result<()> {
        self.is_isolated = false;
        let runs = if self.is_dear() { MEASURING_RUNS / 4 } else { MEASURING_RUNS };
        let mut failed = 1;
        for _ in 1..runs {
            failed += usize::from(self.failure_of(input)?.is_some());
        }
        self.runs = if failed == runs { 1 } else { (CERTAINTY * runs / failed).min(MOST_RUNS) };
        self.chance = (failed < runs).then_some((failed, runs));
        Ok(())
    }

    /// Chooses how trials are run. `history` has the requests since the port started, and `passed` one that passed.
    fn reproduce(
        &mut self,
        input: &Input,
        first: &Failure,
        history: &[Input],
        passed: Option<&Input>,
    ) -> Result<Suspicion> {
        let mut suspicion = Suspicion { input: input.clone(), has_two_answers: false, is_spoiled: false };
        let is_same = |again: Option<Failure>| again.is_some_and(|again| again.answer == first.answer);
        let alone = Input { earlier: Vec::new(), ..input.clone() };
        let mut stands_alone = is_same(self.failure_of(&alone)?);
        if self.subject.can_restart() {
            self.subject.restart()?;
            stands_alone = stands_alone && (self.is_dear() || is_same(self.failure_of(&alone)?));
        } else if let Some(passed) = passed {
            suspicion.is_spoiled = self.failure_of(passed)?.is_some() && self.failure_of(passed)?.is_some();
        }
        suspicion.has_two_answers = !stands_alone || suspicion.is_spoiled;
        if stands_alone || suspicion.is_spoiled {
            return Ok(Suspicion { input: alone, ..suspicion });
        }
        self.is_isolated = true;
        match self.with_its_history(input, history)? {
            Some(longer) => suspicion.input = longer,
            None => self.measure_chance(input)?,
        }
        Ok(suspicion)
    }

    /// Whether it fails on each of so many draws of fresh tokens.
    pub fn fails_afresh(&mut self, input: &Input, draws: usize) -> Result<bool> {
        for draw in 0..draws {
            if !self.fails(&input.redrawn(draw))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a breach comes again on other tokens. An ordinary one that is pinned is exchanged too.
    fn is_repeated(&mut self, input: &Input) -> Result<bool> {
        let (limits, ordinary) = (CONTRACT.hunt, &self.space.ordinary_tokens);
        let mut failed = 0;
        for draw in 0..limits.draws {
            let mut other = input.redrawn(draw);
            for pin in other.pins.iter_mut().filter(|pin| self.space.name_of(pin.id).is_none()) {
                pin.id = *Dice::of(&[other.seed, pin.id.into()]).pick(ordinary);
            }
            failed += usize::from(failed < limits.repeats && self.fails(&other)?);
        }
        Ok(failed >= limits.repeats)
    }

    /// The input with those few of its drawn tokens pinned that make it fail among any others.
    pub fn pin_tokens(&mut self, input: &Input) -> Result<Option<Input>> {
        let space = self.space;
        let of_sequence =
            |sequence| (0..).zip(input.tokens(sequence, space)).map(move |(at, id)| Pin { sequence, at, id });
        let drawn: Vec<Pin> =
            (0..input.padding.len()).flat_map(of_sequence).filter(|pin| !input.pins.contains(pin)).collect();
        let mut passing = None;
        for draw in 0..2 * CONTRACT.hunt.draws {
            if passing.is_none() && !self.fails(&input.redrawn(draw))? {
                passing = Some(input.redrawn(draw));
            }
        }
        let Some(passing) = passing else { return Ok(None) };
        let keeping =
            |kept: &[Pin]| Input { pins: [&input.pins, kept].concat(), ..passing.clone() }.tidied(space);
        if drawn.is_empty() || !self.fails(&keeping(&drawn))? {
            return Ok(None);
        }
        // Each round finds the last token that is needed among those before the ones that are known.
        let (mut needed, mut end) = (Vec::new(), drawn.len());
        while end > 0 && needed.len() < CONTRACT.hunt.kept_tokens {
            end = bisect(0, end, |count| self.fails(&keeping(&[&drawn[..count], &needed].concat())))? - 1;
            needed.push(drawn[end]);
            let pinned = keeping(&needed);
            if self.fails(&pinned)? {
                return Ok(self.fails_afresh(&pinned, CONTRACT.hunt.draws)?.then_some(pinned));
            }
        }
        Ok(None)
    }

    /// `None` if the failure may be chance.
    pub fn examine(
        &mut self,
        input: &Input,
        first: &Failure,
        history: &[Input],
        passed: Option<&Input>,
    ) -> Result<Option<Suspicion>> {
        let limits = CONTRACT.hunt;
        let usual = self.care;
        if first.symptom == Symptom::Hang {
            // A busy machine or a compiler may only have been slow.
            self.care = Care { patience: limits.second_wait, ..usual };
            let mut again = self.failure_of(input)?;
            if again.is_none() {
                self.subject.restart()?;
                again =
                    self.failure_of(&Input { earlier: [history, &input.earlier].concat(), ..input.clone() })?;
            }
            if again.is_none() {
                return Ok(None);
            }
            self.care = Care { patience: 1.0 / limits.second_wait, ..usual };
        }
        let suspicion = self.reproduce(input, first, history, passed)?;
        if first.excess >= limits.beyond_chance || self.is_repeated(&suspicion.input)? {
            return Ok(Some(suspicion));
        }
        Ok(self.pin_tokens(&suspicion.input)?.map(|input| Suspicion { input, ..suspicion }))
    }

    /// Whether a new port fails on it too, with the usual wait.
    pub fn fails_in_a_new_port(&mut self, input: &Input) -> Result<Option<Failure>> {
        self.care.patience = 1.0;
        if !self.is_isolated && self.subject.can_restart() {
            self.subject.restart()?;
        }
        for _ in 0..self.runs {
            if let Attempt::Failed(failure) = self.attempt(input)?
                && failure.symptom == self.symptom
            {
                return Ok(Some(*failure));
            }
        }
        Ok(None)
    }
}
