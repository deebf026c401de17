//! A model as plain data. Everything that differs between families is a value here.

use std::fmt::Debug;
use std::sync::Arc;

use super::blocks::Accumulators;
use super::decoder::Decoder;
use super::decoder::positions::{Causality, Routing};
use super::forward::Forward;
use super::media::{Layout, Processor};
use super::vision::plan::Grid;
use super::vision::{Geometry, Tower};

#[derive(Clone, Debug)]
pub struct Spec {
    pub vision: Option<Vision>,
    pub decoder: Decoder,
    /// The order in which those run, and what each reads.
    pub forward: Forward,
    pub routing: Routing,
    pub causality: Causality,
    pub accumulators: Accumulators,
}

#[derive(Clone, Debug)]
pub struct Vision {
    pub images: Processor,
    pub video: Option<VideoInput>,
    pub tower: Tower,
    pub image_token: u32,
    /// Stands in for the image token in a prompt that has none.
    pub fallback_token: Option<u32>,
    /// How many of a split picture's views get placeholders.
    pub placed_views: usize,
}

#[derive(Clone, Debug)]
pub struct VideoInput {
    pub processor: Processor,
    pub token: u32,
    pub frames_per_patch: usize,
    /// Where set, positions follow the clock. Otherwise they count patches in time.
    pub positions_per_second: Option<f32>,
    /// Without them, a video is one run of placeholders.
    pub captions: Option<Arc<dyn Captions>>,
}

/// The text that a family writes between a video's frames.
pub trait Captions: Debug + Send + Sync {
    /// A chat template that the family uses for video, in place of the checkpoint's. It is given
    /// the video's `placeholder`.
    fn template(&self) -> Option<&'static str> {
        None
    }

    /// The prompt with the video's one placeholder turned into one for each patch in time.
    fn write(&self, prompt: &str, placeholder: &str, frames: usize, fps: f64) -> String;
}

/// What a user may set that the checkpoint's files do not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpecOptions {
    pub max_patches: Option<usize>,
}

impl Spec {
    pub fn new(decoder: Decoder, routing: Routing) -> Self {
        Self {
            vision: None,
            decoder,
            forward: Forward::default(),
            routing,
            causality: Causality::Index,
            accumulators: Accumulators::default(),
        }
    }
}

impl Vision {
    pub fn new(images: Processor, tower: Tower, image_token: u32) -> Self {
        Self { images, video: None, tower, image_token, fallback_token: None, placed_views: usize::MAX }
    }

    pub fn grid(&self, layout: &Layout) -> Grid {
        let (frames, size) = layout.view_sizes();
        Grid { frames, height: size.height / self.tower.patch, width: size.width / self.tower.patch }
    }

    /// The shape, in tokens, of each run of placeholders that a grid gets.
    pub fn token_grids(&self, grid: Grid) -> Vec<Grid> {
        match &self.tower.geometry {
            Geometry::Packed(packed) => {
                vec![Grid { height: grid.height / packed.merge, width: grid.width / packed.merge, ..grid }]
            }
            Geometry::Tiles(_) => {
                let tokens = self.tower.unit_tokens();
                let height = if tokens.isqrt().pow(2) == tokens { tokens.isqrt() } else { 1 };
                vec![Grid { frames: 1, height, width: tokens / height }; grid.frames]
            }
        }
    }

    /// All the tokens that a picture's one placeholder becomes.
    pub fn expanded_tokens(&self, layout: &Layout) -> usize {
        self.token_grids(self.grid(layout)).iter().map(Grid::count).sum::<usize>()
            + self.images.sizing.marker_tokens(layout)
    }
}
