//! One request's answer in the making: which token comes next, what the client sees of it, and when it ends.

use std::collections::HashSet;

use super::choice::{self, Likelihoods, Preferences};
use super::text::{Filtered, StopFilter, TextStream};
use crate::ports::iree::prompt::Prompter;

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// An end token or a stop string.
    Stop,
    Length,
}

/// What one token adds.
pub struct Piece {
    pub text: String,
    pub likelihoods: Option<Likelihoods>,
    pub ending: Option<Ending>,
}

pub struct Answer {
    preferences: Preferences,
    end_tokens: Vec<u32>,
    /// The tokens of the prompt and of the answer so far.
    seen: HashSet<u32>,
    text: TextStream,
    stop: StopFilter,
    /// The current step's, if they are needed.
    pub logits: Option<Vec<f64>>,
}

impl Answer {
    pub fn new(prompt: &[u32], end_tokens: &[u32], preferences: Preferences, stop: Vec<String>) -> Self {
        Self {
            preferences,
            end_tokens: if preferences.ignore_end_tokens { Vec::new() } else { end_tokens.to_vec() },
            seen: prompt.iter().copied().collect(),
            text: TextStream::default(),
            stop: StopFilter::new(stop),
            logits: None,
        }
    }

    fn is_too_short(&self) -> bool {
        self.text.tokens.len() < self.preferences.min_tokens
    }

    pub fn needs_logits(&self) -> bool {
        self.preferences.top_logprobs.is_some()
            || self.preferences.repetition_penalty != 1.0
            || self.is_too_short()
    }

    /// `None` leaves the choice to the engine.
    pub fn choose(&self) -> Option<u32> {
        let barred = if self.is_too_short() { &self.end_tokens[..] } else { &[] };
        Some(choice::choose(self.logits.as_ref()?, self.preferences.repetition_penalty, &self.seen, barred))
    }

    pub fn push(&mut self, prompter: &Prompter, token: u32, is_at_limit: bool) -> Piece {
        self.seen.insert(token);
        let wanted = self.logits.take().zip(self.preferences.top_logprobs);
        let likelihoods = wanted.map(|(logits, count)| Likelihoods::new(&logits, token, count, prompter));

        let is_end_token = self.end_tokens.contains(&token);
        let is_last = is_end_token || is_at_limit;
        let may_stop = !self.is_too_short();
        let new = self.text.push(prompter, token, is_last);
        let Filtered { text, has_stopped } =
            if may_stop { self.stop.push(&new, is_last) } else { Filtered { text: new, has_stopped: false } };
        let ending = if is_end_token || has_stopped {
            Some(Ending::Stop)
        } else {
            is_at_limit.then_some(Ending::Length)
        };
        Piece { text, likelihoods, ending }
    }
}
