//! Scaled dot-product attention over padded batches.

use super::{Builder, largest_divisor};
use crate::ports::iree::hlo::{Type, Value};

/// More scores are computed in tiles, which stay in cache and keep memory linear in tokens.
const SCORES_AT_ONCE: usize = 1 << 21;
const QUERIES_PER_TILE: usize = 256;
/// From this many queries on, they fill a vector.
const VECTOR_OF_QUERIES: usize = 16;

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
        if batch * queries * keys <= SCORES_AT_ONCE {
            return Self { value, ..self }.whole(b, 1);
        }
        // A count with no fair divisor, such as CLIP's 577, is not cut.
        let tile_queries = Some(largest_divisor(queries, QUERIES_PER_TILE))
            .filter(|&cut| cut >= VECTOR_OF_QUERIES)
            .unwrap_or(queries);
        let across = queries / tile_queries;
        let tile_batch =
            if across > 1 { 1 } else { largest_divisor(batch, SCORES_AT_ONCE / 4 / (queries * keys)) };
        let each = Type::new(b.dtype, &[tile_batch, tile_queries, value.width()]);
        // Transposed once here, so that no tile does it again.
        let value = value.permute(&[0, 2, 1]).settled();
        let tiles = graph.stack(batch / tile_batch * across, &each, &|tile| {
            let row = tile / graph.index(across) * graph.index(tile_batch);
            let starts = [row, tile.remainder(graph.index(across)) * graph.index(tile_queries)];
            let of_queries = |x: Value<'g>| x.window(&starts, &[tile_batch, tile_queries, x.width()]);
            let of_keys = |x: Value<'g>| x.window(&[row], &[tile_batch, x.dim(1), x.dim(2)]);
            let (query, visible) = (of_queries(self.query), of_queries(self.visible));
            Self { query, visible, key: of_keys(self.key), value: of_keys(value), ..self }.whole(b, 2)
        });
        tiles.reshape(&[batch, queries, self.value.width()])
    }

    /// `value_axis` is the axis of `value` that runs over the keys.
    fn whole(self, b: Builder<'g>, value_axis: usize) -> Value<'g> {
        let (batch, queries) = (self.query.dim(0), self.query.dim(1));
        // With the queries innermost, the softmax works on whole vectors and is three times as fast.
        let (scores, visible, keys) = match queries >= VECTOR_OF_QUERIES {
            true => (b.dot(self.key, self.query, 1, [2, 2]), self.visible.reshape(&[batch, 1, queries]), 1),
            false => (b.dot(self.query, self.key, 1, [2, 2]), self.visible, 2),
        };
        let scores = (scores.to(b.dtype) * self.scale).wide();
        let seen = b.graph.iota(&scores.shape(), keys).less_than(visible);
        let scores = seen.select(scores, b.graph.scalar(f32::NEG_INFINITY));
        let exponentials = (scores - scores.max(keys)).exp();
        let total = b.sum(exponentials, keys, b.accumulators.softmax);
        let weights = exponentials * (b.graph.scalar(1.0).expand(&total.shape()) / total);
        b.dot(weights.to(b.dtype), self.value, 1, [keys, value_axis]).to(b.dtype)
    }
}
