//! What a hunt knows of a model before it starts, and what a report says of it afterwards.

use serde::{Deserialize, Serialize};

/// The inputs that a model takes, and where a port of it is likeliest to break.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct ModelEdges {
    /// Whether ids alone are an input.
    pub takes_text: bool,
    /// What the arguments about the cached tokens start with: `decoder_`, or nothing.
    pub token_prefix: String,
    pub first_decoder_token: u32,
    pub vocabulary: usize,
    pub pad_token: u32,
    pub context: Option<usize>,
    pub can_decode: bool,
    /// Whether the reference's own answer stays the same with the prompt in chunks, and with padding.
    pub can_chunk: bool,
    pub can_pad: bool,
    pub pads_left: bool,
    pub takes_positions: bool,
    /// Whether a picture's tokens have positions in height and width.
    pub has_spatial_positions: bool,
    /// In tokens, each with what it is the size of. Past a switch, the model computes something else.
    pub switches: Vec<(String, usize)>,
    pub sizes: Vec<(String, usize)>,
    /// In pixels, from a patch up. Empty where the model takes no pictures.
    pub picture_sizes: Vec<(String, usize)>,
    pub special_tokens: Vec<(String, u32)>,
    /// They stand for a picture or a sound, so they are no input by themselves.
    pub media_tokens: Vec<u32>,
}

/// When a breach that was found among many inputs counts.
#[derive(Clone, Copy, Debug)]
pub struct HuntLimits {
    /// A suspicion is tried again on up to this many draws of fresh tokens, and counts once `repeats` fail.
    pub draws: usize,
    pub repeats: usize,
    /// Or it counts if so few of its tokens make it fail among fresh ones.
    pub kept_tokens: usize,
    /// Chance does not take a statistic to this multiple of its limit, so such a breach counts by itself.
    pub beyond_chance: f64,
    /// A forward call has hung after these seconds, plus so many times what the calls before it took.
    pub hang_seconds: f64,
    pub hang_factor: f64,
    /// The first call has none before it.
    pub first_call_seconds: f64,
    /// A hang counts only if it outlasts this many such waits too.
    pub second_wait: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hunt {
    pub seed: u64,
    /// The inputs that the search had judged when it ended, without those that it took to shrink one.
    pub inputs: usize,
    /// Their forward calls, and the tokens of those, padding included.
    pub calls: usize,
    pub tokens: usize,
    /// How long they took, and how much of that was the port's.
    pub seconds: f64,
    pub seconds_in_port: Option<f64>,
    /// Breaches that did not come again on fresh tokens.
    pub dismissed: usize,
    /// Inputs that the reference does not take, or cannot judge.
    pub skipped: usize,
    /// False once one input has had two answers.
    pub is_deterministic: bool,
    pub edges: Vec<Edge>,
    /// The input that failed first, and the smallest that still does.
    pub found: Option<String>,
    pub smallest: Option<String>,
    /// The smallest input with one thing changed.
    pub varied: Vec<Variation>,
    /// It moves to the report's first breach.
    #[serde(skip)]
    pub trigger: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edge {
    /// What it is an edge of, such as `prompt tokens`.
    pub kind: String,
    pub label: String,
    /// Why it is one, where the model's config says so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub status: super::Status,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Variation {
    pub input: String,
    pub status: super::Status,
}
