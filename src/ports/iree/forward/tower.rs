//! The steps that towers share.

use super::{Forward, TowerBlock, TowerSizes};
use crate::plan::Holds;
use crate::ports::iree::blocks::{Builder, Norm};
use crate::ports::iree::hlo::Value;
use crate::ports::iree::vision::plan::{Plan, Segments, inverse};
use crate::ports::iree::vision::{Geometry, Packed, Reach, Tower};
use crate::tensor::Tensor;

impl Forward {
    /// A packed tower's rotary table comes first.
    pub fn patch_embedding(&mut self, tower: &Tower, block: impl TowerBlock) -> Holds {
        if matches!(tower.geometry, Geometry::Packed(_)) {
            self.in_tower(Holds::VisionRope, RotaryTable, &[]);
        }
        self.in_tower(Holds::VisionEmbed, block, &[("patches", &Holds::Patches)])
    }

    pub fn vision_layer(&mut self, index: usize, hidden: &Holds) -> Holds {
        let reads = [("hidden", hidden), ("rope", &Holds::VisionRope)];
        self.in_tower(Holds::VisionLayer { index }, VisionLayer(index), &reads)
    }

    pub fn tower_norm(&mut self, norm: &Norm, hidden: &Holds) -> Holds {
        self.in_tower(Holds::VisionNorm, TowerNorm(norm.clone()), &[("hidden", hidden)])
    }

    pub fn merger(&mut self, states: &[&Holds]) -> Holds {
        let names: Vec<String> = (0..states.len()).map(|at| format!("hidden.{at}")).collect();
        let reads: Vec<_> = names.iter().map(String::as_str).zip(states.iter().copied()).collect();
        self.in_tower(Holds::Merger, Merging, &reads)
    }

    pub fn restored_order(&mut self, merged: &Holds) -> Holds {
        self.in_tower(Holds::Features, RestoredOrder, &[("merged", merged)])
    }
}

fn packed(tower: &Tower) -> &Packed {
    let Geometry::Packed(packed) = &tower.geometry else { unreachable!("only a packed tower has this step") };
    packed
}

#[derive(Debug)]
struct RotaryTable;

impl TowerBlock for RotaryTable {
    fn title(&self) -> &'static str {
        "the rotary table"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        tower.rope(b, packed(tower), sizes.units)
    }

    fn host_inputs(&self, tower: &Tower, plan: &Plan) -> Vec<(&'static str, Tensor)> {
        let (y, x): (Vec<usize>, Vec<usize>) =
            plan.places(packed(tower).merge).into_iter().map(|(_, y, x)| (y, x)).unzip();
        let axes = [y, x].map(|axis| Tensor::index_vector(axis).pad_rows(plan.bucket_rows()));
        vec![("positions", Tensor::concat(&axes).reshape(&[2, plan.bucket_rows()]))]
    }
}

#[derive(Debug)]
pub struct PatchEmbedding;

impl TowerBlock for PatchEmbedding {
    fn title(&self) -> &'static str {
        "the patch embedding"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        tower.embed(b, sizes.units)
    }

    fn host_inputs(&self, _: &Tower, plan: &Plan) -> Vec<(&'static str, Tensor)> {
        vec![("order", Tensor::index_vector(plan.row_order()).pad_rows(plan.bucket_rows()))]
    }
}

#[derive(Debug)]
struct VisionLayer(usize);

impl TowerBlock for VisionLayer {
    fn title(&self) -> &'static str {
        "a vision block"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        tower.layer(b, sizes.units, sizes.segments.expect("a block that has a reach is given its segments"))
    }

    fn weight_prefix(&self, tower: &Tower) -> String {
        format!("{}{}.", tower.block_prefix, self.0)
    }

    fn host_inputs(&self, tower: &Tower, plan: &Plan) -> Vec<(&'static str, Tensor)> {
        let Segments { members, lengths, places } = plan.segments(tower.reaches[self.0]);
        vec![("members", members), ("lengths", lengths), ("places", places)]
    }

    fn reach(&self, tower: &Tower) -> Option<Reach> {
        Some(tower.reaches[self.0])
    }
}

#[derive(Debug)]
struct TowerNorm(Norm);

impl TowerBlock for TowerNorm {
    fn title(&self) -> &'static str {
        "the tower's norm"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        self.0.apply(b, tower.hidden(b, "hidden", sizes.units))
    }
}

#[derive(Debug)]
struct Merging;

impl TowerBlock for Merging {
    fn title(&self) -> &'static str {
        "the merger"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        tower.merge(b, sizes.units)
    }

    fn rows(&self, tower: &Tower, plan: &Plan) -> usize {
        plan.units * tower.unit_tokens()
    }
}

#[derive(Debug)]
struct RestoredOrder;

impl TowerBlock for RestoredOrder {
    fn title(&self) -> &'static str {
        "the restored order"
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        tower.restore(b, sizes.units)
    }

    fn host_inputs(&self, _: &Tower, plan: &Plan) -> Vec<(&'static str, Tensor)> {
        vec![("order", Tensor::index_vector(inverse(&plan.window_index)).pad_rows(plan.bucket))]
    }

    fn rows(&self, _: &Tower, plan: &Plan) -> usize {
        plan.units
    }
}
