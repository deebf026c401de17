//! The product of a few rows with a packed matrix, as in a decode step.
//!
//! IREE's matmul kernel takes one strip of tiles at a time, so with few rows each multiply-add waits
//! for the one before it. This one takes several strips at once, and reads the matrix as fast as memory
//! gives it. Each sum still runs in the same order. It is linalg, since IREE would repack the operand
//! of a `dot_general`.

use super::{Type, Value};
use crate::tensor::DType;

/// With more rows IREE's own kernel has enough sums under way.
const FEW_ROWS: usize = 4;
/// With wider vectors it is as fast as this one.
const NARROW_LANES: usize = 8;
/// A sum for each row and each strip must fit the vector registers.
const SUMS_AT_ONCE: usize = 12;
const UNROLLED_INPUTS: usize = 4;

/// For one row IREE finds a good tiling by itself.
fn tiling(rows: usize, strips: usize, lanes: usize) -> String {
    let together = (2..=SUMS_AT_ONCE / rows).rfind(|&count| strips.is_multiple_of(count));
    let Some(together) = together.filter(|_| rows > 1) else { return String::new() };
    let block = format!("[{rows}, {together}, {lanes}, 0]");
    format!(
        " attrs = {{compilation_info = #iree_codegen.compilation_info<\
         lowering_config = #iree_cpu.lowering_config<distribution = {block}, vector_common_parallel = {block}, \
         vector_reduction = [0, 0, 0, {UNROLLED_INPUTS}]>, \
         translation_info = #iree_codegen.translation_info<\
         pipeline = #iree_cpu.pipeline<DoubleTilingExpert>, {{enable_loop_peeling}}>>}}"
    )
}

impl Value<'_> {
    /// Whether [`Self::times_packed`] takes these operands, and gains by it.
    pub fn is_few_rows_for(self, matrix: Self) -> bool {
        let is_narrow = matrix.dim(2) <= NARROW_LANES && matrix.dim(3) == 1;
        self.dtype() == DType::F32 && self.dim(0) <= FEW_ROWS && is_narrow
    }

    /// `self` is f32 `[rows, inputs]`, and the matrix's tiles have one column. Its rows of zeros give columns of zeros.
    pub fn times_packed(self, matrix: Self) -> Self {
        let (rows, [strips, inputs, lanes]) = (self.dim(0), [0, 1, 2].map(|axis| matrix.dim(axis)));
        let fits = self.ty() == Type::new(DType::F32, &[rows, inputs]) && matrix.dim(3) == 1;
        self.graph.require(fits, "times_packed", self.ty(), matrix.ty());
        let (matrix, stored) = (matrix.reshape(&[strips, inputs, lanes]), matrix.dtype().name());
        let zeros = self.graph.zeros(Type::new(DType::F32, &[rows, strips, lanes]));
        let [of_rows, of_matrix, of_sums] = ["row, input", "strip, input, lane", "row, strip, lane"]
            .map(|axes| format!("affine_map<(row, strip, lane, input) -> ({axes})>"));
        let (widening, weight) = match matrix.dtype() {
            DType::F32 => (String::new(), "%stored"),
            _ => (format!("%wide = arith.extf %stored : {stored} to f32 "), "%wide"),
        };
        let (tiling, ty) = (tiling(rows, strips, lanes), zeros.ty());
        let sums = self.graph.define(
            zeros.ty(),
            format_args!(
                "linalg.generic {{indexing_maps = [{of_rows}, {of_matrix}, {of_sums}], \
                 iterator_types = [\"parallel\", \"parallel\", \"parallel\", \"reduction\"]}} \
                 ins({self}, {matrix} : {}, {}) outs({zeros} : {ty}){tiling} {{ \
                 ^bb0(%x: f32, %stored: {stored}, %sum: f32): {widening}%term = arith.mulf %x, {weight} : f32 \
                 %next = arith.addf %sum, %term : f32 linalg.yield %next : f32 }} -> {ty}",
                self.ty(),
                matrix.ty()
            ),
        );
        sums.reshape(&[rows, strips * lanes])
    }
}
