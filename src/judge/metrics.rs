//! The metrics kernels: one pass, vectorised for the CPU at hand, and threaded.
//!
//! Work is cut at fixed places and merged in order, so no result depends on the thread count.

use std::ops::Range;

use rayon::prelude::*;

use crate::host::vectorised;
use crate::plan::Tolerance;
use crate::tensor::{DType, Tensor};

const LANES: usize = 8;
/// Elements widened at a time: small enough to stay in the first-level cache.
const BLOCK: usize = 1024;
/// Elements in one thread's piece of work.
const PIECE: usize = 1 << 16;

/// Widens the same range of each tensor block by block. Blocks are padded with zeros to whole lanes.
#[inline(always)]
fn for_blocks<const N: usize>(
    tensors: [&Tensor; N],
    range: Range<usize>,
    buffers: &mut [[f64; BLOCK]; N],
    mut visit: impl FnMut(usize, [&[f64]; N]),
) {
    for start in range.clone().step_by(BLOCK) {
        let length = BLOCK.min(range.end - start);
        let padded = length.next_multiple_of(LANES);
        for (tensor, buffer) in tensors.iter().zip(&mut *buffers) {
            tensor.widen_into(start, &mut buffer[..length]);
            buffer[length..padded].fill(0.0);
        }
        visit(start, buffers.each_ref().map(|buffer| &buffer[..padded]));
    }
}

#[inline(always)]
fn total(lanes: [f64; LANES]) -> f64 {
    lanes.into_iter().sum()
}

/// How two tensors differ. The sums cover the places where both are finite.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Difference {
    pub squared_error: f64,
    pub reference_energy: f64,
    pub actual_energy: f64,
    pub max_absolute: f64,
    /// Elements outside the tolerance, those that are not finite included.
    pub misses: usize,
    pub first_miss: Option<usize>,
    /// Places with a NaN, or with an infinity that the other side lacks.
    pub not_finite: usize,
    pub first_not_finite: Option<usize>,
}

impl Difference {
    pub fn of(actual: &Tensor, reference: &Tensor, tolerance: Tolerance) -> Self {
        assert_eq!(actual.len(), reference.len(), "shapes are compared before values");
        let piece = |at: usize| {
            let range = at * PIECE..actual.len().min((at + 1) * PIECE);
            vectorised(
                #[inline(always)]
                || Self::of_piece([actual, reference], range, tolerance),
            )
        };
        let pieces: Vec<Self> = (0..actual.len().div_ceil(PIECE)).into_par_iter().map(piece).collect();
        pieces.into_iter().fold(Self::default(), Self::then)
    }

    #[inline(always)]
    fn of_piece(tensors: [&Tensor; 2], range: Range<usize>, tolerance: Tolerance) -> Self {
        let mut sum = Self::default();
        // Most dumps are f32. Read in place, their loads overlap with the arithmetic.
        if range.len() == PIECE && tensors.iter().all(|tensor| tensor.dtype() == DType::F32) {
            let widen = |raw| f64::from(f32::from_le_bytes(raw));
            for start in range.step_by(BLOCK) {
                let blocks = tensors.map(|tensor| &tensor.bytes().as_chunks().0[start..start + BLOCK]);
                sum = sum.then(Self::of_block(blocks, widen, tolerance, start));
            }
        } else {
            for_blocks(
                tensors,
                range,
                &mut [[0.0; BLOCK]; 2],
                #[inline(always)]
                |start, blocks| sum = sum.then(Self::of_block(blocks, |value| value, tolerance, start)),
            );
        }
        sum
    }

    #[inline(always)]
    fn of_block<T: Copy>(
        [actual, reference]: [&[T]; 2],
        widen: impl Fn(T) -> f64,
        tolerance @ Tolerance { atol, rtol }: Tolerance,
        start: usize,
    ) -> Self {
        let [mut error, mut of_reference, mut of_actual, mut largest, mut misses] = [[0.0; LANES]; 5];
        for (a, r) in actual.as_chunks::<LANES>().0.iter().zip(reference.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                let (a, r) = (widen(a[lane]), widen(r[lane]));
                let gap = (a - r).abs();
                error[lane] += gap * gap;
                of_reference[lane] += r * r;
                of_actual[lane] += a * a;
                largest[lane] = if gap > largest[lane] { gap } else { largest[lane] };
                misses[lane] += if gap > atol + rtol * r.abs() { 1.0 } else { 0.0 };
            }
        }
        let pairs = || actual.iter().zip(reference).map(|(&a, &r)| (widen(a), widen(r)));
        if !total(error).is_finite() {
            let (actual, reference): (Vec<f64>, Vec<f64>) = pairs().unzip();
            return Self::plainly(&actual, &reference, tolerance, start);
        }
        let (misses, is_miss) =
            (total(misses) as usize, |(a, r): (f64, f64)| (a - r).abs() > atol + rtol * r.abs());
        Self {
            squared_error: total(error),
            reference_energy: total(of_reference),
            actual_energy: total(of_actual),
            max_absolute: largest.into_iter().fold(0.0, f64::max),
            misses,
            first_miss: (misses > 0).then(|| start + pairs().position(is_miss).unwrap_or(0)),
            ..Self::default()
        }
    }

    /// Element by element: for the rare block that is not finite, and the tests' yardstick.
    pub fn plainly(
        actual: &[f64],
        reference: &[f64],
        Tolerance { atol, rtol }: Tolerance,
        start: usize,
    ) -> Self {
        let element = |(at, (&a, &r)): (usize, (&f64, &f64))| match a.is_finite() && r.is_finite() {
            false if a == r => Self::default(),
            false => Self {
                misses: 1,
                first_miss: Some(at),
                not_finite: 1,
                first_not_finite: Some(at),
                ..Self::default()
            },
            true => {
                let (gap, base) = (
                    (a - r).abs(),
                    Self { reference_energy: r * r, actual_energy: a * a, ..Self::default() },
                );
                let first_miss = (gap > atol + rtol * r.abs()).then_some(at);
                Self {
                    squared_error: gap * gap,
                    max_absolute: gap,
                    misses: first_miss.iter().count(),
                    first_miss,
                    ..base
                }
            }
        };
        (start..).zip(actual.iter().zip(reference)).map(element).fold(Self::default(), Self::then)
    }

    #[inline(always)]
    fn then(self, later: Self) -> Self {
        Self {
            squared_error: self.squared_error + later.squared_error,
            reference_energy: self.reference_energy + later.reference_energy,
            actual_energy: self.actual_energy + later.actual_energy,
            max_absolute: self.max_absolute.max(later.max_absolute),
            misses: self.misses + later.misses,
            first_miss: self.first_miss.or(later.first_miss),
            not_finite: self.not_finite + later.not_finite,
            first_not_finite: self.first_not_finite.or(later.first_not_finite),
        }
    }

    /// The relative L2 norm of the error. Against all zeros, any error is infinite.
    pub fn relative(&self) -> f64 {
        match (self.not_finite, self.squared_error) {
            (0, 0.0) => 0.0,
            (0, error) => (error / self.reference_energy).sqrt(),
            _ => f64::NAN,
        }
    }

    pub fn cosine(&self) -> f64 {
        let product = (self.actual_energy + self.reference_energy - self.squared_error) / 2.0;
        if self.relative() == 0.0 {
            1.0
        } else if self.not_finite > 0 {
            f64::NAN
        } else {
            product / (self.actual_energy * self.reference_energy).sqrt()
        }
    }
}

/// Sums over one row, of a tensor's error against the truth.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowSums {
    pub squared_error: f64,
    /// The truth's own squared norm.
    pub energy: f64,
    /// The error times the truth: positive where the row is too large.
    pub along_truth: f64,
    pub error: f64,
}

/// Equal infinities count as zeros. Any other value that is not finite makes its row's sums so.
pub fn row_sums(tensor: &Tensor, truth: &Tensor, width: usize) -> Vec<RowSums> {
    assert_eq!(tensor.len(), truth.len(), "shapes are compared before values");
    let mut rows = vec![RowSums::default(); truth.len().div_ceil(width)];
    let per_piece = PIECE.div_ceil(width);
    rows.par_chunks_mut(per_piece).enumerate().for_each(|(piece, rows)| {
        vectorised(
            #[inline(always)]
            || {
                let mut buffers = [[0.0; BLOCK]; 2];
                for (row, sums) in (piece * per_piece..).zip(rows) {
                    let mut lanes = [[0.0; LANES]; 4];
                    for_blocks(
                        [tensor, truth],
                        row * width..truth.len().min((row + 1) * width),
                        &mut buffers,
                        #[inline(always)]
                        |_, [a, t]| {
                            for (a, t) in a.as_chunks::<LANES>().0.iter().zip(t.as_chunks::<LANES>().0) {
                                for lane in 0..LANES {
                                    let same_infinity =
                                        (a[lane] == t[lane]) & (t[lane].abs() == f64::INFINITY);
                                    let (error, truth) =
                                        if same_infinity { (0.0, 0.0) } else { (a[lane] - t[lane], t[lane]) };
                                    lanes[0][lane] += error * error;
                                    lanes[1][lane] += truth * truth;
                                    lanes[2][lane] += error * truth;
                                    lanes[3][lane] += error;
                                }
                            }
                        },
                    );
                    let [squared_error, energy, along_truth, error] = lanes.map(total);
                    *sums = RowSums { squared_error, energy, along_truth, error };
                }
            },
        );
    });
    rows
}
