//! The one driver behind `run`, `generate` and `serve`: KV slots, prefill, and batched decode.

use super::ahead::Precompiler;
use super::decoder::{CACHED, CacheShape};
use super::executor::{Call, Executor, Rows};
use super::prefill::Chain;
use super::runtime::{Buffer, Target};
use super::stages::{OUTPUT, Stage};
use super::{Model, Prepared, buckets};
use crate::error::{Error, Result};
use crate::plan::{Flow, Holds, RequestId, StageSink};
use crate::tensor::{DType, Tensor};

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
    /// For each layer that has run, its two tensors. They never leave the device.
    cache: Vec<[Buffer; 2]>,
    slots: Vec<Option<Sequence>>,
    /// Sees each decode step's inputs first.
    pub decode_wrapper: Option<DecodeWrapper>,
    /// Fills a freed slot with NaN, so that any leak from it shows.
    pub poison_freed_slots: bool,
}

/// The lowest id wins a tie. A NaN never wins.
fn argmax(logits: &Tensor) -> u32 {
    let best =
        |best: (usize, f64), (id, logit): (usize, f64)| if logit > best.1 { (id, logit) } else { best };
    logits.to_f64().into_iter().enumerate().fold((0, f64::NEG_INFINITY), best).0 as u32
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
            cache: Vec::new(),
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

    /// Loads every program and weight that a request needs.
    pub fn warm_up(&self, prepared: &Prepared) -> Result<()> {
        let stages = prepared.stages(&self.model.spec, self.shape);
        stages.into_iter().try_for_each(|stage| self.executor.load_weights(stage))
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
        let (executor, spec, tokens) = (&self.executor, &self.model.spec, buckets::rows(length));
        let mut chain = Chain { executor, sink, request, step: 0 };
        let mut hidden = chain.embeddings(spec, prepared)?;

        let shared = [
            (
                "positions",
                executor.upload(&prepared.positions.permute(&[1, 0]).pad_rows(tokens).permute(&[1, 0]))?,
            ),
            (
                "visible",
                executor.indexes(
                    [spec.causality.visible(&prepared.positions), vec![1; tokens - length]].concat(),
                    tokens,
                )?,
            ),
            ("length", executor.indexes(vec![length], 1)?),
            ("slot", executor.indexes(vec![slot], 1)?),
        ];
        for layer in 0..spec.decoder.depth {
            if self.cache.len() == layer {
                let [key, value] = spec
                    .decoder
                    .cache_shapes(self.shape)
                    .map(|shape| executor.upload(&Tensor::zeros(self.model.dtype, &shape)));
                self.cache.push([key?, value?]);
            }
            let call = run_layer(
                executor,
                Stage::Prefill { layer, tokens, cache: self.shape },
                hidden,
                &shared,
                &mut self.cache[layer],
            )?;
            hidden = chain.pass_on(Holds::Layer { index: layer }, None, &call, 0..length)?;
            offer_cached(&mut chain, layer, &call, 0..length, &mut self.cache[layer], slot, 0)?;
        }
        let inputs = [("hidden", hidden), ("picks", executor.indexes(vec![length - 1], 1)?)];
        let token = choose(&mut chain, &executor.run(Stage::Logits { rows: tokens, picks: 1 }, inputs)?, 0)?;

        let next_position = prepared.positions.to_indexes().into_iter().max().unwrap_or(0) + 1;
        let (delta, max_new_tokens) = (next_position as isize - length as isize, prepared.max_new_tokens);
        self.slots[slot] =
            Some(Sequence { request, prompt_length: length, delta, tokens: Vec::new(), max_new_tokens });
        self.accept(slot, token, sink)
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
            ("offsets", executor.indexes(column(0, |row| row.offset), slots)?),
            ("visible", executor.indexes(column(1, |row| row.visible), slots)?),
        ];
        let ids = executor.indexes(column(0, |row| row.token as usize), slots)?;
        let mut hidden =
            executor.run(Stage::Embeddings { tokens: slots, features: 0 }, [("ids", ids)])?.output(OUTPUT);

        for layer in 0..decoder.depth {
            let call = run_layer(
                executor,
                Stage::Decode { layer, cache: self.shape },
                hidden,
                &shared,
                &mut self.cache[layer],
            )?;
            hidden = call.output(OUTPUT);
            for (row, &step) in rows.iter().zip(&steps) {
                let (mut chain, range) =
                    (Chain { executor, sink, request: row.request, step }, row.slot..row.slot + 1);
                let replacement = chain.device(
                    Holds::Layer { index: layer },
                    None,
                    &Rows { call: &call, output: OUTPUT, range: range.clone() },
                )?;
                hidden = chain.replaced(hidden, range.clone(), replacement)?;
                offer_cached(&mut chain, layer, &call, range, &mut self.cache[layer], row.slot, row.offset)?;
            }
        }
        let inputs = [("hidden", hidden), ("picks", executor.indexes((0..slots).collect(), slots)?)];
        let call = executor.run(Stage::Logits { rows: slots, picks: slots }, inputs)?;
        let mut chosen = Vec::new();
        for (row, &step) in rows.iter().zip(&steps) {
            chosen.push(choose(&mut Chain { executor, sink, request: row.request, step }, &call, row.slot)?);
        }
        drop(call);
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
            for buffer in self.cache.iter_mut().flatten() {
                let (context, row) = (buffer.shape()[2], buffer.shape()[1] * buffer.shape()[3]);
                *buffer = with_rows(
                    &self.executor,
                    buffer,
                    slot,
                    0,
                    &Tensor::new(&[context, row], vec![f32::NAN; context * row]),
                )?;
            }
        }
        let tokens = Tensor::index_vector(tokens.into_iter().map(|token| token as usize).collect());
        Chain { executor: &self.executor, sink, request, step: 0 }.host(Holds::Tokens, tokens).map(drop)
    }

    /// Drops every request and the cache. Programs and weights stay.
    pub fn reset(&mut self) {
        self.slots.fill_with(|| None);
        self.cache.clear();
    }
}

fn run_layer<'e>(
    executor: &'e Executor<'e>,
    stage: Stage,
    hidden: Buffer,
    shared: &[(&str, Buffer)],
    cache: &mut [Buffer; 2],
) -> Result<Call<'e>> {
    let own = [("hidden", hidden), ("cache.key", cache[0].clone()), ("cache.value", cache[1].clone())];
    let call = executor.run(stage, shared.iter().cloned().chain(own))?;
    *cache = [call.output("cache.key"), call.output("cache.value")];
    Ok(call)
}

fn offer_cached(
    chain: &mut Chain<'_>,
    index: usize,
    call: &Call<'_>,
    range: std::ops::Range<usize>,
    cache: &mut [Buffer; 2],
    slot: usize,
    offset: usize,
) -> Flow {
    let stages = [Holds::CachedKey { index }, Holds::CachedValue { index }];
    for ((output, holds), buffer) in CACHED.into_iter().zip(stages).zip(cache) {
        if let Some(rows) = chain.device(holds, None, &Rows { call, output, range: range.clone() })? {
            *buffer = with_rows(chain.executor, buffer, slot, offset, &rows)?;
        }
    }
    Ok(())
}

/// A cache with `[tokens, heads * width]` rows written into one slot. It goes through the host,
/// which only checks do: inference writes on the device.
fn with_rows(
    executor: &Executor<'_>,
    cache: &Buffer,
    slot: usize,
    offset: usize,
    rows: &Tensor,
) -> Result<Buffer> {
    let whole = cache.download()?;
    let (dtype, shape): (DType, _) = (whole.dtype(), whole.shape());
    let (heads, context, width) = (shape[1], shape[2], shape[3] * dtype.size());
    let mut bytes = whole.bytes().to_vec();
    for (at, piece) in rows.cast(dtype).bytes().chunks(width).enumerate() {
        bytes[((slot * heads + at % heads) * context + offset + at / heads) * width..][..width]
            .copy_from_slice(piece);
    }
    executor.upload(&Tensor::from_bytes(dtype, shape, bytes)?)
}

fn choose(chain: &mut Chain<'_>, call: &Call<'_>, row: usize) -> Flow<u32> {
    let rows = Rows { call, output: OUTPUT, range: row..row + 1 };
    chain.device(Holds::Logits, None, &rows)?;
    chain.sink.token(chain.request, argmax(&rows.download()?))
}
