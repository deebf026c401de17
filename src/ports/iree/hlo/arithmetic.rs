//! Operations that compute. As in torch, 16-bit arithmetic is done in f32 and rounded once.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Graph, Type, Value, joined};
use crate::tensor::DType;

impl Graph {
    pub fn index(&self, value: usize) -> Value<'_> {
        self.define(
            Type::new(DType::I32, &[]),
            format_args!("stablehlo.constant dense<{value}> : tensor<i32>"),
        )
    }

    /// Written as bits, so that no decimal round trip can move it.
    pub fn scalar(&self, value: f32) -> Value<'_> {
        self.define(
            Type::new(DType::F32, &[]),
            format_args!("stablehlo.constant dense<0x{:08X}> : tensor<f32>", value.to_bits()),
        )
    }

    pub fn vector(&self, values: &[f32]) -> Value<'_> {
        let ty = Type::new(DType::F32, &[values.len()]);
        let bits = joined(values.iter().map(|value| format!("0x{:08X}", value.to_bits())));
        self.define(ty.clone(), format_args!("stablehlo.constant dense<[{bits}]> : {ty}"))
    }

    pub fn zeros(&self, ty: Type) -> Value<'_> {
        self.scalar(0.0).to(ty.dtype).expand(&ty.shape)
    }

    /// Each element's index along `axis`.
    pub fn iota(&self, shape: &[usize], axis: usize) -> Value<'_> {
        let ty = Type::new(DType::I32, shape);
        self.define(ty.clone(), format_args!("stablehlo.iota dim = {axis} : {ty}"))
    }
}

impl<'g> Value<'g> {
    pub fn to(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            return self;
        }
        // Nothing converts between the two 16-bit floats directly.
        let mut from = if dtype.size() == 2 { self.wide() } else { self };
        // IREE drops a conversion to bf16 that is followed by one back, and the rounding with it.
        if dtype == DType::Bf16 {
            from = self.graph.apply("reduce_precision", &[from], ", format = e8m7", from.ty());
        }
        self.graph.apply("convert", &[from], "", Type::new(dtype, &self.shape()))
    }

    /// A 16-bit float as f32; anything else as it is.
    pub fn wide(self) -> Self {
        if matches!(self.dtype(), DType::F16 | DType::Bf16) { self.to(DType::F32) } else { self }
    }

    fn unary(self, operation: &str) -> Self {
        let x = self.wide();
        self.graph.define(x.ty(), format_args!("stablehlo.{operation} {x} : {}", x.ty())).to(self.dtype())
    }

    /// `other` is broadcast as numpy would. A scalar stays in f32, as a Python number does in torch.
    fn binary(self, operation: &'static str, other: Self) -> Self {
        let scalar = other.shape().is_empty() && other.dtype() == self.wide_dtype();
        self.graph.require(scalar || self.dtype() == other.dtype(), operation, self.ty(), other.ty());
        let (x, y) = (self.wide(), other.wide().expand(&self.shape()));
        self.graph
            .define(x.ty(), format_args!("stablehlo.{operation} {x}, {y} : {}", x.ty()))
            .to(self.dtype())
    }

    fn wide_dtype(self) -> DType {
        if self.dtype().is_float() { DType::F32 } else { self.dtype() }
    }

    pub fn exp(self) -> Self {
        self.unary("exponential")
    }

    pub fn rsqrt(self) -> Self {
        self.unary("rsqrt")
    }

    pub fn tanh(self) -> Self {
        self.unary("tanh")
    }

    pub fn sigmoid(self) -> Self {
        self.unary("logistic")
    }

    pub fn floor(self) -> Self {
        self.unary("floor")
    }

    pub fn cos(self) -> Self {
        self.unary("cosine")
    }

    pub fn sin(self) -> Self {
        self.unary("sine")
    }

    pub fn erf(self) -> Self {
        let x = self.wide();
        self.graph.define(x.ty(), format_args!("chlo.erf {x} : {0} -> {0}", x.ty())).to(self.dtype())
    }

    pub fn remainder(self, other: Self) -> Self {
        self.binary("remainder", other)
    }

    pub fn less_than(self, other: Self) -> Self {
        self.graph.require(self.dtype() == other.dtype(), "compare", self.ty(), other.ty());
        self.graph.apply(
            "compare LT,",
            &[self, other.expand(&self.shape())],
            "",
            Type::new(DType::Bool, &self.shape()),
        )
    }

    /// `chosen` where this mask is true, else `other`. Unlike adding a mask, it keeps a NaN out.
    pub fn select(self, chosen: Self, other: Self) -> Self {
        let fits = self.dtype() == DType::Bool && chosen.dtype() == other.dtype();
        self.graph.require(fits, "select", chosen.ty(), other.ty());
        let shape = chosen.shape();
        self.graph.apply("select", &[self.expand(&shape), chosen, other.expand(&shape)], "", chosen.ty())
    }

    /// In f32. The axis stays, with length 1.
    fn reduce(self, operation: &str, start: f32, axis: usize) -> Self {
        let (x, start, mut kept) = (self.wide(), self.graph.scalar(start), self.shape());
        let ty = x.with_shape(&[&kept[..axis], &kept[axis + 1..]].concat());
        let expression = format!(
            "stablehlo.reduce({x} init: {start}) applies stablehlo.{operation} across dimensions = [{axis}] : ({}, {}) -> {ty}",
            x.ty(),
            start.ty()
        );
        kept[axis] = 1;
        self.graph.define(ty, expression).reshape(&kept)
    }

    pub fn sum(self, axis: usize) -> Self {
        self.reduce("add", 0.0, axis)
    }

    pub fn max(self, axis: usize) -> Self {
        self.reduce("maximum", f32::NEG_INFINITY, axis)
    }

    /// Contracts one axis of each side; the first `batch` axes are shared. The result is always
    /// f32: with a 16-bit result type IREE also accumulates in 16 bits.
    pub fn dot(self, other: Self, batch: usize, axis: usize, other_axis: usize) -> Self {
        let (mut left, mut right) = (self.shape(), other.shape());
        let fits = left.remove(axis) == right.remove(other_axis) && left[..batch] == right[..batch];
        self.graph.require(fits && self.dtype() == other.dtype(), "dot_general", self.ty(), other.ty());
        let shared: Vec<usize> = (0..batch).collect();
        let batching =
            if batch == 0 { String::new() } else { format!(", batching_dims = {shared:?} x {shared:?}") };
        let attributes = format!("{batching}, contracting_dims = [{axis}] x [{other_axis}]");
        let ty = Type::new(DType::F32, &[&left, &right[batch..]].concat());
        self.graph.apply("dot_general", &[self, other], &attributes, ty)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $operation:literal),*) => {$(
        impl $trait for Value<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary($operation, other)
            }
        }
        impl $trait<f64> for Value<'_> {
            type Output = Self;
            fn $method(self, number: f64) -> Self {
                self.binary($operation, self.graph.scalar(number as f32))
            }
        }
    )*};
}
operators!(Add add "add", Sub sub "subtract", Mul mul "multiply", Div div "divide");

impl Neg for Value<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary("negate")
    }
}
