//! The faults that edit a model's list of steps.

use std::any::Any;
use std::sync::Arc;

use crate::plan::Holds;
use crate::ports::iree::Spec;
use crate::ports::iree::blocks::Builder;
use crate::ports::iree::decoder::Decoder;
use crate::ports::iree::families::qwen3::position_table::{Alignment, PositionedEmbedding};
use crate::ports::iree::forward::{DecoderBlock, DecoderLayer, DecoderSizes, Phase};
use crate::ports::iree::hlo::Value;

pub fn merge_earlier_states(spec: &mut Spec) {
    let mergers = spec.forward.tower.iter_mut().filter(|step| step.holds == Holds::Merger);
    for (_, state) in mergers.flat_map(|step| &mut step.reads) {
        if let Holds::VisionLayer { index } = *state {
            *state = index.checked_sub(1).map_or(Holds::VisionEmbed, |index| Holds::VisionLayer { index });
        }
    }
}

pub fn lose_prefill_writes(spec: &mut Spec) {
    for step in &mut spec.forward.decoder {
        if let Some(layer) = step.block.cache_layer() {
            step.block = Arc::new(Forgetful(DecoderLayer(layer)));
        }
    }
}

#[derive(Debug)]
struct Forgetful(DecoderLayer);

impl DecoderBlock for Forgetful {
    fn title(&self, phase: Phase) -> &'static str {
        self.0.title(phase)
    }

    fn graph<'g>(&self, decoder: &Decoder, b: Builder<'g>, sizes: DecoderSizes) -> Value<'g> {
        match sizes.phase {
            Phase::Prefill => decoder.prefill(b, sizes.rows, sizes.cache, |cache, _, _| cache),
            Phase::Decode => self.0.graph(decoder, b, sizes),
        }
    }

    fn weight_prefix(&self) -> String {
        self.0.weight_prefix()
    }

    fn cache_layer(&self) -> Option<usize> {
        self.0.cache_layer()
    }
}

/// Whether the decoder adds a deepstack feature after this layer.
pub fn adds_feature(spec: &Spec, index: usize) -> bool {
    spec.forward.decoder.iter().any(|step| step.holds == Holds::DeepstackSum { index })
}

/// The first two features trade places.
pub fn swap_features(spec: &mut Spec) {
    for (_, read) in spec.forward.decoder.iter_mut().flat_map(|step| &mut step.reads) {
        if let Holds::DeepstackFeature { index: index @ (0 | 1) } = read {
            *index = 1 - *index;
        }
    }
}

/// The step that resizes a position table, and its block.
pub fn position_table(spec: &Spec) -> Option<(usize, &PositionedEmbedding)> {
    let mut blocks = spec.forward.tower.iter().map(|step| &*step.block as &dyn Any).enumerate();
    blocks.find_map(|(step, block)| Some((step, block.downcast_ref()?)))
}

pub fn align_table_at_edges(spec: &mut Spec) {
    if let Some((step, sound)) = position_table(spec) {
        let mut block = sound.clone();
        block.alignment = Alignment::Edges;
        spec.forward.tower[step].block = Arc::new(block);
    }
}
