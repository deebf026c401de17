//! Every compiled stage as a value. With a spec and a dtype, it gives its graph.

use super::Spec;
use super::blocks::{Builder, Kernels};
use super::decoder::{CacheShape, LAYER_PREFIX};
use super::hlo::{Graph, Module};
use super::vision::Geometry;
use super::vision::plan::{Plan, SegmentShape};
use crate::error::{Error, Result};
use crate::tensor::DType;

/// The name of every stage's main result.
pub const OUTPUT: &str = "output";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TowerStep {
    Rope,
    Embed,
    Block { layer: usize, segments: SegmentShape },
    Norm,
    Merger,
    Restore,
}

/// Every size here is a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Tower { step: TowerStep, units: usize },
    Embeddings { tokens: usize, features: usize },
    Prefill { layer: usize, tokens: usize, cache: CacheShape },
    Decode { layer: usize, cache: CacheShape },
    Logits { rows: usize, picks: usize },
}

impl Stage {
    /// The stages that a request goes through, in order.
    pub fn all(spec: &Spec, plan: Option<&Plan>, tokens: usize, cache: CacheShape) -> Vec<Self> {
        let (mut stages, mut features) = (Vec::new(), 0);
        if let (Some(vision), Some(plan)) = (&spec.vision, plan) {
            stages.extend(
                TowerStep::all(&vision.tower, plan)
                    .into_iter()
                    .map(|step| Self::Tower { step, units: plan.bucket }),
            );
            features = plan.bucket * vision.tower.unit_tokens();
        }
        stages.push(Self::Embeddings { tokens, features });
        stages.extend((0..spec.decoder.depth).map(|layer| Self::Prefill { layer, tokens, cache }));
        stages.push(Self::Logits { rows: tokens, picks: 1 });
        stages.push(Self::Embeddings { tokens: cache.slots, features: 0 });
        stages.extend((0..spec.decoder.depth).map(|layer| Self::Decode { layer, cache }));
        stages.push(Self::Logits { rows: cache.slots, picks: cache.slots });
        stages
    }

    /// What goes before the names of the stage's weights. Layers differ in this alone, so they
    /// share one program.
    pub fn weight_prefix(self, spec: &Spec) -> String {
        match (self, &spec.vision) {
            (Self::Tower { step: TowerStep::Block { layer, .. }, .. }, Some(vision)) => {
                format!("{}{layer}.", vision.tower.block_prefix)
            }
            (Self::Prefill { layer, .. } | Self::Decode { layer, .. }, _) => {
                format!("{LAYER_PREFIX}{layer}.")
            }
            _ => String::new(),
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Tower { step: TowerStep::Rope, .. } => "the rotary table",
            Self::Tower { step: TowerStep::Embed, .. } => "the patch embedding",
            Self::Tower { step: TowerStep::Block { .. }, .. } => "a vision block",
            Self::Tower { step: TowerStep::Norm, .. } => "the tower's norm",
            Self::Tower { step: TowerStep::Merger, .. } => "the merger",
            Self::Tower { step: TowerStep::Restore, .. } => "the restored order",
            Self::Embeddings { .. } => "the embeddings",
            Self::Prefill { .. } => "a prefill layer",
            Self::Decode { .. } => "a decode layer",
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
            Self::Tower { step, units } => {
                let tower = &spec.vision.as_ref().expect("only a model with a tower plans its stages").tower;
                match (step, &tower.geometry, &tower.norm) {
                    (TowerStep::Rope, Geometry::Packed(packed), _) => tower.rope(b, packed, units),
                    (TowerStep::Embed, ..) => tower.embed(b, units),
                    (TowerStep::Block { segments, .. }, ..) => tower.layer(b, units, segments),
                    (TowerStep::Norm, _, Some(norm)) => norm.apply(b, tower.hidden(b, "hidden", units)),
                    (TowerStep::Merger, ..) => tower.merge(b, units),
                    (TowerStep::Restore, ..) => tower.restore(b, units),
                    (TowerStep::Rope | TowerStep::Norm, ..) => {
                        unreachable!("a tower plans only the steps that it has")
                    }
                }
            }
            Self::Embeddings { tokens, features } => spec.decoder.embed(b, tokens, features),
            Self::Prefill { tokens, cache, .. } => spec.decoder.prefill(b, tokens, cache),
            Self::Decode { cache, .. } => spec.decoder.decode(b, cache),
            Self::Logits { rows, picks } => spec.decoder.logits(b, rows, picks),
        };
        graph.output(OUTPUT, output);
        graph.finish().map_err(|cause| {
            Error::Input(format!("the config's sizes do not fit together in {}: {cause}.", self.title()))
        })
    }
}

impl TowerStep {
    pub fn all(tower: &super::vision::Tower, plan: &Plan) -> Vec<Self> {
        let packed = matches!(tower.geometry, Geometry::Packed(_));
        let blocks = tower
            .reaches
            .iter()
            .enumerate()
            .map(|(layer, &reach)| Self::Block { layer, segments: plan.segment_shape(reach) });
        let before = packed.then_some(Self::Rope).into_iter().chain([Self::Embed]);
        let after = [
            tower.norm.as_ref().map(|_| Self::Norm),
            Some(Self::Merger),
            tower.has_windows().then_some(Self::Restore),
        ];
        before.chain(blocks).chain(after.into_iter().flatten()).collect()
    }
}
