//! Which stage a tensor is. Logic asks what a stage holds; its name is only for people and files.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Tells the requests of one case, or of one server, apart.
pub type RequestId = usize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StageId {
    #[serde(default, skip_serializing_if = "is_zero")]
    pub request: RequestId,
    /// The forward call: 0 for the prompt, then 1, 2, ... on the same cache.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub step: usize,
    #[serde(flatten)]
    pub holds: Holds,
}

fn is_zero(number: &usize) -> bool {
    *number == 0
}

/// What a stage holds. `docs/families.md` describes the built-in ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "holds", rename_all = "snake_case")]
pub enum Holds {
    Resized {
        index: usize,
    },
    Patches,
    Grid,
    WindowIndex,
    WindowBounds,
    FrameBounds,
    InputIds,
    PositionIds,
    VisionRope,
    VisionEmbed,
    VisionLayer {
        index: usize,
    },
    /// What a merger makes of one of the tower's inner layers.
    DeepstackFeature {
        index: usize,
    },
    VisionNorm,
    Merger,
    Features,
    Embeddings,
    Layer {
        index: usize,
    },
    CachedKey {
        index: usize,
    },
    CachedValue {
        index: usize,
    },
    /// A decoder layer's output, with the deepstack feature of the same index added.
    DeepstackSum {
        index: usize,
    },
    Logits,
    Tokens,
    /// A tensor that keeps the name that its file gives it, with any `step.N.`.
    Named {
        role: Role,
        name: String,
    },
}

/// What a named tensor is to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// An argument of `forward`.
    Input,
    /// What a module takes or gives.
    Module,
    /// The output head's result.
    Head,
    /// What a layer keeps for the next step.
    State,
    /// A field of what the model returns.
    Output,
    /// The ids that the port chose.
    Tokens,
    /// One of the checkpoint's tensors, as a converted file holds it.
    Weight,
    /// A number of `config.json`, as a converted file holds it.
    Setting,
    /// Nothing is known of it: two dumps are compared with no model.
    Unknown,
}

impl Default for Holds {
    fn default() -> Self {
        Self::named(Role::Unknown, "")
    }
}

impl Holds {
    pub fn named(role: Role, name: &str) -> Self {
        Self::Named { role, name: name.into() }
    }

    /// This stage of a case's first request, in the prompt's step.
    pub fn in_prompt(self) -> StageId {
        self.in_step(0)
    }

    pub fn in_step(self, step: usize) -> StageId {
        StageId { request: 0, step, holds: self }
    }

    pub fn is_logits(&self) -> bool {
        matches!(self, Self::Logits | Self::Named { role: Role::Head, .. })
    }

    pub fn is_cache(&self) -> bool {
        matches!(
            self,
            Self::CachedKey { .. } | Self::CachedValue { .. } | Self::Named { role: Role::State, .. }
        )
    }

    pub fn is_weight(&self) -> bool {
        matches!(self, Self::Named { role: Role::Weight, .. })
    }

    pub fn is_layer(&self) -> bool {
        matches!(self, Self::Layer { .. } | Self::VisionLayer { .. })
    }

    /// Whether each decode step of a built-in family computes it again.
    pub fn repeats_in_decode(&self) -> bool {
        matches!(self, Self::Layer { .. } | Self::CachedKey { .. } | Self::CachedValue { .. } | Self::Logits)
    }

    /// Whether each of its rows is a place in a picture.
    pub fn lies_on_picture(&self) -> bool {
        use Holds::*;
        matches!(
            self,
            Patches
                | VisionRope
                | VisionEmbed
                | VisionLayer { .. }
                | DeepstackFeature { .. }
                | VisionNorm
                | Merger
                | Features
        )
    }

    /// Whether the reference has no use for the port's tensor, and so can go on past one of the
    /// wrong shape.
    pub fn stands_alone(&self) -> bool {
        use Holds::*;
        matches!(
            self,
            Grid | WindowIndex
                | WindowBounds
                | FrameBounds
                | InputIds
                | PositionIds
                | Named { role: Role::Weight | Role::Setting, .. }
                | Named { role: Role::Input | Role::Output | Role::Tokens | Role::Unknown, .. }
        )
    }

    /// Every built-in stage, with `index` for those that have one.
    fn built_in(index: usize) -> impl Iterator<Item = Self> {
        use Holds::*;
        let before_the_model =
            [Resized { index }, Patches, Grid, WindowIndex, WindowBounds, FrameBounds, InputIds, PositionIds];
        let tower = [VisionRope, VisionEmbed, VisionLayer { index }, VisionNorm, Merger, Features];
        let decoder =
            [Embeddings, Layer { index }, CachedKey { index }, CachedValue { index }, Logits, Tokens];
        let deepstack = [DeepstackFeature { index }, DeepstackSum { index }];
        before_the_model.into_iter().chain(tower).chain(decoder).chain(deepstack)
    }
}

impl StageId {
    pub fn of_request(self, request: RequestId) -> Self {
        Self { request, ..self }
    }

    /// Reads a built-in stage's name back, for the stored formats that hold only that.
    pub fn from_stored_name(name: &str) -> Option<Self> {
        let numbers: Vec<usize> = name.split('.').filter_map(|part| part.parse().ok()).collect();
        let steps = [0, numbers.first().map_or(0, |decode| decode.saturating_add(1))];
        Holds::built_in(numbers.last().copied().unwrap_or(0))
            .flat_map(|holds| steps.map(|step| holds.clone().in_step(step)))
            .find(|stage| stage.to_string() == name)
    }
}

/// The name without its request's label, which only the plan knows.
impl fmt::Display for StageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_decode = self.step > 0 && self.holds.repeats_in_decode();
        if is_decode {
            write!(f, "decode.{}.", self.step - 1)?;
        }
        match &self.holds {
            Holds::Resized { index } => write!(f, "image.{index}.resized"),
            Holds::Patches => f.write_str("patches"),
            Holds::Grid => f.write_str("grid"),
            Holds::WindowIndex => f.write_str("window_index"),
            Holds::WindowBounds => f.write_str("cu_window_seqlens"),
            Holds::FrameBounds => f.write_str("cu_seqlens"),
            Holds::InputIds => f.write_str("input_ids"),
            Holds::PositionIds => f.write_str("position_ids"),
            Holds::VisionRope => f.write_str("vision.rope"),
            Holds::VisionEmbed => f.write_str("vision.embed"),
            Holds::VisionLayer { index } => write!(f, "vision.layer.{index}"),
            Holds::DeepstackFeature { index } => write!(f, "vision.deepstack.{index}"),
            Holds::VisionNorm => f.write_str("vision.norm"),
            Holds::Merger => f.write_str("vision.merger"),
            Holds::Features => f.write_str("vision.features"),
            Holds::Embeddings => f.write_str("embeddings"),
            Holds::Layer { index } if is_decode => write!(f, "layer.{index}"),
            Holds::Layer { index } => write!(f, "text.layer.{index}"),
            Holds::CachedKey { index } => write!(f, "kv.{index}.key"),
            Holds::CachedValue { index } => write!(f, "kv.{index}.value"),
            Holds::DeepstackSum { index } => write!(f, "text.deepstack.{index}"),
            Holds::Logits => f.write_str("logits"),
            Holds::Tokens => f.write_str("tokens"),
            Holds::Named { name, .. } => f.write_str(name),
        }
    }
}
