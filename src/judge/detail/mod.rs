//! What the report's page draws of a stage. Sizes are bounded, whatever the tensor's.

pub(super) mod digits;
mod elements;
mod pictures;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::assess::Assessment;
use crate::plan::{Detail, Expected, IntegerDiff, Num, Scale, Status, Tolerance};
use crate::tensor::Tensor;

const LISTED_INTEGERS: usize = 96;
/// The rows of a stage that passed are given one by one up to this many, and those of any up to the second.
const ROWS_OF_A_PASS: usize = 1 << 13;
const MOST_ROWS: usize = 1 << 18;

/// A multiple of the scale as one byte: sixteen steps to a decade, and from 32 on above 1.
fn level(ratio: f64) -> u8 {
    let steps = (ratio.log10() * 16.0 + 32.0) as u8;
    match ratio {
        _ if !ratio.is_finite() => u8::MAX,
        ..=1.0 => steps.min(31),
        _ => steps.min(u8::MAX - 1),
    }
}

fn levels(ratios: impl IntoIterator<Item = f64>) -> String {
    STANDARD.encode(ratios.into_iter().map(level).collect::<Vec<_>>())
}

impl Assessment {
    /// The tolerance that decides, where there is no floor or only the tolerance was missed.
    fn deciding_tolerance(&self) -> Option<Tolerance> {
        let gate = self.report.gate.as_ref()?;
        gate.enforced.filter(|_| self.rows.is_none() || !self.is_own && gate.misses > 0)
    }

    pub fn scale(&self) -> Scale {
        match (self.deciding_tolerance(), &self.rows) {
            (Some(_), _) => Scale::Tolerance,
            (None, Some(_)) => Scale::Floor,
            (None, None) => Scale::Exact,
        }
    }

    /// The error that counts as 1 on the stage's [`Scale`], for the element at a flat index.
    #[inline]
    pub fn unit_of_error(&self, at: usize, reference: f64) -> f64 {
        match (self.deciding_tolerance(), &self.rows) {
            (Some(Tolerance { atol, rtol }), _) => atol + rtol * reference.abs(),
            (None, Some(rows)) => (rows.floors[at / rows.width] / rows.width as f64).sqrt(),
            (None, None) => 0.0,
        }
    }

    fn has_failed(&self) -> bool {
        self.report.status == Status::Fail
    }

    pub fn detail(&self, expected: &Expected) -> Detail {
        let scale = self.scale();
        // A tolerance holds the port to the reference's own run, and a floor to the truth.
        let chained = expected.chained.as_ref().filter(|_| scale == Scale::Tolerance);
        let reference = chained.unwrap_or(&expected.truth);
        let mut detail = Detail {
            shape: self.actual.shape().to_vec(),
            dtype: self.actual.dtype().name().into(),
            scale,
            ..Detail::default()
        };
        let is_integer = !reference.dtype().is_float();
        if pictures::is_picture(reference) && pictures::is_picture(&self.actual) {
            detail.pictures = Some(self.pictures(reference));
        } else if is_integer {
            detail.integers = Some(self.integer_diff(reference));
        }
        let has_errors = if is_integer { self.has_failed() } else { scale != Scale::Exact };
        if has_errors && self.fits && reference.len() > 0 {
            self.draw_elements(reference, &mut detail);
            detail.row_levels = self.row_levels(reference).filter(|_| scale == Scale::Floor);
            detail.view_levels = self.view_levels(reference);
        }
        detail
    }

    fn integer_diff(&self, truth: &Tensor) -> IntegerDiff {
        let shared = self.actual.len().min(truth.len());
        let sides = [&self.actual, truth];
        let hides_a_gap = |at| digits::of_pair(sides, at).is_some_and(|[actual, truth]| actual != truth);
        let first = (0..shared).find(|&at| self.actual.at(at) != truth.at(at) || hides_a_gap(at)).or((self
            .actual
            .len()
            != truth.len())
        .then_some(shared));
        let start = first.unwrap_or(0).saturating_sub(8);
        let listed = |side: &Tensor| start..side.len().min(start + LISTED_INTEGERS);
        let [actual, reference] = sides.map(|side| listed(side).map(|at| Num(side.at(at))).collect());
        let has_large = sides.iter().any(|side| listed(side).any(|at| digits::is_large(side, at)));
        let exact =
            has_large.then(|| sides.map(|side| listed(side).map(|at| digits::of(side, at)).collect()));
        IntegerDiff { start, actual, reference, exact }
    }

    /// One level for each row of the last axis, even where the judge joined narrow rows.
    fn row_levels(&self, truth: &Tensor) -> Option<String> {
        let (rows, count) = (self.rows.as_ref()?, truth.len() / truth.width());
        let is_wanted = self.has_failed() || self.report.id.holds.lies_on_picture();
        (count <= if is_wanted { MOST_ROWS } else { ROWS_OF_A_PASS })
            .then(|| levels((0..count).map(|row| rows.ratio(row * truth.width() / rows.width))))
    }
}
