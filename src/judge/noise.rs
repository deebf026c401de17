//! A stage's own error against its noise floor, row by row, and the contract's statistics of rows.

use super::contract::{CONTRACT, Limits};
use super::metrics::{RowSums, row_sums};
use crate::plan::{Expected, Noise};
use crate::plan::{Num, Statistic};
use crate::tensor::{DType, Tensor};

pub struct RowErrors {
    pub width: usize,
    pub own: Vec<RowSums>,
    /// Each row's squared noise floor.
    pub floors: Vec<f64>,
    pub limits: Limits,
}

pub struct Scores {
    pub own_error: f64,
    pub noise_floor: f64,
    /// The whole tensor's comes first.
    pub statistics: Vec<Statistic>,
    pub worst_row: usize,
}

impl RowErrors {
    pub fn row_width(truth: &Tensor) -> usize {
        truth.width() * CONTRACT.narrowest_row.div_ceil(truth.width())
    }

    /// `None` where the noise is unknown.
    pub fn measure(actual: &Tensor, expected: &Expected, dtype: DType) -> Option<Self> {
        let Expected { truth, noise, longest_sum, .. } = expected;
        let width = Self::row_width(truth);
        let measured: Vec<f64> = match noise {
            Noise::Baseline(baseline) => {
                row_sums(baseline, truth, width).iter().map(|row| row.squared_error).collect()
            }
            Noise::Recorded { squared_row_errors, .. } => squared_row_errors.clone(),
            Noise::Unknown => return None,
        };
        let own = row_sums(actual, truth, width);
        let mut relative: Vec<f64> = measured
            .iter()
            .zip(&own)
            .filter(|(_, row)| row.energy > 0.0)
            .map(|(noise, row)| noise / row.energy)
            .collect();
        relative.sort_by(f64::total_cmp);
        let typical = relative
            .get(relative.len().saturating_sub(1) / 2)
            .map_or(0.0, |median| median * CONTRACT.share_of_median.powi(2));
        let floor = |(&noise, row): (&f64, &RowSums)| {
            // `max` would drop a NaN, which must make the stage unjudgeable.
            if noise.is_nan() {
                noise
            } else {
                let relative = typical.max(CONTRACT.plain_loop(*longest_sum));
                noise.max(CONTRACT.least_noise(dtype, width, row.energy)).max(relative * row.energy)
            }
        };
        let floors: Vec<f64> = measured.iter().zip(&own).map(floor).collect();
        let energy: f64 = own.iter().map(|row| row.energy).sum();
        let limits = CONTRACT.limits_of(expected, dtype, (floors.iter().sum::<f64>() / energy).sqrt());
        Some(Self { width, floors, own, limits })
    }

    pub fn ratio(&self, row: usize) -> f64 {
        (self.own[row].squared_error / self.floors[row]).sqrt()
    }

    pub fn scores(&self) -> Scores {
        // Padding is zero on both sides, and must not count as rows that agree.
        let rows: Vec<usize> = (0..self.own.len())
            .filter(|&row| self.own[row].energy != 0.0 || self.own[row].squared_error != 0.0)
            .collect();
        let sum = |term: &dyn Fn(usize) -> f64| rows.iter().map(|&row| term(row)).sum::<f64>();
        let (count, limits) = (rows.len().max(1) as f64, self.limits);
        let (error, floor, energy) = (
            sum(&|row| self.own[row].squared_error),
            sum(&|row| self.floors[row]),
            sum(&|row| self.own[row].energy),
        );
        let over = |part: f64, whole: f64| if part == 0.0 { 0.0 } else { (part / whole).sqrt() };

        // A few rows with huge values decide the whole tensor's norm alone.
        let deciding_rows = sum(&|row| (self.floors[row] / floor).powi(2)).recip();
        let mut ratios: Vec<f64> = rows.iter().map(|&row| self.ratio(row)).collect();
        ratios.sort_by(f64::total_cmp);
        let worst_row = rows
            .iter()
            .copied()
            .max_by(|&a, &b| self.ratio(a).abs().total_cmp(&self.ratio(b).abs()))
            .unwrap_or(0);
        let scale = sum(&|row| {
            self.own[row].along_truth
                / (self.own[row].energy * self.floors[row]).sqrt().max(f64::MIN_POSITIVE)
        });
        let offset = sum(&|row| self.own[row].error / (self.width as f64 * self.floors[row]).sqrt());

        let statistic =
            |name: &str, ratio, limit| Statistic { name: name.to_owned(), ratio: Num(ratio), limit };
        let statistics = vec![
            statistic("whole tensor", over(error, floor), limits.over_rows(limits.whole, deciding_rows)),
            statistic(
                "typical row",
                ratios.get(ratios.len() / 2).copied().unwrap_or(0.0),
                limits.over_rows(limits.whole, count),
            ),
            statistic(
                "worst row",
                if rows.is_empty() { 0.0 } else { self.ratio(worst_row) },
                limits.worst_row,
            ),
            statistic("bias", scale.abs().max(offset.abs()) / count, limits.over_rows(limits.bias, count)),
        ];
        Scores { own_error: over(error, energy), noise_floor: over(floor, energy), statistics, worst_row }
    }
}

impl Scores {
    /// The first statistic over its limit. One that is not a number is over it.
    pub fn breached(&self) -> Option<&Statistic> {
        self.statistics
            .iter()
            .find(|statistic| statistic.ratio.0.is_nan() || statistic.ratio.0 > statistic.limit)
    }
}
