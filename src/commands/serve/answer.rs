//! One request's answer in the making: which token comes next, what the client sees of it, and when it ends.

use std::sync::Arc;

use super::choice::{self, Likelihoods, Preferences};
use super::rules::Rules;
use super::text::{Filtered, StopFilter, TextStream};
use crate::plan::{Holds, StageOutput};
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
    rules: Arc<Rules>,
    preferences: Preferences,
    repetition_penalty: f64,
    min_tokens: usize,
    /// The tokens of the prompt and of the answer.
    so_far: Vec<u32>,
    text: TextStream,
    stop: StopFilter,
    /// The current step's, if they are needed.
    logits: Option<Vec<f64>>,
}

impl Answer {
    /// The request's preferences win over the checkpoint's rules.
    pub fn new(prompt: &[u32], rules: Arc<Rules>, preferences: Preferences, stop: Vec<String>) -> Self {
        let generation = &rules.generation;
        let min_tokens = preferences.min_tokens.or(generation.min_new_tokens);
        Self {
            repetition_penalty: preferences.repetition_penalty.unwrap_or(generation.repetition_penalty),
            min_tokens: min_tokens.unwrap_or(generation.min_length.saturating_sub(prompt.len())),
            rules,
            preferences,
            so_far: prompt.to_vec(),
            text: TextStream::default(),
            stop: StopFilter::new(stop),
            logits: None,
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.text.tokens
    }

    fn end_tokens(&self) -> &[u32] {
        if self.preferences.ignore_end_tokens { &[] } else { &self.rules.end_tokens }
    }

    fn is_too_short(&self) -> bool {
        self.tokens().len() < self.min_tokens
    }

    fn barred(&self) -> Vec<u32> {
        let mut barred = self.rules.barred(&self.so_far, self.tokens().is_empty());
        barred.extend(self.end_tokens().iter().filter(|_| self.is_too_short()));
        barred
    }

    pub fn needs_logits(&self) -> bool {
        self.preferences.top_logprobs.is_some() || self.repetition_penalty != 1.0 || !self.barred().is_empty()
    }

    /// Keeps the logits, of all the stages that the engine offers.
    pub fn see(&mut self, output: &StageOutput<'_>) {
        if output.id.holds == Holds::Logits {
            self.logits = Some(output.tensor.to_f64());
        }
    }

    /// `None` leaves the choice to the engine.
    pub fn choose(&self) -> Option<u32> {
        Some(choice::choose(self.logits.as_ref()?, self.repetition_penalty, &self.so_far, &self.barred()))
    }

    pub fn push(&mut self, prompter: &Prompter, token: u32, is_at_limit: bool) -> Piece {
        self.so_far.push(token);
        let wanted = self.logits.take().zip(self.preferences.top_logprobs);
        let likelihoods = wanted.map(|(logits, count)| Likelihoods::new(&logits, token, count, prompter));

        let is_end_token = self.end_tokens().contains(&token);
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
