//! A step of the forward pass at one size. With a spec and a dtype, it gives its graph.

use super::Spec;
use super::blocks::{Builder, Kernels};
use super::decoder::CacheShape;
use super::forward::{DecoderSizes, Phase, TowerSizes};
use super::hlo::{Graph, Module};
use super::vision::Tower;
use super::vision::plan::Plan;
use crate::error::{Error, Result};
use crate::tensor::DType;

/// The name of every stage's main result.
pub const OUTPUT: &str = "output";

/// `step` is a place in the tower's or the decoder's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Tower { step: usize, sizes: TowerSizes },
    Decoder { step: usize, sizes: DecoderSizes },
    Logits { rows: usize, picks: usize },
}

fn tower_of(spec: &Spec) -> &Tower {
    &spec.vision.as_ref().expect("only a model with a tower has its steps").tower
}

impl DecoderSizes {
    pub fn of_prompt(spec: &Spec, plan: Option<&Plan>, tokens: usize, cache: CacheShape) -> Self {
        let features = plan.map_or(0, |plan| plan.bucket * tower_of(spec).unit_tokens());
        Self { phase: Phase::Prefill, rows: tokens, features, cache }
    }

    pub fn of_decode(cache: CacheShape) -> Self {
        Self { phase: Phase::Decode, rows: cache.slots, features: 0, cache }
    }
}

impl Stage {
    pub fn in_tower(spec: &Spec, step: usize, plan: &Plan) -> Self {
        let reach = spec.forward.tower[step].block.reach(tower_of(spec));
        let segments = reach.map(|reach| plan.segment_shape(reach));
        Self::Tower { step, sizes: TowerSizes { units: plan.bucket, segments } }
    }

    /// A prompt has logits for its last token only.
    pub fn logits(DecoderSizes { phase, rows, .. }: DecoderSizes) -> Self {
        Self::Logits { rows, picks: if phase == Phase::Prefill { 1 } else { rows } }
    }

    /// The stages that a request goes through, in order.
    pub fn all(spec: &Spec, plan: Option<&Plan>, tokens: usize, cache: CacheShape) -> Vec<Self> {
        let mut stages = Vec::new();
        if let Some(plan) = plan {
            stages.extend((0..spec.forward.tower.len()).map(|step| Self::in_tower(spec, step, plan)));
        }
        for sizes in [DecoderSizes::of_prompt(spec, plan, tokens, cache), DecoderSizes::of_decode(cache)] {
            let steps = &spec.forward.decoder;
            let needed = (0..steps.len()).filter(|&step| steps[step].block.is_needed(sizes));
            stages.extend(needed.map(|step| Self::Decoder { step, sizes }));
            stages.push(Self::logits(sizes));
        }
        stages
    }

    pub fn weight_prefix(self, spec: &Spec) -> String {
        match self {
            Self::Tower { step, .. } => spec.forward.tower[step].block.weight_prefix(tower_of(spec)),
            Self::Decoder { step, .. } => spec.forward.decoder[step].block.weight_prefix(),
            Self::Logits { .. } => String::new(),
        }
    }

    pub fn title(self, spec: &Spec) -> &'static str {
        match self {
            Self::Tower { step, .. } => spec.forward.tower[step].block.title(),
            Self::Decoder { step, sizes } => spec.forward.decoder[step].block.title(sizes.phase),
            Self::Logits { .. } => "the logits",
        }
    }

    /// `stored_dtype` takes a weight's full name.
    pub fn graph(
        self,
        spec: &Spec,
        dtype: DType,
        stored_dtype: &dyn Fn(&str) -> DType,
        kernels: Kernels,
        with_parts: bool,
    ) -> Result<Module> {
        let (graph, prefix) = (Graph::default(), self.weight_prefix(spec));
        let stored_dtype = |name: &str| stored_dtype(&format!("{prefix}{name}"));
        let b = Builder {
            graph: &graph,
            dtype,
            accumulators: spec.accumulators,
            stored_dtype: &stored_dtype,
            kernels,
            with_parts,
        };
        let output = match self {
            Self::Tower { step, sizes } => spec.forward.tower[step].block.graph(tower_of(spec), b, sizes),
            Self::Decoder { step, sizes } => spec.forward.decoder[step].block.graph(&spec.decoder, b, sizes),
            Self::Logits { rows, picks } => spec.decoder.logits(b, rows, picks),
        };
        graph.output(OUTPUT, output);
        graph.finish().map_err(|cause| {
            Error::Input(format!("the config's sizes do not fit together in {}: {cause}.", self.title(spec)))
        })
    }
}
