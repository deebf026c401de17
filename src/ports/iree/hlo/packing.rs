//! Matrices that are passed in the tiles which a matmul kernel reads, so that no call repacks them.
//!
//! The graph declares the layout with `linalg.unpack`, which computes nothing. The compiler cancels
//! it against its own packing of the matmul's operand.

use rayon::prelude::*;

use super::{Argument, Graph, Source, Type, Value};
use crate::host::memory;
use crate::tensor::Tensor;

/// Each row writes to every tile, so these must fit the first-level cache.
const TILES_AT_ONCE: usize = 128;

/// A packed matrix is `[tiles down, tiles across, rows, columns]`. Zeros fill its last tiles' rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
}

impl Tile {
    fn packed_shape(self, [rows, columns]: [usize; 2]) -> [usize; 4] {
        [rows.div_ceil(self.rows), columns / self.columns, self.rows, self.columns]
    }

    /// Every axis after the first counts as the matrix's columns.
    pub fn pack(self, matrix: &Tensor) -> Tensor {
        let (rows, size) = (matrix.shape()[0], matrix.dtype().size());
        let shape = self.packed_shape([rows, matrix.len() / rows]);
        let strip = self.rows * matrix.bytes().len() / rows;
        let interleave = match self.columns * size {
            2 => interleave::<2>,
            4 => interleave::<4>,
            8 => interleave::<8>,
            other => unreachable!("no kernel reads {other} bytes of a row at a time"),
        };
        memory::touch_ahead(shape[0] * strip);
        let mut packed = vec![0; shape[0] * strip];
        let strips = packed.par_chunks_mut(strip).zip(matrix.bytes().par_chunks(strip));
        strips.for_each(|(to, from)| interleave(to, from, self.rows));
        Tensor::from_bytes(matrix.dtype(), &shape, packed).expect("the bytes were sized from the shape")
    }
}

/// Takes `BYTES` from each of a strip's rows in turn. The last strip may lack some rows.
fn interleave<const BYTES: usize>(to: &mut [u8], from: &[u8], rows: usize) {
    let (to, from) = (to.as_chunks_mut::<BYTES>().0, from.as_chunks::<BYTES>().0);
    let across = to.len() / rows;
    for (first, tiles) in (0..).step_by(TILES_AT_ONCE).zip(to.chunks_mut(TILES_AT_ONCE * rows)) {
        for (row, pieces) in from.chunks(across).enumerate() {
            tiles.chunks_exact_mut(rows).zip(&pieces[first..]).for_each(|(tile, piece)| tile[row] = *piece);
        }
    }
}

impl Graph {
    /// A weight of the type `matrix`, as it is passed.
    pub fn packed_weight(&self, name: &str, matrix: Type, tile: Tile) -> Value<'_> {
        let ty = Type::new(matrix.dtype, &tile.packed_shape([matrix.shape[0], matrix.shape[1]]));
        self.declare(Argument { name: name.to_owned(), source: Source::Weight, ty, tile: Some(tile) })
    }
}

impl Value<'_> {
    /// The matrix, with its rows of zeros: cutting those off here would cost a copy.
    pub fn unpacked(self) -> Self {
        let [down, across, rows, columns] = [0, 1, 2, 3].map(|axis| self.dim(axis));
        let ty = self.with_shape(&[down * rows, across * columns]);
        let empty = self.graph.define(ty.clone(), format_args!("tensor.empty() : {ty}"));
        let layout =
            format!("outer_dims_perm = [0, 1] inner_dims_pos = [0, 1] inner_tiles = [{rows}, {columns}]");
        self.graph.define(
            ty.clone(),
            format_args!("linalg.unpack {self} {layout} into {empty} : {} -> {ty}", self.ty()),
        )
    }

    /// The rows of a packed matrix that a vector of indexes names.
    pub fn packed_rows(self, indexes: Self) -> Self {
        let (count, [across, rows, columns]) = (indexes.dim(0), [1, 2, 3].map(|axis| self.dim(axis)));
        let (indexes, height) = (indexes.reshape(&[count, 1]), self.graph.index(rows));
        let pieces = (indexes / height * self.graph.index(across * rows) + indexes.remainder(height))
            .expand(&[count, across])
            + self.graph.iota(&[count, across], 1) * height;
        let all = self.reshape(&[self.dim(0) * across * rows, columns]);
        all.rows(pieces.reshape(&[count * across])).reshape(&[count, across * columns])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_interleaves_the_rows_and_fills_the_last_tile() {
        let matrix = Tensor::new(&[3, 4], (1..=12).collect::<Vec<u16>>());
        let packed = vec![1_u16, 2, 5, 6, 3, 4, 7, 8, 9, 10, 0, 0, 11, 12, 0, 0];
        assert_eq!(Tile { rows: 2, columns: 2 }.pack(&matrix), Tensor::new(&[2, 2, 2, 2], packed));
    }
}
