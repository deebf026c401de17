//! An answer, whole or in chunks, and an error.

use serde::Serialize;
use serde_json::{Value, json};

use crate::commands::serve::answer::{Ending, Piece};
use crate::commands::serve::choice::{Likelihoods, Scored};

/// What every message of one answer repeats.
pub struct Completion {
    pub id: String,
    pub model: String,
    pub created: i64,
    pub prompt_tokens: usize,
    pub image_tokens: usize,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: i64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Logprob<'a>>,
}

#[derive(Serialize)]
struct Logprob<'a> {
    token: &'a str,
    logprob: f64,
    bytes: Option<&'a [u8]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Logprob<'a>>>,
}

impl<'a> Logprob<'a> {
    fn of(scored: &'a Scored) -> Self {
        let is_whole_text = !scored.text.contains(char::REPLACEMENT_CHARACTER);
        let bytes = is_whole_text.then_some(scored.text.as_bytes());
        // JSON has no infinity, and this is OpenAI's value for the impossible.
        Self { token: &scored.text, logprob: scored.logprob.max(-9999.0), bytes, top_logprobs: None }
    }

    fn with_alternatives(likelihoods: &'a Likelihoods) -> Self {
        Self {
            top_logprobs: Some(likelihoods.best.iter().map(Self::of).collect()),
            ..Self::of(&likelihoods.chosen)
        }
    }
}

impl<'a> Choice<'a> {
    fn new(content: Content, pieces: &'a [Piece], ending: Option<Ending>) -> Self {
        let listed: Vec<_> = pieces
            .iter()
            .filter_map(|piece| piece.likelihoods.as_ref())
            .map(Logprob::with_alternatives)
            .collect();
        let logprobs = (!listed.is_empty()).then_some(Logprobs { content: listed });
        let finish_reason = ending.map(|ending| match ending {
            Ending::Stop => "stop",
            Ending::Length => "length",
        });
        Self { index: 0, content, logprobs, finish_reason }
    }
}

impl Completion {
    fn envelope(&self, object: &str, choices: Vec<Choice<'_>>, new_tokens: Option<usize>) -> String {
        let usage = new_tokens.map(|new| {
            json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": new,
                "total_tokens": self.prompt_tokens + new,
                "prompt_tokens_details": {"image_tokens": self.image_tokens},
            })
        });
        let envelope =
            Envelope { id: &self.id, object, created: self.created, model: &self.model, choices, usage };
        serde_json::to_string(&envelope).unwrap_or_default()
    }

    pub fn whole(&self, pieces: &[Piece]) -> String {
        let text: String = pieces.iter().map(|piece| piece.text.as_str()).collect();
        let message = Content::Message(json!({"role": "assistant", "content": text}));
        let choice = Choice::new(message, pieces, pieces.last().and_then(|piece| piece.ending));
        self.envelope("chat.completion", vec![choice], Some(pieces.len()))
    }

    fn chunk(&self, delta: Value, pieces: &[Piece], ending: Option<Ending>) -> String {
        self.envelope("chat.completion.chunk", vec![Choice::new(Content::Delta(delta), pieces, ending)], None)
    }

    /// The events for an answer's `count`th token, counted from 1.
    pub fn events(&self, piece: Piece, count: usize, with_usage: bool) -> Vec<String> {
        let ending = piece.ending;
        let mut events = Vec::new();
        if count == 1 {
            events.push(self.chunk(json!({"role": "assistant", "content": ""}), &[], None));
        }
        events.push(self.chunk(json!({"content": piece.text}), &[piece], None));
        if ending.is_some() {
            events.push(self.chunk(json!({}), &[], ending));
            if with_usage {
                events.push(self.envelope("chat.completion.chunk", Vec::new(), Some(count)));
            }
            events.push("[DONE]".into());
        }
        events
    }
}

pub fn error_body(status: u16, message: &str) -> Value {
    let (kind, code) = match status {
        404 | 405 => ("invalid_request_error", Some("unknown_url")),
        413 => ("invalid_request_error", Some("request_too_large")),
        429 => ("rate_limit_error", Some("queue_full")),
        500.. => ("server_error", None),
        _ => ("invalid_request_error", None),
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}
