//! The steps that decoders share.

use super::{DecoderBlock, DecoderSizes, Forward, Phase};
use crate::plan::Holds;
use crate::ports::iree::blocks::Builder;
use crate::ports::iree::decoder::{Decoder, LAYER_PREFIX, write_prompt};
use crate::ports::iree::hlo::Value;

impl Forward {
    pub fn embeddings(&mut self) -> Holds {
        self.in_decoder(Holds::Embeddings, Embeddings, &[("features", &Holds::Features)])
    }

    pub fn decoder_layer(&mut self, index: usize, hidden: &Holds) -> Holds {
        self.in_decoder(Holds::Layer { index }, DecoderLayer(index), &[("hidden", hidden)])
    }
}

/// `text`, with the row of each picture token replaced by `placed` of the input `features`.
pub fn at_features<'g>(
    b: Builder<'g>,
    sizes: DecoderSizes,
    text: Value<'g>,
    placed: impl FnOnce(Value<'g>) -> Value<'g>,
) -> Value<'g> {
    let features = b.input("features", &[sizes.features, text.width()]);
    let seen = placed(features.rows(b.indexes("feature_rows", &[sizes.rows])));
    let flags = b.indexes("is_feature", &[sizes.rows]).reshape(&[sizes.rows, 1]);
    flags.less_than(b.graph.index(1)).select(text, seen)
}

#[derive(Debug)]
struct Embeddings;

impl DecoderBlock for Embeddings {
    fn title(&self, _: Phase) -> &'static str {
        "the embeddings"
    }

    fn graph<'g>(&self, decoder: &Decoder, b: Builder<'g>, sizes: DecoderSizes) -> Value<'g> {
        let text = decoder.embed(b, sizes.rows);
        if sizes.features == 0 { text } else { at_features(b, sizes, text, |features| features) }
    }
}

#[derive(Debug)]
pub struct DecoderLayer(pub usize);

impl DecoderBlock for DecoderLayer {
    fn title(&self, phase: Phase) -> &'static str {
        match phase {
            Phase::Prefill => "a prefill layer",
            Phase::Decode => "a decode layer",
        }
    }

    fn graph<'g>(&self, decoder: &Decoder, b: Builder<'g>, sizes: DecoderSizes) -> Value<'g> {
        match sizes.phase {
            Phase::Prefill => decoder.prefill(b, sizes.rows, sizes.cache, write_prompt),
            Phase::Decode => decoder.decode(b, sizes.cache),
        }
    }

    fn weight_prefix(&self) -> String {
        format!("{LAYER_PREFIX}{}.", self.0)
    }

    fn cache_layer(&self) -> Option<usize> {
        Some(self.0)
    }
}
