//! An answer's text, as its tokens arrive.

use crate::ports::iree::prompt::Prompter;

/// A character may span several tokens, and a token's text may depend on the one before.
#[derive(Default)]
pub struct TextStream {
    pub tokens: Vec<u32>,
    /// Decoding starts here and not at 0, so that a long answer costs no more for each token.
    start: usize,
    /// How many tokens had arrived when the text last ended in a whole character.
    settled: usize,
    /// What has been given out of the text from `start` on.
    given: String,
}

impl TextStream {
    pub fn push(&mut self, prompter: &Prompter, token: u32, is_last: bool) -> String {
        self.tokens.push(token);
        let text = prompter.decode(&self.tokens[self.start..]);
        let certain = if is_last { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
        let is_whole = certain.len() == text.len();
        let new = match certain.strip_prefix(self.given.as_str()) {
            Some(new) => new.to_owned(),
            // A byte-fallback decoder spoils a whole run of bytes for one bad byte at its end.
            None if is_whole => prompter.decode(&self.tokens[self.settled..]),
            None => String::new(),
        };
        self.given += &new;
        if is_whole && !new.is_empty() {
            (self.start, self.settled) = (self.settled, self.tokens.len());
            self.given = prompter.decode(&self.tokens[self.start..]);
        }
        new
    }
}

/// Cuts a text before the first stop string, and holds back what may yet become one.
pub struct StopFilter {
    strings: Vec<String>,
    held: String,
}

pub struct Filtered {
    pub text: String,
    pub has_stopped: bool,
}

impl StopFilter {
    pub fn new(strings: Vec<String>) -> Self {
        Self { strings, held: String::new() }
    }

    pub fn push(&mut self, new: &str, is_last: bool) -> Filtered {
        self.held += new;
        let stop = self.strings.iter().filter_map(|string| self.held.find(string)).min();
        let may_begin_one =
            |&at: &usize| self.strings.iter().any(|string| string.starts_with(&self.held[at..]));
        let doubtful = || self.held.char_indices().map(|(at, _)| at).find(may_begin_one).filter(|_| !is_last);
        let end = stop.or_else(doubtful).unwrap_or(self.held.len());
        Filtered { text: self.held.drain(..end).collect(), has_stopped: stop.is_some() }
    }
}
