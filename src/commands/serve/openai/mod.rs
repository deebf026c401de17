//! The shapes of OpenAI's chat completions.
//!
//! A tree of JSON values takes up to 70 times the bytes that spell it. So a body is read as slices
//! of itself, and only what is small or counted is ever built.

mod messages;
mod options;
mod response;

pub use response::{Completion, error_body};

use self::options::{Options, malformed};
use super::choice::Preferences;
use crate::error::{Result, refuse};
use crate::limits;
use crate::plan::request::Request;

pub struct Chat {
    pub request: Request,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub preferences: Preferences,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Chat {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let options: Options<'_> = serde_json::from_slice(body).map_err(malformed)?;
        options.refuse_unsupported()?;
        let request =
            messages::read(options.raw("messages").ok_or_else(|| malformed("it has no `messages`"))?)?;
        let max_tokens = options.get("max_completion_tokens")?.or(options.get("max_tokens")?);
        if request.messages.is_empty() || max_tokens == Some(0) {
            refuse!("a request needs at least one message, and room for at least one new token.");
        }
        let stream_options: Option<serde_json::Map<_, _>> = options.get("stream_options")?;
        Ok(Self {
            request,
            max_tokens,
            stop: stop_strings(&options)?,
            preferences: preferences(&options)?,
            stream: options.is_on("stream")?,
            stream_usage: stream_options.is_some_and(|set| set.get("include_usage") == Some(&true.into())),
        })
    }
}

fn stop_strings(options: &Options<'_>) -> Result<Vec<String>> {
    let mut strings: Vec<String> = match options.get("stop") {
        Ok(one) => Option::into_iter(one).collect(),
        Err(_) => options.get("stop")?.unwrap_or_default(),
    };
    strings.retain(|string| !string.is_empty());
    if strings.len() > limits::STOP_STRINGS || strings.iter().any(|string| string.len() > limits::STOP_BYTES)
    {
        refuse!(
            "`stop` takes up to {} strings of up to {} bytes each. Send fewer or shorter ones.",
            limits::STOP_STRINGS,
            limits::STOP_BYTES
        );
    }
    Ok(strings)
}

fn preferences(options: &Options<'_>) -> Result<Preferences> {
    let has_logprobs = options.is_on("logprobs")?;
    let alternatives = options.get("top_logprobs")?.unwrap_or(0);
    if alternatives > limits::TOP_LOGPROBS || alternatives > 0 && !has_logprobs {
        refuse!(
            "`top_logprobs` is {alternatives}. It takes 0 to {}, with `logprobs` true.",
            limits::TOP_LOGPROBS
        );
    }
    let repetition_penalty: Option<f64> = options.get("repetition_penalty")?;
    if let Some(penalty) = repetition_penalty.filter(|&penalty| penalty <= 0.0) {
        refuse!("`repetition_penalty` is {penalty}. It must be above 0; 1 is no penalty.");
    }
    Ok(Preferences {
        repetition_penalty,
        min_tokens: options.get("min_tokens")?,
        ignore_end_tokens: options.is_on("ignore_eos")?,
        top_logprobs: has_logprobs.then_some(alternatives),
    })
}
