//! The building blocks that every family shares. Each is written once for all dtypes, and rounds
//! where Hugging Face's eager code rounds.

mod attention;
mod layers;
mod rope;

pub use attention::Attention;
pub use layers::{Activation, Linear, Mlp, Norm, NormKind};
pub use rope::{Frequencies, Pairing, Rope, RopeScaling, RopeTable};

use super::hlo::{Graph, Source, Tile, Type, Value};
use crate::tensor::DType;

/// The type that a long sum is kept in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Accumulator {
    #[default]
    F32,
    /// The port's own dtype.
    Compute,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Accumulators {
    pub matmul: Accumulator,
    pub softmax: Accumulator,
}

/// How a matmul is written for the target. It changes speed, and no rounding point.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Kernels {
    /// The tile that matrices are passed in, if any. The wrong one would be slower, never wrong.
    pub weight_tile: Option<Tile>,
    /// Set where the target has no instruction for 16-bit products. Such a product is exact in f32.
    pub multiplies_in_f32: bool,
}

/// What a block needs while it adds itself to a graph.
#[derive(Clone, Copy)]
pub struct Builder<'g> {
    pub graph: &'g Graph,
    pub dtype: DType,
    pub accumulators: Accumulators,
    /// The dtype that the device holds a weight in, by its name within the stage.
    pub stored_dtype: &'g dyn Fn(&str) -> DType,
    pub kernels: Kernels,
    /// Whether the values inside a block are outputs too.
    pub with_parts: bool,
}

impl<'g> Builder<'g> {
    pub fn input(self, name: &str, shape: &[usize]) -> Value<'g> {
        self.input_of(self.dtype, name, shape)
    }

    pub fn indexes(self, name: &str, shape: &[usize]) -> Value<'g> {
        self.input_of(DType::I32, name, shape)
    }

    pub fn input_of(self, dtype: DType, name: &str, shape: &[usize]) -> Value<'g> {
        self.graph.argument(name, Source::Input, Type::new(dtype, shape))
    }

    pub fn stored_weight(self, name: &str, shape: &[usize]) -> Value<'g> {
        self.graph.argument(name, Source::Weight, Type::new((self.stored_dtype)(name), shape))
    }

    /// A weight that is held in another dtype is converted as it is used.
    pub fn weight(self, name: &str, shape: &[usize]) -> Value<'g> {
        self.stored_weight(name, shape).to(self.dtype)
    }

    /// A matrix in tiles and in its stored dtype, where whole tiles fill its width.
    pub fn packed_weight(self, name: &str, shape: [usize; 2]) -> Option<Value<'g>> {
        let tile = self.kernels.weight_tile.filter(|tile| shape[1].is_multiple_of(tile.columns))?;
        Some(self.graph.packed_weight(name, Type::new((self.stored_dtype)(name), &shape), tile))
    }

    /// [`Value::dot`], as the target runs it best.
    pub fn dot(self, left: Value<'g>, right: Value<'g>, batch: usize, axes: [usize; 2]) -> Value<'g> {
        if !self.kernels.multiplies_in_f32 {
            return left.dot(right, batch, axes[0], axes[1]);
        }
        // Where IREE sees both operands widened, it goes back to its 16-bit kernel. The larger is
        // widened as it is read, so that no f32 copy of a weight or a cache is made.
        let size = |x: Value<'g>| x.shape().iter().product::<usize>();
        match size(left) <= size(right) {
            true => left.widened_apart().dot(right.wide(), batch, axes[0], axes[1]),
            false => left.wide().dot(right.widened_apart(), batch, axes[0], axes[1]),
        }
    }

    /// Names a value inside a block, so that a diagnosis can ask for it.
    pub fn part(self, name: &str, value: Value<'g>) -> Value<'g> {
        if self.with_parts {
            let row = value.shape()[1..].iter().product();
            self.graph.output(&format!("{PART}{name}"), value.reshape(&[value.dim(0), row]));
        }
        value
    }

    /// Adds up `count` f32 terms of `shape`, rounding to the port's dtype after each.
    fn rounded_sum(
        self,
        count: usize,
        shape: &[usize],
        term: impl FnOnce(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let start = self.graph.zeros(Type::new(self.dtype, shape));
        self.graph.fold(count, start, |index, sum| (sum.wide() + term(index)).to(self.dtype)).wide()
    }

    /// As f32. The axis stays, with length 1.
    fn sum(self, x: Value<'g>, axis: usize, accumulator: Accumulator) -> Value<'g> {
        if accumulator == Accumulator::F32 {
            return x.sum(axis);
        }
        let mut shape = x.shape();
        shape[axis] = 1;
        self.rounded_sum(x.dim(axis), &shape, |at| {
            x.wide().window(&[vec![self.graph.index(0); axis], vec![at]].concat(), &shape)
        })
    }
}

/// Marks the outputs that [`Builder::part`] adds.
pub const PART: &str = "part.";

/// The largest divisor of `number` that is not above `limit`, and at least 1.
fn largest_divisor(number: usize, limit: usize) -> usize {
    (1..=limit.min(number)).rev().find(|divisor| number.is_multiple_of(*divisor)).unwrap_or(1)
}
