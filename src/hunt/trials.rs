//! Runs the variants of one failing input, in the way that its failure needs in order to show again.

use std::collections::HashMap;
use std::time::Instant;

use super::{Attempt, Care, Failure, Input, Space, Subject, Symptom};
use crate::error::Result;
use crate::plan::{Event, Events};

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Passes,
    /// As the suspected input does.
    Fails,
    FailsOtherwise(Symptom),
    /// It was not judged, or there was no time for it.
    Unknown,
}

pub struct Trials<'a> {
    pub subject: &'a mut dyn Subject,
    pub space: &'a Space,
    pub events: &'a dyn Events,
    pub symptom: Symptom,
    pub care: Care,
    /// Whether the port's answer depends on what it has run, so that each trial needs a new one.
    pub is_isolated: bool,
    /// How often an input must pass to count as passing.
    pub runs: usize,
    /// How many runs failed, of how many, for an input that does both by chance.
    pub chance: Option<(usize, usize)>,
    pub deadline: Instant,
    pub is_out_of_time: bool,
    pub known: HashMap<Input, Outcome>,
    /// The last input that failed, and how.
    pub last: (Input, Failure),
}

impl Trials<'_> {
    /// One run, and nothing is remembered of it.
    pub fn attempt(&mut self, input: &Input) -> Result<Attempt> {
        self.events.send(Event::Activity(format!("narrowing down a failure: trying {input}")));
        if self.is_isolated && self.subject.can_restart() {
            self.subject.restart()?;
        } else if self.is_isolated {
            // The nearest thing to a new port is one whose last request was this very one.
            self.subject.attempt(&Input { earlier: Vec::new(), ..input.clone() }, self.care)?;
        }
        self.subject.attempt(input, self.care)
    }

    /// The failure, if it is the one under study.
    pub fn failure_of(&mut self, input: &Input) -> Result<Option<Failure>> {
        Ok(self.attempt(input)?.failure().filter(|failure| failure.symptom == self.symptom))
    }

    pub fn outcome(&mut self, input: &Input) -> Result<Outcome> {
        if let Some(known) = self.known.get(input) {
            return Ok(known.clone());
        }
        self.is_out_of_time |= Instant::now() > self.deadline;
        let mut outcome = Outcome::Unknown;
        for _ in (0..self.runs).filter(|_| !self.is_out_of_time).collect::<Vec<_>>() {
            outcome = match self.attempt(input)? {
                Attempt::Passed(_) => Outcome::Passes,
                Attempt::Failed(failure) if failure.symptom == self.symptom => {
                    self.last = (input.clone(), *failure);
                    Outcome::Fails
                }
                Attempt::Failed(failure) => Outcome::FailsOtherwise(failure.symptom),
                Attempt::Unjudged | Attempt::Invalid => Outcome::Unknown,
            };
            if outcome != Outcome::Passes {
                break;
            }
        }
        self.known.insert(input.clone(), outcome.clone());
        Ok(outcome)
    }

    pub fn fails(&mut self, input: &Input) -> Result<bool> {
        Ok(self.outcome(input)? == Outcome::Fails)
    }

    /// How many draws of fresh tokens must all fail, for a failure to be put down to an input's shape alone. It is
    /// a short input that may owe its length to one token, and its draws are cheap.
    pub fn draws_for(&self, input: &Input) -> usize {
        match input.cost() {
            _ if self.is_dear() => 1,
            ..300 => 8,
            _ => 3,
        }
    }

    /// Every hang costs a whole wait, so fewer are tried.
    pub fn is_dear(&self) -> bool {
        self.symptom == Symptom::Hang
    }
}

/// The lowest of `low + 1..=high` for which `holds` does, given that it does for `high` and not for `low`.
pub fn bisect(
    mut low: usize,
    mut high: usize,
    mut holds: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if holds(middle)? { &mut high } else { &mut low }) = middle;
    }
    Ok(high)
}
