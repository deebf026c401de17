//! The tower's stages as graphs. `units` is the bucketed count of tiles or merge groups.

use super::plan::SegmentShape;
use super::{Geometry, Packed, Projection, Qkv, Regroup, Tiles, Tower};
use crate::ports::iree::blocks::{Attention, Builder, RopeTable};
use crate::ports::iree::hlo::Value;
use crate::tensor::DType;

impl Tower {
    pub fn hidden<'g>(&self, b: Builder<'g>, name: &str, units: usize) -> Value<'g> {
        b.input(name, &[units * self.unit_rows(), self.width()])
    }

    /// Each row holds the cosines, twice, and then the sines, twice: one for each channel of a head.
    pub fn rope<'g>(&self, b: Builder<'g>, packed: &Packed, units: usize) -> Value<'g> {
        let RopeTable { cos, sin } =
            packed.rope.table(b.indexes("positions", &[2, units * self.unit_rows()]));
        cos.beside(cos).beside(sin.beside(sin))
    }

    pub fn embed<'g>(&self, b: Builder<'g>, units: usize) -> Value<'g> {
        match &self.geometry {
            Geometry::Tiles(tiles) => self.embed_tiles(b, tiles, units),
            Geometry::Packed(_) => {
                let rows = units * self.unit_rows();
                let patches = b.input_of(DType::F32, "patches", &[rows, self.patch_embedding.inputs()]);
                self.patch_embedding.apply(b, patches.rows(b.indexes("order", &[rows])).to(b.dtype))
            }
        }
    }

    fn embed_tiles<'g>(&self, b: Builder<'g>, tiles: &Tiles, count: usize) -> Value<'g> {
        let (patch, side, width) = (self.patch, tiles.edge / self.patch, self.width());
        // A strided convolution leaves out the margin that no whole patch covers.
        let pixels = b.input_of(DType::F32, "patches", &[count, 3, tiles.edge, tiles.edge]);
        let pixels = pixels.slice(2, 0..side * patch).slice(3, 0..side * patch).to(b.dtype);
        let patches = pixels.reshape(&[count, 3, side, patch, side, patch]).permute(&[0, 2, 4, 1, 3, 5]);
        let x = self.patch_embedding.apply(b, patches.reshape(&[count * side * side, 3 * patch * patch]));

        let mut x = x.reshape(&[count, side * side, width]);
        if let Some(token) = &tiles.class_token {
            let class = b.weight(&token.name, &[width]).expand(&[count, 1, width]);
            x = if token.first { class.concat(x, 1) } else { x.concat(class, 1) };
        }
        let x = (x + b.weight(&tiles.positions, &[self.unit_rows(), width]))
            .reshape(&[count * self.unit_rows(), width]);
        tiles.norm.as_ref().map_or(x, |norm| norm.apply(b, x))
    }

    pub fn layer<'g>(&self, b: Builder<'g>, units: usize, segments: SegmentShape) -> Value<'g> {
        let block = &self.block;
        let x = self.hidden(b, "hidden", units);
        let x =
            x + b.part("projection", self.attention(b, b.part("norm1", block.norm1.apply(b, x)), segments));
        x + b.part("mlp", block.mlp.apply(b, b.part("norm2", block.norm2.apply(b, x))))
    }

    /// Each segment's rows are gathered into a padded batch entry of their own. So no row can see
    /// another segment, and the cost is linear in the number of segments.
    fn attention<'g>(
        &self,
        b: Builder<'g>,
        x: Value<'g>,
        SegmentShape { count, length }: SegmentShape,
    ) -> Value<'g> {
        let (block, rows, width) = (&self.block, x.dim(0), self.width());
        let (heads, head) = (block.heads, width / block.heads);
        let [mut query, mut key, value] = match &block.qkv {
            Qkv::Separate([q, k, v]) => {
                [("q", q), ("k", k), ("v", v)].map(|(name, linear)| b.part(name, linear.apply(b, x)))
            }
            Qkv::Fused(linear) => {
                let qkv = b.part("qkv", linear.apply(b, x));
                [0, 1, 2].map(|third| qkv.slice(1, third * width..(third + 1) * width))
            }
        };
        if let Geometry::Packed(Packed { rope, .. }) = &self.geometry {
            let columns = b.input_of(DType::F32, "rope", &[rows, 2 * head]);
            let table = RopeTable {
                cos: columns.slice(1, 0..head / 2),
                sin: columns.slice(1, head..head + head / 2),
            };
            // The towers turn in f32 and round once; the decoders turn in their own dtype.
            [query, key] = [query, key].map(|x| {
                rope.rotate(x.wide().reshape(&[rows, heads, head]), table).to(b.dtype).reshape(&[rows, width])
            });
            b.part("rope", query.beside(key));
        }

        let members = b.indexes("members", &[count * length]);
        let [query, key, value] = [query, key, value].map(|x| {
            x.rows(members).reshape(&[count, length, heads, head]).permute(&[0, 2, 1, 3]).reshape(&[
                count * heads,
                length,
                head,
            ])
        });
        let filled = b.indexes("lengths", &[count]).reshape(&[count, 1]).expand(&[count, heads]).reshape(&[
            count * heads,
            1,
            1,
        ]);
        let visible = filled.expand(&[count * heads, length, 1]);
        let mixed = Attention { query, key, value, visible, filled, scale: block.scale }.apply(b);
        let mixed = mixed
            .reshape(&[count, heads, length, head])
            .permute(&[0, 2, 1, 3])
            .reshape(&[count * length, width]);
        block.projection.apply(b, b.part("attention", mixed.rows(b.indexes("places", &[rows]))))
    }

    pub fn merge<'g>(&self, b: Builder<'g>, units: usize) -> Value<'g> {
        let merger = &self.merger;
        let source = |at: usize| {
            let x = self.hidden(b, &format!("hidden.{at}"), units);
            merger.norm.as_ref().map_or(x, |norm| norm.apply(b, x))
        };
        let x = (1..merger.sources.len()).map(source).fold(source(0), Value::beside);
        let (rows, width, tokens) = (self.unit_rows(), x.width(), units * self.unit_tokens());
        let x = match merger.regroup {
            Regroup::Keep => x,
            Regroup::DropFirst => {
                x.reshape(&[units, rows, width]).slice(1, 1..rows).reshape(&[tokens, width])
            }
            Regroup::Groups => x.reshape(&[tokens, rows * width]),
            Regroup::Squares(side) => {
                let across = rows.isqrt() / side;
                let squares = x.reshape(&[units * across, side, across, side * width]).permute(&[0, 2, 1, 3]);
                squares.reshape(&[tokens, side * side * width])
            }
        };
        match &merger.projection {
            Projection::Linear(linear) => linear.apply(b, x),
            Projection::Mlp(mlp) => mlp.apply(b, x),
        }
    }

    /// From window order back to raster order.
    pub fn restore<'g>(&self, b: Builder<'g>, units: usize) -> Value<'g> {
        b.input("merged", &[units, self.output_width()]).rows(b.indexes("order", &[units]))
    }
}
