//! A stage's errors, element by element: a heatmap, a histogram and the worst.

use super::digits::{self, LARGEST_EXACT};
use super::{level, levels};
use crate::judge::Assessment;
use crate::plan::{Detail, ElementPair, Heatmap, Num, Scale};
use crate::tensor::Tensor;

const HEATMAP_ROWS: usize = 24;
const HEATMAP_COLUMNS: usize = 32;
/// A passing stage is drawn from about this many of its elements; a failing one from all.
const SAMPLED_ELEMENTS: usize = 1 << 16;
const WORST_OF_A_PASS: usize = 5;
const WORST_OF_A_BREACH: usize = 100;
const BLOCK: usize = 1024;

struct Element {
    at: usize,
    ratio: f64,
}

/// The elements with the largest ratios, largest first. Of equal ones, the earliest.
struct Worst {
    elements: Vec<Element>,
    most: usize,
}

impl Worst {
    fn offer(&mut self, element: Element) {
        if self.elements.get(self.most - 1).is_none_or(|least| element.ratio > least.ratio) {
            let place = self.elements.partition_point(|other| other.ratio >= element.ratio);
            self.elements.insert(place, element);
            self.elements.truncate(self.most);
        }
    }
}

impl Assessment {
    /// An element's error on the stage's scale. It is infinite only where a value is not finite.
    #[inline]
    pub(super) fn ratio_at(&self, at: usize, actual: f64, reference: f64) -> f64 {
        match (actual - reference).abs() {
            _ if actual == reference => 0.0,
            gap if gap.is_finite() => (gap / self.unit_of_error(at, reference)).min(f64::MAX),
            _ => f64::INFINITY,
        }
    }

    pub(super) fn draw_elements(&self, reference: &Tensor, detail: &mut Detail) {
        let width = self.rows.as_ref().map_or(reference.width(), |rows| rows.width);
        let rows = reference.len().div_ceil(width);
        let sampled = |step: usize| if self.has_failed() { 1 } else { step.max(1) };
        let row_step = sampled((reference.len() / SAMPLED_ELEMENTS).min(rows.div_ceil(HEATMAP_ROWS)));
        let drawn_rows = rows.div_ceil(row_step);
        // A single row can be a whole flat dump, and then it is sampled along its length.
        let block_step = sampled(width * drawn_rows / (4 * SAMPLED_ELEMENTS));
        let are_integers = !reference.dtype().is_float() && !self.actual.dtype().is_float();

        let (height, columns) = (drawn_rows.min(HEATMAP_ROWS), width.min(HEATMAP_COLUMNS));
        let mut cells = vec![0.0_f64; height * columns];
        let most = if self.has_failed() { WORST_OF_A_BREACH } else { WORST_OF_A_PASS };
        let mut worst = Worst { elements: Vec::new(), most };
        detail.histogram = vec![0; 16];
        let (mut own, mut other) = ([0.0; BLOCK], [0.0; BLOCK]);
        for (drawn, row) in (0..rows).step_by(row_step).enumerate() {
            let cells = &mut cells[drawn * height / drawn_rows * columns..][..columns];
            let end = reference.len().min((row + 1) * width);
            for start in (row * width..end).step_by(BLOCK * block_step) {
                let length = BLOCK.min(end - start);
                self.actual.widen_into(start, &mut own[..length]);
                reference.widen_into(start, &mut other[..length]);
                for (at, (&own, &other)) in (start..end).zip(own.iter().zip(&other)) {
                    let hides_a_gap = are_integers
                        && own.abs() >= LARGEST_EXACT
                        && self.actual.integer_at(at) != reference.integer_at(at);
                    let ratio = if hides_a_gap { f64::MAX } else { self.ratio_at(at, own, other) };
                    let cell = &mut cells[(at - row * width) * columns / width];
                    *cell = cell.max(ratio);
                    let bin = if ratio.is_finite() { usize::from(level(ratio) / 8).min(14) } else { 15 };
                    detail.histogram[bin] += 1;
                    worst.offer(Element { at, ratio });
                }
            }
        }

        detail.is_sampled = row_step > 1 || block_step > 1;
        detail.heatmap = Some(Heatmap { rows: height, columns, levels: levels(cells) });
        if detail.scale == Scale::Tolerance {
            let largest = worst.elements.first().map_or(0.0, |element| element.ratio);
            detail.share_of_tolerance = Some(Num(if largest < f64::MAX { largest } else { f64::INFINITY }));
        }
        // A breach lists no element that is within its tolerance or its floor.
        let listed = worst.elements.iter().filter(|element| !self.has_failed() || element.ratio > 1.0);
        let pair = |&Element { at, .. }: &Element| ElementPair {
            coordinates: self.actual.coordinates(at),
            actual: Num(self.actual.at(at)),
            reference: Num(reference.at(at)),
            exact: digits::of_pair([&self.actual, reference], at),
        };
        detail.worst = listed.map(pair).collect();
    }
}
