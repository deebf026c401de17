//! Linear layers, norms, activations and MLPs.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::{Accumulator, Builder, largest_divisor};
use crate::checkpoint::Section;
use crate::error::Result;
use crate::ports::iree::hlo::Value;
use crate::tensor::DType;

/// How many pieces a matmul is cut into when its sums are kept in 16 bits.
const PARTIAL_SUMS: usize = 64;

#[derive(Clone, Debug)]
pub struct Linear {
    pub name: String,
    /// The weight's stored shape: outputs first. A convolution's other axes are flattened.
    pub shape: Vec<usize>,
    pub bias: bool,
}

impl Linear {
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize, bias: bool) -> Self {
        Self { name: name.into(), shape: vec![outputs, inputs], bias }
    }

    pub fn inputs(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn outputs(&self) -> usize {
        self.shape[0]
    }

    pub fn matrix<'g>(&self, b: Builder<'g>) -> Value<'g> {
        b.weight(&format!("{}.weight", self.name), &self.shape).reshape(&[self.outputs(), self.inputs()])
    }

    /// `x` times the weight, in f32. Columns of zeros may follow its own.
    fn product<'g>(&self, b: Builder<'g>, x: Value<'g>) -> Value<'g> {
        let Some(packed) = b.packed_weight(&format!("{}.weight", self.name), [self.outputs(), self.inputs()])
        else {
            return b.dot(x, self.matrix(b), 0, [1, 1]);
        };
        let x = if b.kernels.multiplies_in_f32 { x.widened_apart() } else { x };
        let is_only_widened = [DType::F32, packed.dtype()].contains(&b.dtype);
        if is_only_widened && x.is_few_rows_for(packed) {
            return x.times_packed(packed);
        }
        let convert = |weight: Value<'g>| weight.to(b.dtype).to(x.dtype());
        // With more rows than outputs IREE swaps the operands, and its kernel then converts slowly.
        let weight = match x.dim(0) > self.outputs() && packed.dtype() != x.dtype() {
            true => convert(packed).settled().unpacked(),
            false => convert(packed.unpacked()),
        };
        x.dot(weight, 0, 1, 1)
    }

    /// `x` is `[rows, inputs]`. The bias is added before the one rounding.
    pub fn apply<'g>(&self, b: Builder<'g>, x: Value<'g>) -> Value<'g> {
        let (rows, outputs) = (x.dim(0), self.outputs());
        let mut y = match b.accumulators.matmul {
            Accumulator::F32 => self.product(b, x).slice(1, 0..outputs),
            Accumulator::Compute => {
                // IREE cannot compile a widening that is fused with the packing of one piece.
                let weight = self.matrix(b).settled();
                let step = largest_divisor(self.inputs(), self.inputs() / PARTIAL_SUMS);
                b.rounded_sum(self.inputs() / step, &[rows, outputs], |piece| {
                    let starts = [b.graph.index(0), piece * b.graph.index(step)];
                    b.dot(
                        x.window(&starts, &[rows, step]),
                        weight.window(&starts, &[outputs, step]),
                        0,
                        [1, 1],
                    )
                })
            }
        };
        if self.bias {
            y = y + b.weight(&format!("{}.bias", self.name), &[outputs]).wide();
        }
        y.to(b.dtype)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Layer,
    Rms,
}

#[derive(Clone, Debug)]
pub struct Norm {
    pub name: String,
    pub kind: NormKind,
    pub epsilon: f64,
    pub squares: Accumulator,
}

impl Norm {
    pub fn new(name: impl Into<String>, kind: NormKind, epsilon: f64) -> Self {
        Self { name: name.into(), kind, epsilon, squares: Accumulator::F32 }
    }

    pub fn apply<'g>(&self, b: Builder<'g>, x: Value<'g>) -> Value<'g> {
        let parameter = |name: &str| b.weight(&format!("{}.{name}", self.name), &[x.width()]);
        let width = x.width() as f64;
        let held = if self.squares == Accumulator::F32 { DType::F32 } else { b.dtype };
        let unit_rms =
            |x: Value<'g>| x * ((x * x).sum(x.last_axis()).to(held).wide() / width + self.epsilon).rsqrt();
        let x = x.wide();
        match self.kind {
            NormKind::Layer => (unit_rms(x - x.sum(x.last_axis()) / width) * parameter("weight").wide()
                + parameter("bias").wide())
            .to(b.dtype),
            // Hugging Face rounds before it applies the weight, and again after.
            NormKind::Rms => unit_rms(x).to(b.dtype) * parameter("weight"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    QuickGelu,
}

impl Activation {
    pub fn read(config: &Section, key: &str) -> Result<Self> {
        Ok(match config.require::<String>(key)?.as_str() {
            "silu" | "swish" => Self::Silu,
            "gelu" => Self::Gelu,
            "gelu_pytorch_tanh" | "gelu_new" => Self::GeluTanh,
            "quick_gelu" => Self::QuickGelu,
            _ => {
                return Err(config
                    .invalid(key, "the port has silu, gelu, gelu_pytorch_tanh, gelu_new and quick_gelu"));
            }
        })
    }

    pub fn apply(self, x: Value<'_>) -> Value<'_> {
        let wide = || x.wide();
        match self {
            Self::Silu => (wide() * wide().sigmoid()).to(x.dtype()),
            Self::Gelu => (wide() * 0.5 * ((wide() * FRAC_1_SQRT_2).erf() + 1.0)).to(x.dtype()),
            Self::GeluTanh => {
                let v = wide();
                (v * 0.5 * (((v + v * v * v * 0.044715) * FRAC_2_PI.sqrt()).tanh() + 1.0)).to(x.dtype())
            }
            // Three torch operations, so three roundings.
            Self::QuickGelu => x * (x * 1.702).sigmoid(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

impl Mlp {
    /// `sizes` are the input, inner and output widths.
    pub fn plain(names: [&str; 2], sizes: [usize; 3], bias: bool, activation: Activation) -> Self {
        let up = Linear::new(names[0], sizes[0], sizes[1], bias);
        Self { gate: None, up, down: Linear::new(names[1], sizes[1], sizes[2], bias), activation }
    }

    pub fn gated(width: usize, inner: usize, bias: bool, activation: Activation) -> Self {
        let gate = Some(Linear::new("mlp.gate_proj", width, inner, bias));
        Self {
            gate,
            ..Self::plain(["mlp.up_proj", "mlp.down_proj"], [width, inner, width], bias, activation)
        }
    }

    pub fn apply<'g>(&self, b: Builder<'g>, x: Value<'g>) -> Value<'g> {
        let inner = match &self.gate {
            Some(gate) => self.activation.apply(gate.apply(b, x)) * self.up.apply(b, x),
            None => self.activation.apply(self.up.apply(b, x)),
        };
        // Fused with the packing of 16-bit values, the activation runs at half its speed.
        let packs_16_bits = b.dtype != DType::F32 && !b.kernels.multiplies_in_f32;
        self.down.apply(b, if packs_16_bits { inner.settled() } else { inner })
    }
}
