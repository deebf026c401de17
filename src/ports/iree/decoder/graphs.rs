//! The decoder's stages as graphs.

use super::{Decoder, EMBEDDING, Grouped, Latent, Mixer, Sharing};
use crate::ports::iree::blocks::{Attention, Builder, RopeTable};
use crate::ports::iree::hlo::Value;

/// The two tensors that each layer caches. For MLA they are the latent and the rotated key.
pub const CACHED: [CachedNames; 2] = [
    CachedNames { whole: "cache.key", new_rows: "key" },
    CachedNames { whole: "cache.value", new_rows: "value" },
];

/// What a layer's graph calls one of them.
pub struct CachedNames {
    pub whole: &'static str,
    pub new_rows: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CacheShape {
    pub slots: usize,
    pub context: usize,
}

impl CacheShape {
    pub fn bucket(self) -> String {
        format!("slots={},context={}", self.slots, self.context)
    }
}

/// One layer's query and what it caches, each `[rows, heads, width]`.
struct Projected<'g> {
    query: Value<'g>,
    cached: [Value<'g>; 2],
}

/// The cache with a prompt's `[tokens, heads, width]` rows at the start of a slot.
pub fn write_prompt<'g>(cache: Value<'g>, slot: Value<'g>, rows: Value<'g>) -> Value<'g> {
    let rows = rows.slice(0, 0..rows.dim(0).min(cache.dim(2))).permute(&[1, 0, 2]);
    cache.overwrite(&[slot], rows.reshape(&[&[1], &rows.shape()[..]].concat()))
}

impl Decoder {
    /// `[slots, heads, context, width]` for each of [`CACHED`].
    pub fn cache_shapes(&self, CacheShape { slots, context }: CacheShape) -> [[usize; 4]; 2] {
        let (heads, widths) = match &self.mixer {
            Mixer::Grouped(grouped) => (grouped.kv_heads, [grouped.key.outputs() / grouped.kv_heads; 2]),
            Mixer::Latent(latent) => (1, [latent.expansion.inputs(), latent.rope_width]),
        };
        widths.map(|width| [slots, heads, context, width])
    }

    pub fn embed<'g>(&self, b: Builder<'g>, tokens: usize) -> Value<'g> {
        let (name, shape) = (format!("{EMBEDDING}.weight"), [self.vocabulary, self.width]);
        let ids = b.indexes("ids", &[tokens]);
        // A tied head has the table in tiles, and one copy serves both.
        let packed = (self.head.name == EMBEDDING).then(|| b.packed_weight(&name, shape)).flatten();
        packed
            .map_or_else(|| b.stored_weight(&name, &shape).rows(ids), |table| table.packed_rows(ids))
            .to(b.dtype)
    }

    pub fn logits<'g>(&self, b: Builder<'g>, rows: usize, picks: usize) -> Value<'g> {
        let x = b.input("hidden", &[rows, self.width]).rows(b.indexes("picks", &[picks]));
        self.head.apply(b, self.final_norm.apply(b, x))
    }

    /// One request's whole prompt. `write` puts what it caches into its slot.
    pub fn prefill<'g>(
        &self,
        b: Builder<'g>,
        tokens: usize,
        cache: CacheShape,
        write: fn(Value<'g>, Value<'g>, Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        self.layer(b, tokens, |Projected { query, cached }| {
            let slot = b.indexes("slot", &[1]).element(0);
            self.update_cache(b, cache, cached, |cache, rows| write(cache, slot, rows));
            let [key, value] = match &self.mixer {
                Mixer::Grouped(_) => cached,
                Mixer::Latent(latent) => self.expand_latent(b, latent, cached),
            };
            let (kv_heads, sharers) = (key.dim(1), self.heads / key.dim(1));
            let query = self.by_kv_head(query, kv_heads).permute(&[1, 2, 0, 3]).reshape(&[
                kv_heads,
                sharers * tokens,
                query.width(),
            ]);
            let visible = b.indexes("visible", &[tokens]).expand(&[kv_heads, sharers, tokens]).reshape(&[
                kv_heads,
                sharers * tokens,
                1,
            ]);
            let filled = b.indexes("length", &[1]).expand(&[kv_heads, 1, 1]);
            let [key, value] = [key, value].map(|x| x.permute(&[1, 0, 2]));
            let mixed = Attention { query, key, value, visible, filled, scale: self.scale }.apply(b);
            self.by_query_head(
                mixed.reshape(&[kv_heads, sharers, tokens, value.width()]).permute(&[2, 0, 1, 3]),
            )
        })
    }

    /// One new token in every slot. Each slot is a batch entry of its own, so none can see another.
    pub fn decode<'g>(&self, b: Builder<'g>, cache: CacheShape) -> Value<'g> {
        let CacheShape { slots, context } = cache;
        self.layer(b, slots, |Projected { query, cached }| {
            let offsets = b.indexes("offsets", &[slots]);
            let [key, value] = self.update_cache(b, cache, cached, |cache, rows| {
                (0..slots).fold(cache, |cache, slot| {
                    let row = rows.slice(0, slot..slot + 1).reshape(&[1, rows.dim(1), 1, rows.width()]);
                    cache.overwrite(&[b.graph.index(slot), b.graph.index(0), offsets.element(slot)], row)
                })
            });
            let kv_heads = key.dim(1);
            let (batch, sharers) = (slots * kv_heads, self.heads / kv_heads);
            let [key, value] = [key, value].map(|x| x.reshape(&[batch, context, x.width()]));
            let filled = b
                .indexes("visible", &[slots])
                .reshape(&[slots, 1])
                .expand(&[slots, kv_heads])
                .reshape(&[batch, 1, 1]);
            let attend = |query, key, value| {
                Attention {
                    query,
                    key,
                    value,
                    visible: filled.expand(&[batch, sharers, 1]),
                    filled,
                    scale: self.scale,
                }
                .apply(b)
            };
            match &self.mixer {
                Mixer::Grouped(_) => {
                    let query = self.by_kv_head(query, kv_heads).reshape(&[batch, sharers, query.width()]);
                    self.by_query_head(attend(query, key, value).reshape(&[
                        slots,
                        kv_heads,
                        sharers,
                        value.width(),
                    ]))
                }
                // The expansion is folded into the query and the output, so the cache is never expanded.
                Mixer::Latent(latent) => {
                    let (latents, rope_keys) = (key, value);
                    let shape = [self.heads, latent.plain_width + latent.value_width, latents.width()];
                    let expansion = latent.expansion.matrix(b).reshape(&shape);
                    let by_head = |x: Value<'g>| x.permute(&[1, 0, 2]);
                    let (plain, turned) = query.split(latent.plain_width);
                    let through = |x: Value<'g>, channels, axis| {
                        by_head(b.dot(by_head(x), expansion.slice(1, channels), 1, [2, axis])).to(b.dtype)
                    };
                    let absorbed = through(plain, 0..latent.plain_width, 1);
                    let mixed = attend(absorbed.beside(turned), latents.beside(rope_keys), latents);
                    through(mixed, latent.plain_width..shape[1], 2)
                        .reshape(&[slots, self.heads * latent.value_width])
                }
            }
        })
    }

    fn layer<'g>(
        &self,
        b: Builder<'g>,
        rows: usize,
        attend: impl FnOnce(Projected<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let x = b.input("hidden", &[rows, self.width]);
        let table = self.rope.table(b.indexes("positions", &[self.rope.sections.len(), rows]));
        let normed = b.part("norm1", self.norm1.apply(b, x));
        let projected = match &self.mixer {
            Mixer::Grouped(grouped) => self.project_grouped(b, grouped, normed, table),
            Mixer::Latent(latent) => self.project_latent(b, latent, normed, table),
        };
        let x = x + b.part("projection", self.projection.apply(b, b.part("attention", attend(projected))));
        x + b.part("mlp", self.mlp.apply(b, b.part("norm2", self.norm2.apply(b, x))))
    }

    fn project_grouped<'g>(
        &self,
        b: Builder<'g>,
        grouped: &Grouped,
        x: Value<'g>,
        table: RopeTable<'g>,
    ) -> Projected<'g> {
        let head = grouped.key.outputs() / grouped.kv_heads;
        let [query, key, value] =
            [("q", &grouped.query), ("k", &grouped.key), ("v", &grouped.value)].map(|(name, linear)| {
                b.part(name, linear.apply(b, x)).reshape(&[x.dim(0), linear.outputs() / head, head])
            });
        let normed = match &grouped.head_norms {
            Some([of_query, of_key]) => [of_query.apply(b, query), of_key.apply(b, key)],
            None => [query, key],
        };
        let [query, key] = self.rotate(b, normed, table);
        Projected { query, cached: [key, value] }
    }

    fn project_latent<'g>(
        &self,
        b: Builder<'g>,
        latent: &Latent,
        x: Value<'g>,
        table: RopeTable<'g>,
    ) -> Projected<'g> {
        let rows = x.dim(0);
        let compressed =
            latent.query_compression.as_ref().map_or(x, |(linear, norm)| norm.apply(b, linear.apply(b, x)));
        let query = b.part("q", latent.query.apply(b, compressed)).reshape(&[
            rows,
            self.heads,
            latent.plain_width + latent.rope_width,
        ]);
        let (plain, turning) = query.split(latent.plain_width);
        let (latents, key) = b.part("kv", latent.compression.apply(b, x)).split(latent.expansion.inputs());
        let latents = latent.norm.apply(b, latents).reshape(&[rows, 1, latents.width()]);
        let [turned, key] = self.rotate(b, [turning, key.reshape(&[rows, 1, latent.rope_width])], table);
        Projected { query: plain.beside(turned), cached: [latents, key] }
    }

    fn rotate<'g>(
        &self,
        b: Builder<'g>,
        query_and_key: [Value<'g>; 2],
        table: RopeTable<'g>,
    ) -> [Value<'g>; 2] {
        let [query, key] = query_and_key.map(|x| self.rope.rotate(x, table));
        b.part("rope", query.concat(key, 1));
        [query, key]
    }

    /// Every head's key and value, from the latent and the one rotated key.
    fn expand_latent<'g>(
        &self,
        b: Builder<'g>,
        latent: &Latent,
        [latents, key]: [Value<'g>; 2],
    ) -> [Value<'g>; 2] {
        let rows = latents.dim(0);
        let expanded = latent.expansion.apply(b, latents.reshape(&[rows, latents.width()]));
        let (plain, value) = expanded
            .reshape(&[rows, self.heads, latent.plain_width + latent.value_width])
            .split(latent.plain_width);
        [plain.beside(key.expand(&[rows, self.heads, latent.rope_width])), value]
    }

    /// Outputs the new rows, one for each token, and writes them into the cache in place.
    fn update_cache<'g>(
        &self,
        b: Builder<'g>,
        cache: CacheShape,
        new: [Value<'g>; 2],
        write: impl Fn(Value<'g>, Value<'g>) -> Value<'g>,
    ) -> [Value<'g>; 2] {
        let shapes = self.cache_shapes(cache);
        [0, 1].map(|which| {
            let (name, rows) = (CACHED[which].whole, new[which]);
            let before = b.input(name, &shapes[which]);
            let after = write(before, rows);
            b.graph.output(CACHED[which].new_rows, rows.reshape(&[rows.dim(0), rows.dim(1) * rows.width()]));
            b.graph.output_in_place(name, after, before);
            after
        })
    }

    fn sharing(&self) -> Sharing {
        if let Mixer::Grouped(grouped) = &self.mixer { grouped.sharing } else { Sharing::Repeated }
    }

    /// `[rows, heads, width]` as `[rows, KV heads, the heads that share each, width]`.
    fn by_kv_head<'g>(&self, query: Value<'g>, kv_heads: usize) -> Value<'g> {
        let (rows, sharers, width) = (query.dim(0), self.heads / kv_heads, query.width());
        match self.sharing() {
            Sharing::Repeated => query.reshape(&[rows, kv_heads, sharers, width]),
            Sharing::Tiled => query.reshape(&[rows, sharers, kv_heads, width]).permute(&[0, 2, 1, 3]),
        }
    }

    /// Undoes [`Self::by_kv_head`], and joins the heads.
    fn by_query_head<'g>(&self, mixed: Value<'g>) -> Value<'g> {
        let ordered = if self.sharing() == Sharing::Tiled { mixed.permute(&[0, 2, 1, 3]) } else { mixed };
        ordered.reshape(&[mixed.dim(0), self.heads * mixed.width()])
    }
}
