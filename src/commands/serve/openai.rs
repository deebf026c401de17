//! The shapes of OpenAI's chat completions.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, refuse};
use crate::plan::request::{Message, Part, Picture, Request};
use crate::ports::iree::engine::Finish;

#[derive(Deserialize)]
struct Body {
    messages: Vec<WireMessage>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<Map<String, Value>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
struct WireMessage {
    role: String,
    content: Value,
}

pub struct Chat {
    pub request: Request,
    pub max_tokens: Option<usize>,
    pub stream: bool,
    pub stream_usage: bool,
}

/// Options that would change the answer are refused, never ignored.
fn refuse_unsupported(options: &Map<String, Value>) -> Result<()> {
    for (name, value) in options.iter().filter(|(_, value)| !value.is_null()) {
        let is_empty = value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(Map::is_empty)
            || *value == false;
        match name.as_str() {
            "temperature" | "frequency_penalty" | "presence_penalty" if value.as_f64() != Some(0.0) => {
                refuse!(
                    "`{name}` is {value}, and this server decodes greedily. Set it to 0, or leave it out."
                )
            }
            "n" if *value != 1 => {
                refuse!("`n` is {value}, and greedy decoding has one answer. Leave it out.")
            }
            "response_format" if value["type"] != "text" => {
                refuse!("this server has no `response_format` but text. Leave it out.")
            }
            "stop" | "tools" | "functions" | "logit_bias" | "logprobs" if !is_empty => {
                refuse!("this server has no `{name}`. Leave it out.")
            }
            _ => {}
        }
    }
    Ok(())
}

/// Only the bytes in the request itself: no URL is fetched, and no path is opened.
fn picture(part: &Value, number: usize) -> Result<Picture> {
    let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str()).unwrap_or_default();
    let Some((_, encoded)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) else {
        refuse!(
            "image {number} is not a `data:` URL. This server fetches no URL and opens no path: send the picture as base64."
        );
    };
    let bytes = STANDARD_PAD_INDIFFERENT
        .decode(encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect::<Vec<_>>());
    let bytes = bytes.map_err(|cause| {
        Error::Input(format!("image {number} is not valid base64 ({cause}). Encode it again."))
    })?;
    Ok(Picture { name: format!("image {number}"), bytes: bytes.into() })
}

impl Chat {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body: Body = serde_json::from_slice(body)
            .map_err(|cause| Error::Input(format!("the body is not a chat completion request: {cause}.")))?;
        refuse_unsupported(&body.others)?;
        let max_tokens = body.max_completion_tokens.or(body.max_tokens);
        if body.messages.is_empty() || max_tokens == Some(0) {
            refuse!("a request needs at least one message, and room for at least one new token.");
        }
        let (mut messages, mut pictures) = (Vec::new(), Vec::new());
        for WireMessage { role, content } in body.messages {
            let role = match role.as_str() {
                "developer" => "system".to_owned(),
                "system" | "user" | "assistant" => role,
                _ => refuse!("a message's role must be system, developer, user or assistant."),
            };
            let mut parts = Vec::new();
            for part in if let Value::Array(parts) = content {
                parts
            } else {
                vec![json!({"type": "text", "text": content})]
            } {
                parts.push(match (part["type"].as_str(), part["text"].as_str()) {
                    (Some("text"), Some(text)) => Part::Text(text.to_owned()),
                    (Some("image_url"), _) => {
                        pictures.push(picture(&part, pictures.len())?);
                        Part::Image
                    }
                    _ => refuse!(
                        "a message's content must be a string, or a list of `text` and `image_url` parts."
                    ),
                });
            }
            messages.push(Message { role, parts });
        }
        Ok(Self {
            request: Request { messages, pictures, video: None, max_new_tokens: 1, patch_cap: None },
            max_tokens,
            stream: body.stream == Some(true),
            stream_usage: body
                .stream_options
                .is_some_and(|options| options.get("include_usage") == Some(&Value::Bool(true))),
        })
    }
}

/// What every message of one answer repeats.
pub struct Completion {
    pub id: String,
    pub model: String,
    pub created: i64,
    pub prompt_tokens: usize,
    pub image_tokens: usize,
}

fn reason(finish: Option<Finish>) -> Option<&'static str> {
    finish.map(|finish| if finish == Finish::EndToken { "stop" } else { "length" })
}

impl Completion {
    fn envelope(&self, object: &str, choices: Value, new_tokens: Option<usize>) -> Value {
        let usage = new_tokens.map(|new| {
            json!({
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": new,
                "total_tokens": self.prompt_tokens + new,
                "prompt_tokens_details": {"image_tokens": self.image_tokens},
            })
        });
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices, "usage": usage})
    }

    pub fn whole(&self, text: &str, finish: Option<Finish>, new_tokens: usize) -> Value {
        let choice = json!({"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason(finish)});
        self.envelope("chat.completion", json!([choice]), Some(new_tokens))
    }

    pub fn chunk(&self, delta: Value, finish: Option<Finish>) -> Value {
        self.envelope(
            "chat.completion.chunk",
            json!([{"index": 0, "delta": delta, "finish_reason": reason(finish)}]),
            None,
        )
    }

    pub fn usage_chunk(&self, new_tokens: usize) -> Value {
        self.envelope("chat.completion.chunk", json!([]), Some(new_tokens))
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
