//! A request's top-level keys. One that would change the answer is honoured or refused, never ignored.

use std::collections::HashMap;
use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, Result, refuse};
use crate::limits;

pub fn malformed(cause: impl fmt::Display) -> Error {
    // The cause may quote a value of any length.
    Error::Input(format!("the body is not a chat completion request: {:.300}.", cause.to_string()))
}

const HONOURED: &[&str] = &[
    "messages",
    "max_tokens",
    "max_completion_tokens",
    "stream",
    "stream_options",
    "stop",
    "logprobs",
    "top_logprobs",
    "repetition_penalty",
    "min_tokens",
    "ignore_eos",
];

/// The one value of an unsupported option that leaves the answer as it is.
#[derive(Clone, Copy)]
enum Neutral {
    Zero,
    One,
    True,
    /// `false`, or an empty string, list or object.
    Nothing,
    PlainText,
}

const GREEDY: &str = "this server decodes greedily";
const ABSENT: &str = "this server does not have it";

/// OpenAI's options, and those that clients written for other servers send.
const UNSUPPORTED: &[(Neutral, &str, &[&str])] = &[
    (Neutral::Zero, GREEDY, &["temperature", "frequency_penalty", "presence_penalty"]),
    (Neutral::One, GREEDY, &["n", "best_of", "num_beams"]),
    (Neutral::Nothing, GREEDY, &["do_sample", "use_beam_search"]),
    (Neutral::Zero, ABSENT, &["min_new_tokens", "no_repeat_ngram_size"]),
    (Neutral::One, ABSENT, &["repeat_penalty"]),
    (Neutral::True, ABSENT, &["add_generation_prompt", "skip_special_tokens"]),
    (Neutral::PlainText, "this server has no format but text", &["response_format"]),
    (Neutral::Nothing, ABSENT, &["tools", "functions", "documents", "audio"]),
    (Neutral::Nothing, ABSENT, &["logit_bias", "allowed_token_ids", "bad_words", "stop_token_ids"]),
    (Neutral::Nothing, ABSENT, &["continue_final_message", "chat_template", "chat_template_kwargs"]),
    (Neutral::Nothing, ABSENT, &["add_special_tokens", "truncate_prompt_tokens", "mm_processor_kwargs"]),
    (Neutral::Nothing, ABSENT, &["echo", "prompt_logprobs", "include_stop_str_in_output"]),
    (Neutral::Nothing, ABSENT, &["guided_json", "guided_regex", "guided_choice", "guided_grammar"]),
    (Neutral::Nothing, ABSENT, &["structured_outputs", "grammar", "json_schema", "regex"]),
];

impl Neutral {
    fn is(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Zero, _) => value.as_f64() == Some(0.0),
            (Self::One, _) => value.as_f64() == Some(1.0),
            (Self::True, _) => *value == true,
            (Self::Nothing, Value::Array(members)) => members.is_empty(),
            (Self::Nothing, Value::Object(members)) => members.is_empty(),
            (Self::Nothing, _) => *value == false || *value == "",
            (Self::PlainText, _) => value["type"] == "text",
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Zero => "Set it to 0, or leave it out",
            Self::One => "Set it to 1, or leave it out",
            _ => "Leave it out",
        }
    }
}

/// The known keys of a body, unparsed. Any other is skipped, and takes no memory.
#[derive(Default)]
pub struct Options<'b>(HashMap<String, &'b RawValue>);

impl<'b> Options<'b> {
    pub fn raw(&self, name: &str) -> Option<&'b RawValue> {
        self.0.get(name).copied()
    }

    /// `None` if the option is absent or null.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let text = self.raw(name).map_or("null", RawValue::get);
        if text.len() > limits::REQUEST_OPTION_BYTES {
            refuse!(
                "`{name}` has {} bytes; the limit for an option is {}. Shorten it, or leave it out.",
                text.len(),
                limits::REQUEST_OPTION_BYTES
            );
        }
        serde_json::from_str(text).map_err(|cause| malformed(format_args!("`{name}`: {cause}")))
    }

    pub fn is_on(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    pub fn refuse_unsupported(&self) -> Result<()> {
        for &(neutral, reason, names) in UNSUPPORTED {
            for name in names {
                if let Some(value) = self.get::<Value>(name)?.filter(|value| !neutral.is(value)) {
                    refuse!("`{name}` is {:.60}, and {reason}. {}.", value.to_string(), neutral.remedy());
                }
            }
        }
        Ok(())
    }
}

impl<'b> Deserialize<'b> for Options<'b> {
    fn deserialize<D: Deserializer<'b>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'b> Visitor<'b> for Options<'b> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'b>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = entries.next_entry::<String, &RawValue>()? {
            let is_unsupported = UNSUPPORTED.iter().any(|(_, _, names)| names.contains(&name.as_str()));
            if is_unsupported || HONOURED.contains(&name.as_str()) {
                self.0.insert(name, value);
            }
        }
        Ok(self)
    }
}
