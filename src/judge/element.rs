//! The worst single element of a stage. A row's norm dilutes it by the root of the row's width,
//! which is 390 for a large vocabulary's logits.

use rayon::prelude::*;

use super::noise::RowErrors;
use crate::plan::{Expected, Noise};
use crate::tensor::Tensor;

/// Elements in one thread's piece of work.
const PIECE: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct WorstElement {
    pub flat_index: usize,
    /// Its error, in multiples of its floor.
    pub ratio: f64,
}

/// The size of a finite value. What is not finite is judged by the rows' statistics.
fn size(value: f64) -> f64 {
    if value.abs() < f64::INFINITY { value.abs() } else { 0.0 }
}

/// One row of a tensor's error against the truth, with the truth's own row.
struct RowReader<'a> {
    tensor: &'a Tensor,
    truth: &'a Tensor,
    width: usize,
    errors: Vec<f64>,
    values: Vec<f64>,
}

impl<'a> RowReader<'a> {
    fn new(tensor: &'a Tensor, truth: &'a Tensor, width: usize) -> Self {
        Self { tensor, truth, width, errors: Vec::new(), values: Vec::new() }
    }

    fn read(&mut self, row: usize) -> (&[f64], &[f64]) {
        let start = row * self.width;
        let length = self.width.min(self.truth.len() - start);
        for (tensor, buffer) in [(self.tensor, &mut self.errors), (self.truth, &mut self.values)] {
            buffer.resize(length, 0.0);
            tensor.widen_into(start, buffer);
        }
        self.errors.iter_mut().zip(&self.values).for_each(|(error, value)| *error = size(*error - value));
        (&self.errors, &self.values)
    }
}

/// The baseline's largest error in each row, and in each column.
fn largest_errors(baseline: &Tensor, truth: &Tensor, rows: &RowErrors) -> (Vec<f64>, Vec<f64>) {
    let (mut in_rows, per_piece) = (vec![0.0; rows.own.len()], PIECE.div_ceil(rows.width));
    let raise = |mut columns: Vec<f64>, errors: &[f64]| {
        columns.iter_mut().zip(errors).for_each(|(column, error)| *column = column.max(*error));
        columns
    };
    let piece = |(piece, in_rows): (usize, &mut [f64])| {
        let (mut reader, mut columns) = (RowReader::new(baseline, truth, rows.width), vec![0.0; rows.width]);
        for (row, largest) in (piece * per_piece..).zip(in_rows) {
            let errors = reader.read(row).0;
            *largest = errors.iter().copied().fold(0.0, f64::max);
            columns = raise(columns, errors);
        }
        columns
    };
    let pieces = in_rows.par_chunks_mut(per_piece).enumerate().map(piece);
    let in_columns = pieces.reduce_with(|columns, more| raise(columns, &more)).unwrap_or_default();
    (in_rows, in_columns)
}

/// An element's floor is the largest error that rounding leaves near it: the baseline's in its row
/// or its column, or the row's relative floor of the row's largest value.
pub fn worst(actual: &Tensor, expected: &Expected, rows: &RowErrors) -> WorstElement {
    let (truth, width) = (&expected.truth, rows.width);
    let (in_rows, in_columns) = match &expected.noise {
        Noise::Baseline(baseline) => largest_errors(baseline, truth, rows),
        Noise::Recorded { max_absolute, .. } => (vec![*max_absolute; rows.own.len()], vec![0.0; width]),
        Noise::Unknown => return WorstElement::default(),
    };
    let worse =
        |first: WorstElement, later: WorstElement| if later.ratio > first.ratio { later } else { first };
    let of_row = |reader: &mut RowReader<'_>, row: usize| {
        let (errors, values) = reader.read(row);
        let (peak, energy) = (values.iter().copied().map(size).fold(0.0, f64::max), rows.own[row].energy);
        let share = if energy > 0.0 { peak / energy.sqrt() } else { 1.0 };
        let floor = in_rows[row].max(share * rows.floors[row].sqrt());
        let element = |(column, (error, in_column)): (usize, (&f64, &f64))| WorstElement {
            flat_index: row * width + column,
            ratio: error / floor.max(*in_column),
        };
        errors.iter().zip(&in_columns).enumerate().map(element).fold(WorstElement::default(), worse)
    };
    let each_row = (0..rows.own.len()).into_par_iter().with_min_len(PIECE.div_ceil(width));
    each_row.map_init(|| RowReader::new(actual, truth, width), of_row).reduce(WorstElement::default, worse)
}
