//! One request's way from pixels to text embeddings, stage by stage.

use std::collections::HashMap;
use std::ops::Range;

use super::executor::{Call, Executor, Rows};
use super::runtime::Buffer;
use super::stages::{OUTPUT, Stage, TowerStep};
use super::vision::plan::{Plan, inverse};
use super::vision::{Geometry, Reach, Tower};
use super::{Prepared, Spec, Vision, buckets};
use crate::error::Error;
use crate::plan::{Flow, Holds, RequestId, Rerun, StageId, StageOutput, StageSink};
use crate::tensor::Tensor;

/// Hands one request's stages to the sink, and goes on with whatever the sink answers.
pub(super) struct Chain<'a> {
    pub executor: &'a Executor<'a>,
    pub sink: &'a mut dyn StageSink,
    pub request: RequestId,
    pub step: usize,
}

impl Chain<'_> {
    fn offer(
        &mut self,
        holds: Holds,
        label: Option<&'static str>,
        tensor: Tensor,
        source: Option<&dyn Rerun>,
    ) -> Flow<Option<Tensor>> {
        let id = StageId { request: self.request, step: self.step, holds };
        self.sink.stage(StageOutput { label, source, ..StageOutput::new(id, tensor) })
    }

    /// A stage computed on the host.
    pub fn host(&mut self, holds: Holds, tensor: Tensor) -> Flow<Tensor> {
        if !self.sink.wants(self.request)? {
            return Ok(tensor);
        }
        Ok(self.offer(holds, None, tensor.clone(), None)?.unwrap_or(tensor))
    }

    /// A stage computed on the device. Gives the sink's replacement for those rows, if it has one.
    pub fn device(
        &mut self,
        holds: Holds,
        label: Option<&'static str>,
        rows: &Rows<'_>,
    ) -> Flow<Option<Tensor>> {
        if !self.sink.wants(self.request)? {
            return Ok(None);
        }
        self.offer(holds, label, rows.download()?, Some(rows))
    }

    /// A stage's main output, for the next stage to take.
    pub fn pass_on(
        &mut self,
        holds: Holds,
        label: Option<&'static str>,
        call: &Call<'_>,
        range: Range<usize>,
    ) -> Flow<Buffer> {
        let replacement = self.device(holds, label, &Rows { call, output: OUTPUT, range: range.clone() })?;
        self.replaced(call.output(OUTPUT), range, replacement)
    }

    pub fn replaced(&self, buffer: Buffer, range: Range<usize>, replacement: Option<Tensor>) -> Flow<Buffer> {
        let Some(rows) = replacement else { return Ok(buffer) };
        let whole = buffer.download()?;
        let parts = [
            whole.slice(0, 0..range.start),
            rows.cast(whole.dtype()),
            whole.slice(0, range.end..whole.shape()[0]),
        ];
        Ok(self.executor.upload(&Tensor::concat(&parts))?)
    }

    /// The input of the first decoder layer.
    pub fn embeddings(&mut self, spec: &Spec, prepared: &Prepared) -> Flow<Buffer> {
        let seen = spec.vision.as_ref().zip(prepared.plan.as_ref());
        let patches = seen.map(|(vision, plan)| self.preprocess(vision, plan, prepared)).transpose()?;
        let ids: Vec<usize> = prepared.ids.iter().map(|&id| id as usize).collect();
        self.host(Holds::InputIds, Tensor::index_vector(ids.clone()))?;
        self.host(Holds::PositionIds, prepared.positions.clone())?;

        let (executor, length, tokens) = (self.executor, ids.len(), buckets::rows(ids.len()));
        let (mut inputs, mut features) = (vec![("ids", executor.indexes(ids, tokens)?)], 0);
        if let Some(((Vision { tower, .. }, plan), patches)) = seen.zip(patches) {
            let flags: Vec<usize> = prepared.is_feature.iter().map(|&flag| usize::from(flag)).collect();
            let (placed, made) = (flags.iter().sum::<usize>(), plan.units * tower.unit_tokens());
            if placed != made {
                let message = format!(
                    "the merger gives {made} features for {placed} placeholders. Use this model's own tokenizer."
                );
                return Err(Error::Input(message).into());
            }
            let rows = flags
                .iter()
                .scan(0, |before, flag| Some(std::mem::replace(before, *before + flag) * flag))
                .collect();
            inputs.push(("features", self.tower(tower, plan, patches)?));
            inputs.extend([
                ("feature_rows", executor.indexes(rows, tokens)?),
                ("is_feature", executor.indexes(flags, tokens)?),
            ]);
            features = plan.bucket * tower.unit_tokens();
        }
        self.pass_on(
            Holds::Embeddings,
            None,
            &executor.run(Stage::Embeddings { tokens, features }, inputs)?,
            0..length,
        )
    }

    fn preprocess(&mut self, vision: &Vision, plan: &Plan, prepared: &Prepared) -> Flow<Tensor> {
        let mut patches = Vec::new();
        for (index, medium) in prepared.media.iter().enumerate() {
            let views = medium.resized(vision)?;
            let shown =
                if views.shape()[0] == 1 { views.reshape(&views.shape()[1..]) } else { views.clone() };
            let views = self.host(Holds::Resized { index }, shown)?.reshape(views.shape());
            patches.push(medium.processor(vision).patches(&views));
        }
        let patches = self.host(Holds::Patches, Tensor::concat(&patches))?;
        if matches!(vision.tower.geometry, Geometry::Tiles(_)) {
            return Ok(patches);
        }
        let grids = plan.grids.iter().flat_map(|grid| [grid.frames, grid.height, grid.width]);
        self.host(Holds::Grid, Tensor::indexes(&[plan.grids.len(), 3], grids))?;
        if vision.tower.has_windows() {
            self.host(Holds::WindowIndex, Tensor::index_vector(plan.window_index.clone()))?;
            self.host(Holds::WindowBounds, Tensor::index_vector(plan.window_bounds.clone()))?;
        }
        self.host(Holds::FrameBounds, Tensor::index_vector(plan.frame_bounds.clone()))?;
        Ok(patches.pad_rows(plan.bucket_rows()))
    }

    fn tower(&mut self, tower: &Tower, plan: &Plan, patches: Tensor) -> Flow<Buffer> {
        let (executor, rows, tokens) = (self.executor, 0..plan.rows(), 0..plan.units * tower.unit_tokens());
        let run = |step, inputs: Vec<(&str, Buffer)>| {
            executor.run(Stage::Tower { step, units: plan.bucket }, inputs)
        };

        let mut rope = None;
        if let Geometry::Packed(packed) = &tower.geometry {
            let (y, x): (Vec<usize>, Vec<usize>) =
                plan.places(packed.merge).into_iter().map(|(_, y, x)| (y, x)).unzip();
            let axes = [y, x].map(|axis| Tensor::index_vector(axis).pad_rows(plan.bucket_rows()));
            let positions = executor.upload(&Tensor::concat(&axes).reshape(&[2, plan.bucket_rows()]))?;
            let call = run(TowerStep::Rope, vec![("positions", positions)])?;
            rope = Some(("rope", self.pass_on(Holds::VisionRope, None, &call, rows.clone())?));
        }
        let inputs = vec![
            ("patches", executor.upload(&patches)?),
            ("order", executor.indexes(plan.row_order(), plan.bucket_rows())?),
        ];
        drop(patches);
        let mut hidden =
            self.pass_on(Holds::VisionEmbed, None, &run(TowerStep::Embed, inputs)?, rows.clone())?;

        let mut kept = HashMap::new();
        for (layer, &reach) in tower.reaches.iter().enumerate() {
            kept.extend(tower.merger.sources.contains(&layer).then(|| (layer, hidden.clone())));
            let segments = plan.segments(reach);
            let mut inputs = Vec::from_iter(rope.clone().into_iter().chain([("hidden", hidden)]));
            for (name, indexes) in
                [("members", segments.members), ("lengths", segments.lengths), ("places", segments.places)]
            {
                inputs.push((name, executor.upload(&indexes)?));
            }
            let call = run(TowerStep::Block { layer, segments: plan.segment_shape(reach) }, inputs)?;
            let label = if reach == Reach::Window { "window" } else { "full" };
            hidden = self.pass_on(Holds::VisionLayer { index: layer }, Some(label), &call, rows.clone())?;
        }
        if tower.norm.is_some() {
            hidden = self.pass_on(
                Holds::VisionNorm,
                None,
                &run(TowerStep::Norm, vec![("hidden", hidden)])?,
                rows,
            )?;
        }

        let sources = &tower.merger.sources;
        let names: Vec<String> = (0..sources.len().max(1)).map(|at| format!("hidden.{at}")).collect();
        let source = |at: usize| sources.get(at).and_then(|state| kept.get(state)).unwrap_or(&hidden).clone();
        let inputs = names.iter().enumerate().map(|(at, name)| (name.as_str(), source(at))).collect();
        let merged = self.pass_on(Holds::Merger, None, &run(TowerStep::Merger, inputs)?, tokens.clone())?;
        if tower.has_windows() {
            let order = executor.indexes(inverse(&plan.window_index), plan.bucket)?;
            return self.pass_on(
                Holds::Features,
                None,
                &run(TowerStep::Restore, vec![("merged", merged), ("order", order)])?,
                tokens,
            );
        }
        if !self.sink.wants(self.request)? {
            return Ok(merged);
        }
        let replacement =
            self.offer(Holds::Features, None, merged.download()?.slice(0, tokens.clone()), None)?;
        self.replaced(merged, tokens, replacement)
    }
}
