//! Operations that move elements without changing them.

use std::ops::Range;

use super::{Value, joined};

impl<'g> Value<'g> {
    pub fn reshape(self, shape: &[usize]) -> Self {
        if self.shape() == shape {
            return self;
        }
        let fits = shape.iter().product::<usize>() == self.shape().iter().product::<usize>();
        self.graph.require(fits, "reshape", self.ty(), self.with_shape(shape));
        self.graph.apply("reshape", &[self], "", self.with_shape(shape))
    }

    pub fn permute(self, axes: &[usize]) -> Self {
        let shape: Vec<usize> = axes.iter().map(|&axis| self.dim(axis)).collect();
        self.graph.require(axes.len() == self.shape().len(), "transpose", self.ty(), self.with_shape(&shape));
        self.graph.apply("transpose", &[self], &format!(", dims = {axes:?}"), self.with_shape(&shape))
    }

    /// Broadcasts as numpy does: axes are aligned at the end, and those of length 1 are repeated.
    pub fn expand(self, shape: &[usize]) -> Self {
        let own = self.shape();
        if own == shape {
            return self;
        }
        let fits = own.len() <= shape.len()
            && own.iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b || *a == 1);
        self.graph.require(fits, "broadcast_in_dim", self.ty(), self.with_shape(shape));
        // IREE fuses best when the axes to repeat are absent, not of length 1.
        let kept = own.iter().zip(shape.len().saturating_sub(own.len())..).filter(|(dim, _)| **dim != 1);
        let (squeezed, axes): (Vec<usize>, Vec<usize>) = kept.unzip();
        self.graph.apply(
            "broadcast_in_dim",
            &[self.reshape(&squeezed)],
            &format!(", dims = {axes:?}"),
            self.with_shape(shape),
        )
    }

    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        let mut shape = self.shape();
        if range == (0..shape[axis]) {
            return self;
        }
        let bounds = joined(shape.iter().enumerate().map(|(at, dim)| match at == axis {
            true => format!("{}:{}", range.start, range.end),
            false => format!("0:{dim}"),
        }));
        shape[axis] = range.len();
        self.graph.require(range.end <= self.dim(axis), "slice", self.ty(), self.with_shape(&shape));
        self.graph.apply("slice", &[self], &format!(" [{bounds}]"), self.with_shape(&shape))
    }

    /// The last axis before `at`, and from `at` on.
    pub fn split(self, at: usize) -> (Self, Self) {
        (self.slice(self.last_axis(), 0..at), self.slice(self.last_axis(), at..self.width()))
    }

    pub fn concat(self, other: Self, axis: usize) -> Self {
        let mut joined = self.ty();
        joined.shape[axis] = other.dim(axis);
        self.graph.require(joined == other.ty(), "concatenate", self.ty(), other.ty());
        joined.shape[axis] += self.dim(axis);
        self.graph.apply("concatenate", &[self, other], &format!(", dim = {axis}"), joined)
    }

    /// Joins along the last axis.
    pub fn beside(self, other: Self) -> Self {
        self.concat(other, self.last_axis())
    }

    /// The rows of a matrix that a vector of indexes names.
    pub fn rows(self, indexes: Self) -> Self {
        let fits = self.shape().len() == 2 && indexes.shape().len() == 1 && !indexes.dtype().is_float();
        self.graph.require(fits, "gather", self.ty(), indexes.ty());
        let ty = self.with_shape(&[indexes.dim(0), self.width()]);
        let expression = format!(
            "\"stablehlo.gather\"({self}, {indexes}) {{dimension_numbers = #stablehlo.gather<offset_dims = [1], \
             collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, {}>}} \
             : ({}, {}) -> {ty}",
            self.width(),
            self.ty(),
            indexes.ty()
        );
        self.graph.define(ty, expression)
    }

    /// In f32, with the conversion hidden from what uses it. Unlike [`Self::settled`], it makes the host wait for nothing.
    pub fn widened_apart(self) -> Self {
        let wide = self.wide();
        self.graph.define(wide.ty(), format_args!("flow.tensor.clone {wide} : {}", wide.ty()))
    }

    /// Keeps the compiler from fusing what made this value with what uses it.
    pub fn settled(self) -> Self {
        self.graph.define(self.ty(), format_args!("stablehlo.optimization_barrier {self} : {}", self.ty()))
    }

    /// One element of a vector, as a scalar.
    pub fn element(self, at: usize) -> Self {
        self.slice(0, at..at + 1).reshape(&[])
    }

    /// Axes that `starts` leaves out start at 0.
    fn all_starts(self, starts: &[Self]) -> Vec<Self> {
        (0..self.shape().len())
            .map(|axis| starts.get(axis).copied().unwrap_or_else(|| self.graph.index(0)))
            .collect()
    }

    fn contains(self, shape: &[usize]) -> bool {
        shape.len() == self.shape().len()
            && shape.iter().zip(self.shape()).all(|(&part, whole)| part <= whole)
    }

    /// The box of `shape` at indexes known only when the program runs.
    pub fn window(self, starts: &[Self], shape: &[usize]) -> Self {
        self.graph.require(self.contains(shape), "dynamic_slice", self.ty(), self.with_shape(shape));
        let operands = [vec![self], self.all_starts(starts)].concat();
        self.graph.apply("dynamic_slice", &operands, &format!(", sizes = {shape:?}"), self.with_shape(shape))
    }

    pub fn overwrite(self, starts: &[Self], part: Self) -> Self {
        let fits = self.dtype() == part.dtype() && self.contains(&part.shape());
        self.graph.require(fits, "dynamic_update_slice", self.ty(), part.ty());
        self.graph.apply(
            "dynamic_update_slice",
            &[vec![self, part], self.all_starts(starts)].concat(),
            "",
            self.ty(),
        )
    }
}
