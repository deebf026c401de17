//! Deepstack: features from inside the tower, added to the picture's rows between decoder layers.

use super::merger_mlp;
use crate::ports::iree::blocks::{Builder, Norm, NormKind};
use crate::ports::iree::decoder::Decoder;
use crate::ports::iree::forward::{DecoderBlock, DecoderSizes, Phase, TowerBlock, TowerSizes, at_features};
use crate::ports::iree::hlo::Value;
use crate::ports::iree::vision::Tower;
use crate::ports::iree::vision::plan::Plan;

/// Unlike the tower's last merger, it joins a group's rows before its norm.
#[derive(Debug)]
pub struct DeepstackMerger(pub usize);

impl TowerBlock for DeepstackMerger {
    fn title(&self) -> &'static str {
        "a deepstack merger"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, TowerSizes { units, .. }: TowerSizes) -> Value<'g> {
        let group_width = tower.unit_rows() * tower.width();
        let groups = tower.hidden(b, "hidden", units).reshape(&[units, group_width]);
        let normed = Norm::new("norm", NormKind::Layer, 1e-6).apply(b, groups);
        merger_mlp("", group_width, tower.output_width()).apply(b, normed)
    }

    fn weight_prefix(&self, _: &Tower) -> String {
        format!("visual.deepstack_merger_list.{}.", self.0)
    }

    fn rows(&self, _: &Tower, plan: &Plan) -> usize {
        plan.units
    }
}

#[derive(Debug)]
pub struct AddFeature;

impl DecoderBlock for AddFeature {
    fn title(&self, _: Phase) -> &'static str {
        "a deepstack sum"
    }

    fn graph<'g>(&self, decoder: &Decoder, b: Builder<'g>, sizes: DecoderSizes) -> Value<'g> {
        let hidden = b.input("hidden", &[sizes.rows, decoder.width]);
        at_features(b, sizes, hidden, |features| hidden + features)
    }

    fn is_needed(&self, sizes: DecoderSizes) -> bool {
        sizes.features > 0
    }
}
