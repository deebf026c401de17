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

/// How several position axes share out the frequencies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frequencies {
    /// Each axis has the next run of them.
    InRuns,
    /// Each axis has a run that starts again from the highest, as in the vision towers.
    Restarted,
    /// The axes take turns. The first stands in for any whose count is used up.
    InTurn,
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
    pub sharing: Frequencies,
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
            sharing: Frequencies::InRuns,
            scaling: RopeScaling::None,
            pairing: Pairing::HalfSplit,
            precision: DType::F32,
        }
    }

    pub fn frequency_count(&self) -> usize {
        self.sections.iter().sum()
    }

    /// Shares the frequencies in turn between time, rows and columns. The last two get at most these counts.
    pub fn interleave(&mut self, rows: usize, columns: usize) {
        let all = self.frequency_count();
        let (rows, columns) = (rows.min((all + 1) / 3), columns.min(all / 3));
        self.sections = vec![all - rows - columns, rows, columns];
        self.sharing = Frequencies::InTurn;
    }

    /// `[rows, frequencies]`: the position that each frequency turns with.
    fn columns<'g>(&self, positions: Value<'g>) -> Value<'g> {
        let (axes, rows, all) = (self.sections.len(), positions.dim(1), self.frequency_count());
        let spread = |axis: usize, count: usize| {
            positions.slice(0, axis..axis + 1).reshape(&[rows, 1]).expand(&[rows, count])
        };
        if self.sharing != Frequencies::InTurn {
            let runs = self.sections.iter().enumerate().map(|(axis, &count)| spread(axis, count));
            return runs.reduce(Value::beside).unwrap_or(positions);
        }
        let owner = |at: usize| if at / axes < self.sections[at % axes] { at % axes } else { 0 };
        let of_axis = |axis: usize| {
            let owned: Vec<f32> = (0..all).map(|at| f32::from(owner(at) == axis)).collect();
            spread(axis, all).to(DType::F32) * positions.graph().vector(&owned)
        };
        (1..axes).map(of_axis).fold(of_axis(0), |sum, term| sum + term)
    }

    /// Rounded to f32 step by step, since that is what the published models were trained with.
    fn frequencies(&self) -> Vec<f32> {
        let ladder = |count: usize| (0..count).map(move |step| step as f32 / count as f32);
        let exponents: Vec<f32> = match self.sharing == Frequencies::Restarted {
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
        let held = |x: Value<'g>| x.to(DType::F32).to(self.precision).wide();
        let angles = held(self.columns(positions)) * held(positions.graph().vector(&self.frequencies()));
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
