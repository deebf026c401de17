//! A model's forward pass as a list of steps. A family composes the list, from the blocks here and
//! from any of its own, and the engine walks it.

mod decoder;
mod tower;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use decoder::{DecoderLayer, at_features};
pub use tower::PatchEmbedding;

use super::Spec;
use super::blocks::Builder;
use super::decoder::{CacheShape, Decoder};
use super::hlo::Value;
use super::vision::plan::{Plan, SegmentShape};
use super::vision::{Reach, Tower};
use crate::plan::Holds;
use crate::tensor::Tensor;

/// Every size here is a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TowerSizes {
    /// Tiles or merge groups.
    pub units: usize,
    /// Present for a block that has a reach.
    pub segments: Option<SegmentShape>,
}

/// Every size here is a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DecoderSizes {
    pub phase: Phase,
    /// A prompt's tokens, or a decode step's slots.
    pub rows: usize,
    /// The rows that the tower gave. None without a picture, and none in a decode step.
    pub features: usize,
    pub cache: CacheShape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    Prefill,
    Decode,
}

/// What a step of the tower computes. It runs once for a request that has pictures.
pub trait TowerBlock: Any + Debug + Send + Sync {
    /// As in "compiling the merger".
    fn title(&self) -> &'static str;

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g>;

    /// What goes before the names of its weights. Blocks that differ in this alone share a program.
    fn weight_prefix(&self, _tower: &Tower) -> String {
        String::new()
    }

    /// The graph's inputs that the host works out from the plan.
    fn host_inputs(&self, _tower: &Tower, _plan: &Plan) -> Vec<(&'static str, Tensor)> {
        Vec::new()
    }

    /// How many rows of its output are not padding.
    fn rows(&self, _tower: &Tower, plan: &Plan) -> usize {
        plan.rows()
    }

    /// Which patches attend to each other in it, if any do.
    fn reach(&self, _tower: &Tower) -> Option<Reach> {
        None
    }
}

/// What a step of the decoder computes. It runs for the prompt, and again in each decode step.
pub trait DecoderBlock: Debug + Send + Sync {
    fn title(&self, phase: Phase) -> &'static str;

    fn graph<'g>(&self, decoder: &Decoder, b: Builder<'g>, sizes: DecoderSizes) -> Value<'g>;

    /// As for a [`TowerBlock`].
    fn weight_prefix(&self) -> String {
        String::new()
    }

    /// The layer whose cache it reads and writes.
    fn cache_layer(&self) -> Option<usize> {
        None
    }

    /// Where it is not needed there is no such stage, and its first input goes on in its place.
    fn is_needed(&self, _sizes: DecoderSizes) -> bool {
        true
    }
}

#[derive(Debug)]
pub struct Step<B: ?Sized> {
    pub holds: Holds,
    pub block: Arc<B>,
    /// Each earlier stage that it takes, under the name of its graph's input.
    pub reads: Vec<(String, Holds)>,
}

impl<B: ?Sized> Clone for Step<B> {
    fn clone(&self) -> Self {
        Self { holds: self.holds.clone(), block: self.block.clone(), reads: self.reads.clone() }
    }
}

/// The tower's first steps may read `patches`, and the output head reads the decoder's last step.
/// Where no step holds the features, they are the output of the tower's last.
#[derive(Clone, Debug, Default)]
pub struct Forward {
    pub tower: Vec<Step<dyn TowerBlock>>,
    pub decoder: Vec<Step<dyn DecoderBlock>>,
}

fn owned(reads: &[(&str, &Holds)]) -> Vec<(String, Holds)> {
    reads.iter().map(|&(name, holds)| (name.to_owned(), holds.clone())).collect()
}

impl Forward {
    /// Adds a step, and returns what later steps read it by.
    pub fn in_tower(&mut self, holds: Holds, block: impl TowerBlock, reads: &[(&str, &Holds)]) -> Holds {
        self.tower.push(Step { holds: holds.clone(), block: Arc::new(block), reads: owned(reads) });
        holds
    }

    /// Adds a step, and returns what later steps read it by.
    pub fn in_decoder(
        &mut self,
        holds: Holds,
        block: impl DecoderBlock + 'static,
        reads: &[(&str, &Holds)],
    ) -> Holds {
        self.decoder.push(Step { holds: holds.clone(), block: Arc::new(block), reads: owned(reads) });
        holds
    }

    /// For a model whose tower reaches its decoder through the embeddings alone.
    pub fn straight(spec: &Spec) -> Self {
        let mut forward = Self::default();
        if let Some(vision) = &spec.vision {
            forward.straight_tower(&vision.tower);
        }
        let mut hidden = forward.embeddings();
        for layer in 0..spec.decoder.depth {
            hidden = forward.decoder_layer(layer, &hidden);
        }
        forward
    }

    fn straight_tower(&mut self, tower: &Tower) {
        let mut states = vec![self.patch_embedding(tower, PatchEmbedding)];
        for layer in 0..tower.reaches.len() {
            states.push(self.vision_layer(layer, &states[layer]));
        }
        let mut last = states[tower.reaches.len()].clone();
        if let Some(norm) = &tower.norm {
            last = self.tower_norm(norm, &last);
        }
        let merged = match &tower.merger.sources[..] {
            [] => self.merger(&[&last]),
            sources => self.merger(&sources.iter().map(|&state| &states[state]).collect::<Vec<_>>()),
        };
        if tower.has_windows() {
            self.restored_order(&merged);
        }
    }

    /// The stage that the output head reads.
    pub fn last(&self) -> &Holds {
        &self.decoder.last().expect("a decoder has at least its embeddings").holds
    }

    /// Every stage that is read, once for each step that reads it.
    pub fn reads(&self) -> impl Iterator<Item = &Holds> {
        let of_tower = self.tower.iter().flat_map(|step| &step.reads);
        let of_decoder = self.decoder.iter().flat_map(|step| &step.reads);
        of_tower.chain(of_decoder).map(|(_, holds)| holds).chain([self.last()])
    }
}
