//! Walks a model's list of steps once: for one prompt, or for one new token in every slot. Each
//! stage goes to the sink, and the walk goes on with whatever the sink answers.

use std::collections::HashMap;
use std::ops::Range;

use super::cache::{Cache, Place};
use super::decoder::CACHED;
use super::executor::{Call, Executor, Rows};
use super::forward::{DecoderSizes, Phase};
use super::runtime::Buffer;
use super::stage_run::StageRun;
use super::stages::{OUTPUT, Stage};
use super::vision::plan::Plan;
use super::vision::{Geometry, Reach};
use super::{Model, Prepared, Vision};
use crate::plan::{Flow, Holds, RequestId, Rerun, StageId, StageOutput, StageSink};
use crate::tensor::Tensor;

/// One request's share of a walk.
pub(super) struct Member {
    pub request: RequestId,
    /// 0 for the prompt.
    pub step: usize,
    /// Its rows of each decoder stage.
    pub rows: Range<usize>,
    /// Where those are cached.
    pub place: Place,
}

pub(super) struct Walk<'a> {
    model: &'a Model,
    executor: &'a Executor<'a>,
    sink: &'a mut dyn StageSink,
    /// A stage's output is let go once its last reader has run.
    outputs: HashMap<Holds, Buffer>,
    readers_left: HashMap<&'a Holds, usize>,
}

impl Member {
    fn output(&self, holds: &Holds, tensor: Tensor) -> StageOutput<'static> {
        StageOutput::new(StageId { request: self.request, step: self.step, holds: holds.clone() }, tensor)
    }
}

impl<'a> Walk<'a> {
    pub fn new(model: &'a Model, executor: &'a Executor<'a>, sink: &'a mut dyn StageSink) -> Self {
        let mut readers_left = HashMap::new();
        model.spec.forward.reads().for_each(|holds| *readers_left.entry(holds).or_default() += 1);
        Self { model, executor, sink, outputs: HashMap::new(), readers_left }
    }

    /// Everything before the decoder: preprocessing, the prompt's ids and positions, and the tower.
    pub fn before_decoder(&mut self, member: &Member, prepared: &Prepared) -> Flow {
        let seen = self.model.spec.vision.as_ref().zip(prepared.plan.as_ref());
        if let Some((vision, plan)) = seen {
            let patches = self.preprocess(member, vision, plan, prepared)?;
            self.keep(&Holds::Patches, self.executor.upload(&patches)?);
        }
        let ids = prepared.ids.iter().map(|&id| id as usize).collect();
        self.host(member, Holds::InputIds, Tensor::index_vector(ids))?;
        self.host(member, Holds::PositionIds, prepared.positions.clone())?;
        seen.map_or(Ok(()), |(vision, plan)| self.tower(member, vision, plan))
    }

    fn preprocess(
        &mut self,
        member: &Member,
        vision: &Vision,
        plan: &Plan,
        prepared: &Prepared,
    ) -> Flow<Tensor> {
        let mut patches = Vec::new();
        for (index, medium) in prepared.media.iter().enumerate() {
            let views = medium.resized(vision)?;
            let shown =
                if views.shape()[0] == 1 { views.reshape(&views.shape()[1..]) } else { views.clone() };
            let views = self.host(member, Holds::Resized { index }, shown)?.reshape(views.shape());
            patches.push(medium.processor(vision).patches(&views));
        }
        let patches = self.host(member, Holds::Patches, Tensor::concat(&patches))?;
        if matches!(vision.tower.geometry, Geometry::Tiles(_)) {
            return Ok(patches);
        }
        let grids = plan.grids.iter().flat_map(|grid| [grid.frames, grid.height, grid.width]);
        self.host(member, Holds::Grid, Tensor::indexes(&[plan.grids.len(), 3], grids))?;
        if vision.tower.has_windows() {
            self.host(member, Holds::WindowIndex, Tensor::index_vector(plan.window_index.clone()))?;
            self.host(member, Holds::WindowBounds, Tensor::index_vector(plan.window_bounds.clone()))?;
        }
        self.host(member, Holds::FrameBounds, Tensor::index_vector(plan.frame_bounds.clone()))?;
        Ok(patches.pad_rows(plan.bucket_rows()))
    }

    fn tower(&mut self, member: &Member, Vision { tower, .. }: &Vision, plan: &Plan) -> Flow {
        let (executor, spec) = (self.executor, &self.model.spec);
        for (at, step) in spec.forward.tower.iter().enumerate() {
            let mut inputs = self.take(&step.reads);
            for (name, tensor) in step.block.host_inputs(tower, plan) {
                inputs.push((name, executor.upload(&tensor)?));
            }
            let stage = Stage::in_tower(spec, at, plan);
            let call = executor.run(stage, inputs)?;
            let label =
                step.block.reach(tower).map(|reach| if reach == Reach::Window { "window" } else { "full" });
            let rows = Rows { call: &call, output: OUTPUT, range: 0..step.block.rows(tower, plan) };
            let replacement = self.device(member, &step.holds, label, stage, &rows)?;
            let mut output = self.replaced(call.output(OUTPUT), &rows.range, replacement)?;
            self.keep(&step.holds, output.clone());

            if at + 1 == spec.forward.tower.len() && step.holds != Holds::Features {
                if self.sink.wants(member.request)? {
                    let features = output.download()?.slice(0, rows.range.clone());
                    let replacement = self.sink.stage(member.output(&Holds::Features, features))?;
                    output = self.replaced(output, &rows.range, replacement)?;
                }
                self.keep(&Holds::Features, output);
            }
        }
        Ok(())
    }

    /// The decoder's steps and the output head. Gives each member's next token. `shared` has the
    /// inputs that any step may ask for.
    pub fn decoder(
        &mut self,
        members: &[Member],
        sizes: DecoderSizes,
        shared: &[(&'a str, Buffer)],
        cache: &mut Cache,
    ) -> Flow<Vec<u32>> {
        let (executor, model) = (self.executor, self.model);
        for (at, step) in model.spec.forward.decoder.iter().enumerate() {
            let mut inputs = self.take(&step.reads);
            if !step.block.is_needed(sizes) {
                self.keep(&step.holds, inputs.swap_remove(0).1);
                continue;
            }
            inputs.extend_from_slice(shared);
            let layer = step.block.cache_layer();
            if let Some(layer) = layer {
                let held = cache.layer(layer, model, executor, sizes.cache)?;
                inputs.extend(CACHED.iter().map(|names| names.whole).zip(held.clone()));
            }
            let stage = Stage::Decoder { step: at, sizes };
            let call = executor.run(stage, inputs)?;
            let mut output = call.output(OUTPUT);
            if sizes.phase == Phase::Prefill || step.holds.repeats_in_decode() {
                for member in members {
                    let rows = Rows { call: &call, output: OUTPUT, range: member.rows.clone() };
                    let replacement = self.device(member, &step.holds, None, stage, &rows)?;
                    output = self.replaced(output, &member.rows, replacement)?;
                }
            }
            if let Some(layer) = layer {
                *cache.layer(layer, model, executor, sizes.cache)? = [
                    self.cached(members, stage, &call, layer, 0)?,
                    self.cached(members, stage, &call, layer, 1)?,
                ];
            }
            self.keep(&step.holds, output);
        }
        self.choose(members, sizes)
    }

    /// Offers one of a layer's two cached tensors, as the cache holds it: what the layer computed
    /// says nothing of whether it was written. Gives the cache to go on with.
    fn cached(
        &mut self,
        members: &[Member],
        stage: Stage,
        call: &Call<'_>,
        index: usize,
        which: usize,
    ) -> Flow<Buffer> {
        let holds = &[Holds::CachedKey { index }, Holds::CachedValue { index }][which];
        let mut buffer = call.output(CACHED[which].whole);
        let mut on_host = None;
        for member in members {
            if !self.sink.wants(member.request)? {
                continue;
            }
            let mut whole = on_host.take().map_or_else(|| buffer.download(), Ok)?;
            let held = member.place.read(&whole);
            let computed = Rows { call, output: CACHED[which].new_rows, range: member.rows.clone() };
            let run = StageRun { model: self.model, stage, rows: &computed };
            // Running the layer again tells of these rows only if they are what it computed.
            let source = (computed.download()?.bytes() == held.bytes()).then_some(&run as &dyn Rerun);
            if let Some(rows) = self.sink.stage(StageOutput { source, ..member.output(holds, held) })? {
                whole = member.place.write(&whole, &rows)?;
                buffer = self.executor.upload(&whole)?;
            }
            on_host = Some(whole);
        }
        Ok(buffer)
    }

    fn choose(&mut self, members: &[Member], sizes: DecoderSizes) -> Flow<Vec<u32>> {
        let picks: Vec<usize> = match sizes.phase {
            Phase::Prefill => members.iter().map(|member| member.rows.end - 1).collect(),
            Phase::Decode => (0..sizes.rows).collect(),
        };
        let hidden = self.outputs[self.model.spec.forward.last()].clone();
        let inputs = [("hidden", hidden), ("picks", self.executor.upload(&Tensor::index_vector(picks))?)];
        let call = self.executor.run(Stage::logits(sizes), inputs)?;
        let choose = |member: &Member| {
            let range = if sizes.phase == Phase::Prefill { 0..1 } else { member.rows.clone() };
            let rows = Rows { call: &call, output: OUTPUT, range };
            self.device(member, &Holds::Logits, None, Stage::logits(sizes), &rows)?;
            self.sink.token(member.request, argmax(&rows.download()?))
        };
        members.iter().map(choose).collect()
    }

    fn keep(&mut self, holds: &Holds, output: Buffer) {
        if self.readers_left.contains_key(holds) {
            self.outputs.insert(holds.clone(), output);
        }
    }

    /// A stage that this request does not have is left out, and then no graph asks for it.
    fn take(&mut self, reads: &'a [(String, Holds)]) -> Vec<(&'a str, Buffer)> {
        let take = |(name, holds): &'a (String, Holds)| {
            let left = self.readers_left.get_mut(holds)?;
            *left -= 1;
            let output =
                if *left == 0 { self.outputs.remove(holds) } else { self.outputs.get(holds).cloned() };
            Some((name.as_str(), output?))
        };
        reads.iter().filter_map(take).collect()
    }

    /// A stage computed on the host. Gives the tensor to go on with.
    fn host(&mut self, member: &Member, holds: Holds, tensor: Tensor) -> Flow<Tensor> {
        if !self.sink.wants(member.request)? {
            return Ok(tensor);
        }
        Ok(self.sink.stage(member.output(&holds, tensor.clone()))?.unwrap_or(tensor))
    }

    /// A stage computed on the device. Gives the sink's replacement for those rows, if it has one.
    fn device(
        &mut self,
        member: &Member,
        holds: &Holds,
        label: Option<&'static str>,
        stage: Stage,
        rows: &Rows<'_>,
    ) -> Flow<Option<Tensor>> {
        if !self.sink.wants(member.request)? {
            return Ok(None);
        }
        let run = StageRun { model: self.model, stage, rows };
        self.sink.stage(StageOutput { label, source: Some(&run), ..member.output(holds, rows.download()?) })
    }

    fn replaced(&self, buffer: Buffer, range: &Range<usize>, replacement: Option<Tensor>) -> Flow<Buffer> {
        let Some(rows) = replacement else { return Ok(buffer) };
        let whole = buffer.download()?;
        let parts = [
            whole.slice(0, 0..range.start),
            rows.cast(whole.dtype()),
            whole.slice(0, range.end..whole.shape()[0]),
        ];
        Ok(self.executor.upload(&Tensor::concat(&parts))?)
    }
}

/// The lowest id wins a tie. A NaN never wins.
fn argmax(logits: &Tensor) -> u32 {
    let best =
        |best: (usize, f64), (id, logit): (usize, f64)| if logit > best.1 { (id, logit) } else { best };
    logits.to_f64().into_iter().enumerate().fold((0, f64::NEG_INFINITY), best).0 as u32
}
