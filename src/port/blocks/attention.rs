//! Scaled dot-product attention over padded batches.

use super::{Builder, largest_divisor};
use crate::port::hlo::{Type, Value};

/// The most scores held at once. Tiles this small stay in cache, and keep memory linear in tokens.
const SCORES_PER_TILE: usize = 1 << 21;

#[derive(Clone, Copy)]
pub struct Attention<'g> {
    /// `[batch, queries, width]`.
    pub query: Value<'g>,
    /// `[batch, keys, width]`.
    pub key: Value<'g>,
    /// `[batch, keys, value width]`.
    pub value: Value<'g>,
    /// `[batch, queries, 1]`: each query sees this many keys, from the first on.
    pub visible: Value<'g>,
    /// `[batch, 1, 1]`: the keys from here on are padding, and may hold anything.
    pub filled: Value<'g>,
    pub scale: f64,
}

impl<'g> Attention<'g> {
    pub fn apply(self, b: Builder<'g>) -> Value<'g> {
        let graph = b.graph;
        // A weight of zero would not keep out a NaN.
        let real = graph.iota(&self.value.shape(), 1).less_than(self.filled);
        let value = real.select(self.value, graph.zeros(Type::new(self.value.dtype(), &[])));

        let (batch, queries, keys) = (self.query.dim(0), self.query.dim(1), self.key.dim(1));
        let tile_queries = largest_divisor(queries, (SCORES_PER_TILE / keys).max(64));
        let tile_batch = largest_divisor(batch, SCORES_PER_TILE / (tile_queries * keys));
        let (down, across) = (batch / tile_batch, queries / tile_queries);
        if down * across == 1 {
            return Self { value, ..self }.whole(b);
        }
        let output = graph.zeros(Type::new(b.dtype, &[batch, queries, value.width()]));
        graph.fold(down * across, output, |tile, output| {
            let row = tile / graph.index(across) * graph.index(tile_batch);
            let starts = [row, tile.remainder(graph.index(across)) * graph.index(tile_queries)];
            let of_queries = |x: Value<'g>| x.window(&starts, &[tile_batch, tile_queries, x.width()]);
            let of_keys = |x: Value<'g>| x.window(&[row], &[tile_batch, keys, x.width()]);
            let (query, visible) = (of_queries(self.query), of_queries(self.visible));
            output.overwrite(
                &starts,
                Self { query, visible, key: of_keys(self.key), value: of_keys(value), ..self }.whole(b),
            )
        })
    }

    fn whole(self, b: Builder<'g>) -> Value<'g> {
        let scores = (self.query.dot(self.key, 1, 2, 2).to(b.dtype) * self.scale).wide();
        let seen = b.graph.iota(&scores.shape(), 2).less_than(self.visible);
        let scores = seen.select(scores, b.graph.scalar(f32::NEG_INFINITY));
        let exponentials = (scores - scores.max()).exp();
        let weights = (exponentials / b.sum(exponentials, b.accumulators.softmax)).to(b.dtype);
        weights.dot(self.value, 1, 2, 1).to(b.dtype)
    }
}
