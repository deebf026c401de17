//! Rotary position embeddings on one or more position axes.

use std::f32::consts::TAU;

use crate::ports::iree::hlo::Value;
use crate::tensor::DType;

/// These add up to a turn. The first two have so few bits that a count of turns times each is exact in f32.
const TURN_IN_PARTS: [f64; 3] =
    [6.28125, 1015.0 / 524_288.0, std::f64::consts::TAU - 6.28125 - 1015.0 / 524_288.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pairing {
    /// Channel `i` turns with channel `i + width / 2`.
    HalfSplit,
    /// Channel `2i` turns with `2i + 1`. The result is left de-interleaved, as Hugging Face caches it.
    Interleaved,
    /// As `Interleaved`, with each channel left in its place.
    Adjacent,
    /// Nothing turns.
    None,
}

#[derive(Clone, Copy, Debug)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the long wavelengths by `factor`, keeps the short ones, and blends between.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        trained_context: f32,
    },
}

#[derive(Clone, Debug)]
pub struct Rope {
    pub theta: f64,
    /// How many frequencies each position axis drives.
    pub sections: Vec<usize>,
    /// Whether every axis starts again from the highest frequency, as in the vision towers.
    pub axial: bool,
    pub scaling: RopeScaling,
    pub pairing: Pairing,
    /// The type that positions and frequencies are held in.
    pub precision: DType,
}

/// `[rows, frequencies]` each.
#[derive(Clone, Copy)]
pub struct RopeTable<'g> {
    pub cos: Value<'g>,
    pub sin: Value<'g>,
}

impl RopeScaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, trained_context } => {
                let kept = ((trained_context / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}

impl Rope {
    pub fn new(theta: f64, sections: Vec<usize>) -> Self {
        Self {
            theta,
            sections,
            axial: false,
            scaling: RopeScaling::None,
            pairing: Pairing::HalfSplit,
            precision: DType::F32,
        }
    }

    pub fn frequency_count(&self) -> usize {
        self.sections.iter().sum()
    }

    /// Rounded to f32 step by step, since that is what the published models were trained with.
    fn frequencies(&self) -> Vec<f32> {
        let ladder = |count: usize| (0..count).map(move |step| step as f32 / count as f32);
        let exponents: Vec<f32> = match self.axial {
            true => self.sections.iter().flat_map(|&count| ladder(count)).collect(),
            false => ladder(self.frequency_count()).collect(),
        };
        exponents
            .into_iter()
            .map(|exponent| self.scaling.apply(1.0 / self.theta.powf(exponent.into()) as f32))
            .collect()
    }

    /// `positions` is `[axes, rows]`. The table is f32.
    pub fn table<'g>(&self, positions: Value<'g>) -> RopeTable<'g> {
        let rows = positions.dim(1);
        let held = |x: Value<'g>| x.to(DType::F32).to(self.precision).wide();
        let spread = |(axis, &count): (usize, &usize)| {
            positions.slice(0, axis..axis + 1).reshape(&[rows, 1]).expand(&[rows, count])
        };
        let columns = self.sections.iter().enumerate().map(spread).reduce(Value::beside).unwrap_or(positions);
        let angles = held(columns) * held(positions.graph().vector(&self.frequencies()));
        // IREE's sine and cosine lose digits as the angle grows, so whole turns are taken off first.
        let turns = (angles / f64::from(TAU)).floor();
        let angles = TURN_IN_PARTS.into_iter().fold(angles, |rest, part| rest - turns * part);
        RopeTable { cos: angles.cos(), sin: angles.sin() }
    }

    /// Turns `x`, which is `[rows, heads, width]`, in its own dtype.
    pub fn rotate<'g>(&self, x: Value<'g>, table: RopeTable<'g>) -> Value<'g> {
        let (rows, heads, half) = (x.dim(0), x.dim(1), x.width() / 2);
        let [cos, sin] = [table.cos, table.sin].map(|column| column.to(x.dtype()).reshape(&[rows, 1, half]));
        let turn = |(first, second): (Value<'g>, Value<'g>)| {
            [first * cos - second * sin, second * cos + first * sin]
        };
        let neighbours = || {
            let (even, odd) = x.reshape(&[rows, heads, half, 2]).split(1);
            (even.reshape(&[rows, heads, half]), odd.reshape(&[rows, heads, half]))
        };
        let [first, second] = match self.pairing {
            Pairing::None => return x,
            Pairing::HalfSplit => turn(x.split(half)),
            Pairing::Interleaved => turn(neighbours()),
            Pairing::Adjacent => turn(neighbours()).map(|side| side.reshape(&[rows, heads, half, 1])),
        };
        first.beside(second).reshape(&x.shape())
    }
}
