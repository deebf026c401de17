//! What is asked of a server and what it answers, whatever its dialect. `parity_openai/messages.py`
//! and the oracle's `protocol/served.py` have the same types.

use serde::{Deserialize, Serialize};

use crate::tensor::DType;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Prompt {
    Ids(Vec<u32>),
    Text(String),
    /// Messages as OpenAI's API takes them.
    Chat(Vec<serde_json::Value>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub prompt: Prompt,
    pub new_tokens: usize,
    /// Whether the logprobs of the prompt's own tokens are wanted, and not those of new ones.
    pub scores_prompt: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServedModel {
    pub name: String,
    /// The most tokens in a request and its answer, if the server says.
    pub context: Option<usize>,
    pub owner: Option<String>,
}

/// How a server takes one form of prompt.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Route {
    /// How many of the likeliest tokens it lists. `None` if it gives no logprobs at all.
    pub top: Option<usize>,
    /// Whether it takes keys that OpenAI's own API lacks.
    pub takes_extensions: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abilities {
    pub model: ServedModel,
    pub ids: Option<Route>,
    pub text: Option<Route>,
    pub chat: Option<Route>,
    pub scores_prompts: bool,
}

/// A server names a token by its id, or spells it, or both.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListedToken {
    pub id: Option<u32>,
    pub spelling: Option<Vec<u8>>,
    pub logprob: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Position {
    pub token: ListedToken,
    pub top: Vec<ListedToken>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    /// What the server says that it made of the prompt.
    pub prompt_ids: Option<Vec<u32>>,
    pub prompt_tokens: Option<usize>,
    pub prompt: Vec<Position>,
    pub generated: Vec<Position>,
}

/// How a server computes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Arithmetic {
    pub dtype: DType,
    /// What its products round their activations to, by the names of [`super::Roundings`].
    pub inputs: Option<&'static str>,
    /// `flash_f16` where a decode step adds up attention's values in f16, as llama.cpp does.
    pub attention: Option<&'static str>,
}

/// The contract's numbers for a server.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ServerLimits {
    /// The wrong theta that a pass speaks of, as a part of the right one.
    pub theta: f64,
    /// The smallest wrong gain where the server is as exact as f16, whose constants are rounded less than bf16's.
    pub least_gain_f16: f64,
    /// The part of all branches on which a pass must have ruled out a wrong gain.
    pub least_ruled_out: f64,
    /// A server that is more exact than its baseline is tested by its own noise, down to this part of that.
    pub least_noise: f64,
    /// A server may work a logprob out of a probability in f32, so lower ones count as this.
    pub lowest_logprob: f64,
    /// Of the tokens that are spelt alike, one is taken as meant if it leads by this many of the largest errors.
    pub spelling_lead: f64,
    /// A router's choice may fall either way within this many of the median row's errors in its scores.
    pub router_tie: f64,
    /// A format of weights is tried if the error that it should give is within this factor of the server's.
    pub format_reach: f64,
    /// With fewer bits a server is another model than the checkpoint, and is judged on its own file.
    pub least_bits: u32,
}
