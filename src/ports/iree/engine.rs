//! The one driver behind `run`, `generate` and `serve`: KV slots, prefill, and batched decode.

use super::cache::{Cache, Place};
use super::decoder::CacheShape;
use super::executor::Executor;
use super::forward::DecoderSizes;
use super::precompile::Precompiler;
use super::runtime::{Buffer, Target};
use super::walk::{Member, Walk};
use super::{Model, Prepared, buckets};
use crate::error::{Error, Result, refuse};
use crate::plan::{Flow, Holds, RequestId, StageOutput, StageSink};
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    EndToken,
    Length,
}

/// A new token. With `finish` set, its request has left the engine.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub request: RequestId,
    pub token: u32,
    pub finish: Option<Finish>,
}

struct Sequence {
    request: RequestId,
    prompt_length: usize,
    /// The next position less the next cache offset. Pictures make it negative under M-RoPE.
    delta: isize,
    tokens: Vec<u32>,
    max_new_tokens: usize,
}

/// What one active slot gives to a decode step.
#[derive(Clone, Copy, Debug)]
pub struct DecodeRow {
    pub request: RequestId,
    pub slot: usize,
    pub token: u32,
    /// Where in the cache the token goes.
    pub offset: usize,
    pub delta: isize,
    /// How much of the cache it sees.
    pub visible: usize,
}

pub type DecodeWrapper = Box<dyn FnMut(&mut [DecodeRow])>;

pub struct Engine<'m> {
    pub model: &'m Model,
    executor: Executor<'m>,
    pub shape: CacheShape,
    cache: Cache,
    slots: Vec<Option<Sequence>>,
    /// Sees each decode step's inputs first.
    pub decode_wrapper: Option<DecodeWrapper>,
    /// Fills a freed slot with NaN, so that any leak from it shows.
    pub poison_freed_slots: bool,
}

impl<'m> Engine<'m> {
    pub fn new(
        model: &'m Model,
        target: Target,
        shape: CacheShape,
        on_compile: Box<dyn Fn(&str) + 'm>,
    ) -> Result<Self> {
        let (executor, slots) =
            (Executor::new(model, target, on_compile)?, (0..shape.slots).map(|_| None).collect());
        Ok(Self {
            model,
            executor,
            shape,
            cache: Cache::default(),
            slots,
            decode_wrapper: None,
            poison_freed_slots: false,
        })
    }

    pub fn active(&self) -> usize {
        self.slots.iter().flatten().count()
    }

    pub fn has_free_slot(&self) -> bool {
        self.active() < self.shape.slots
    }

    /// Loads the programs and weights that a request needs, in its order, for as long as `go_on` says.
    pub fn warm_up(&self, prepared: &Prepared, go_on: &dyn Fn() -> bool) -> Result<()> {
        let stages = prepared.stages(&self.model.spec, self.shape);
        stages.into_iter().take_while(|_| go_on()).try_for_each(|stage| self.executor.load_weights(stage))
    }

    /// A handle that any thread can compile this engine's programs with. Make one, and clone it.
    pub fn precompiler(&self) -> Precompiler {
        Precompiler::new(self.executor.compiler.clone(), self.shape)
    }

    /// Runs a prompt into a free slot. If the sink stops it, the slot stays free.
    pub fn admit(
        &mut self,
        request: RequestId,
        prepared: &Prepared,
        sink: &mut dyn StageSink,
    ) -> Flow<Output> {
        let slot = self
            .slots
            .iter()
            .position(Option::is_none)
            .expect("a request is admitted only while a slot is free");
        let (length, context) = (prepared.ids.len(), self.shape.context);
        if prepared.context_needed() > context {
            let message = format!(
                "{length} prompt tokens and {} new ones do not fit a context of {context}. Raise --context.",
                prepared.max_new_tokens
            );
            return Err(Error::Input(message).into());
        }
        let spec = &self.model.spec;
        let sizes = DecoderSizes::of_prompt(spec, prepared.plan.as_ref(), buckets::rows(length), self.shape);
        let member =
            Member { request, step: 0, rows: 0..length, place: Place { slot, offset: 0, tokens: length } };
        let mut walk = Walk::new(self.model, &self.executor, sink);
        walk.before_decoder(&member, prepared)?;
        // After the ids have been judged, since wrong ones may not fit the features.
        let shared = self.prompt_inputs(prepared, sizes.rows, slot)?;
        let token = walk.decoder(&[member], sizes, &shared, &mut self.cache)?[0];

        let next_position = prepared.positions.to_indexes().into_iter().max().unwrap_or(0) + 1;
        let (delta, max_new_tokens) = (next_position as isize - length as isize, prepared.max_new_tokens);
        self.slots[slot] =
            Some(Sequence { request, prompt_length: length, delta, tokens: Vec::new(), max_new_tokens });
        self.accept(slot, token, sink)
    }

    /// What the decoder's steps may ask of a prompt, padded to `tokens`.
    fn prompt_inputs(
        &self,
        prepared: &Prepared,
        tokens: usize,
        slot: usize,
    ) -> Result<Vec<(&'static str, Buffer)>> {
        let (executor, spec, length) = (&self.executor, &self.model.spec, prepared.ids.len());
        let flags: Vec<usize> = prepared.is_feature.iter().map(|&flag| usize::from(flag)).collect();
        if let Some((vision, plan)) = spec.vision.as_ref().zip(prepared.plan.as_ref()) {
            let (placed, made) = (flags.iter().sum::<usize>(), plan.units * vision.tower.unit_tokens());
            if placed != made {
                refuse!(
                    "the merger gives {made} features for {placed} placeholders. Use this model's own tokenizer."
                );
            }
        }
        let feature_rows = flags
            .iter()
            .scan(0, |before, flag| Some(std::mem::replace(before, *before + flag) * flag))
            .collect();
        let positions = prepared.positions.permute(&[1, 0]).pad_rows(tokens).permute(&[1, 0]);
        let visible = [spec.causality.visible(&prepared.positions), vec![1; tokens - length]].concat();
        Ok(vec![
            ("ids", executor.indexes(prepared.ids.iter().map(|&id| id as usize).collect(), tokens)?),
            ("feature_rows", executor.indexes(feature_rows, tokens)?),
            ("is_feature", executor.indexes(flags, tokens)?),
            ("positions", executor.upload(&positions)?),
            ("visible", executor.indexes(visible, tokens)?),
            ("length", executor.indexes(vec![length], 1)?),
            ("slot", executor.indexes(vec![slot], 1)?),
        ])
    }

    /// One new token for every active slot, in one batched call for each layer.
    pub fn step(&mut self, sink: &mut dyn StageSink) -> Flow<Vec<Output>> {
        let (mut rows, mut steps) = (Vec::new(), Vec::new());
        for (slot, sequence) in
            self.slots.iter().enumerate().filter_map(|(slot, sequence)| Some((slot, sequence.as_ref()?)))
        {
            let step = sequence.tokens.len() - 1;
            let (request, offset) = (sequence.request, sequence.prompt_length + step);
            rows.push(DecodeRow {
                request,
                slot,
                token: sequence.tokens[step],
                offset,
                delta: sequence.delta,
                visible: offset + 1,
            });
            steps.push(step + 1);
        }
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        if let Some(wrapper) = &mut self.decode_wrapper {
            wrapper(&mut rows);
        }
        let (executor, decoder, slots) = (&self.executor, &self.model.spec.decoder, self.shape.slots);
        // A free slot computes a token at offset 0 that nobody reads.
        let column = |idle: usize, value: fn(&DecodeRow) -> usize| -> Vec<usize> {
            (0..slots).map(|slot| rows.iter().find(|row| row.slot == slot).map_or(idle, value)).collect()
        };
        let (axes, positions) =
            (decoder.rope.sections.len(), column(0, |row| row.offset.saturating_add_signed(row.delta)));
        let shared = [
            ("positions", executor.upload(&Tensor::indexes(&[axes, slots], positions.repeat(axes)))?),
            ("ids", executor.indexes(column(0, |row| row.token as usize), slots)?),
            ("offsets", executor.indexes(column(0, |row| row.offset), slots)?),
            ("visible", executor.indexes(column(1, |row| row.visible), slots)?),
        ];
        let member = |(row, step): (&DecodeRow, usize)| Member {
            request: row.request,
            step,
            rows: row.slot..row.slot + 1,
            place: Place { slot: row.slot, offset: row.offset, tokens: 1 },
        };
        let members: Vec<Member> = rows.iter().zip(steps).map(member).collect();
        let sizes = DecoderSizes::of_decode(self.shape);
        let chosen =
            Walk::new(self.model, executor, sink).decoder(&members, sizes, &shared, &mut self.cache)?;
        rows.iter().zip(chosen).map(|(row, token)| self.accept(row.slot, token, sink)).collect()
    }

    fn accept(&mut self, slot: usize, token: u32, sink: &mut dyn StageSink) -> Flow<Output> {
        let sequence = self.slots[slot].as_mut().expect("a token belongs to an active slot");
        sequence.tokens.push(token);
        let finish = match self.model.prompter.end_tokens.contains(&token) {
            true => Some(Finish::EndToken),
            false => (sequence.tokens.len() >= sequence.max_new_tokens).then_some(Finish::Length),
        };
        let request = sequence.request;
        if finish.is_some() {
            self.cancel(request, sink)?;
        }
        Ok(Output { request, token, finish })
    }

    /// Frees a request's slot at once, and hands over the tokens that it has.
    pub fn cancel(&mut self, request: RequestId, sink: &mut dyn StageSink) -> Flow {
        let Some(slot) = self
            .slots
            .iter()
            .position(|held| held.as_ref().is_some_and(|sequence| sequence.request == request))
        else {
            return Ok(());
        };
        let tokens = self.slots[slot].take().map(|sequence| sequence.tokens).unwrap_or_default();
        if self.poison_freed_slots {
            self.cache.poison(&self.executor, slot)?;
        }
        if sink.wants(request)? {
            let tokens = Tensor::index_vector(tokens.into_iter().map(|token| token as usize).collect());
            sink.stage(StageOutput::new(Holds::Tokens.in_prompt().of_request(request), tokens))?;
        }
        Ok(())
    }

    /// Drops every request and the cache. Programs and weights stay.
    pub fn reset(&mut self) {
        self.slots.fill_with(|| None);
        self.cache = Cache::default();
    }
}
