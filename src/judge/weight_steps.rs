//! Holds each value of a quantised weight to its own step. A row's norm cannot: at 4 bits, a lost
//! column adds less to it than rounding does.

use rayon::prelude::*;

use super::Assessment;
use crate::plan::weights::Steps;
use crate::plan::{Breach, Expected, Num, Statistic};

impl Assessment {
    pub(super) fn in_steps(&mut self, expected: &Expected) {
        let (Some(Steps { sizes, limit }), None) = (&expected.steps, &self.breach) else { return };
        let (actual, truth) = (&self.actual, &expected.truth);
        let gap = |at: usize| (actual.at(at) - truth.at(at)).abs();
        let ratios =
            || (0..truth.len()).into_par_iter().map(|at| (gap(at) / sizes.at(at).max(f64::MIN_POSITIVE), at));
        let Some((ratio, worst)) = ratios().max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1))) else {
            return;
        };
        self.report.statistics.push(Statistic {
            name: "worst value".into(),
            ratio: Num(ratio),
            limit: *limit,
        });
        if ratio > *limit {
            let breach = Breach {
                flat_index: Some(worst),
                coordinates: truth.coordinates(worst),
                actual: Some(Num(actual.at(worst))),
                reference: Some(Num(truth.at(worst))),
                max_absolute: Some(Num(gap(worst))),
                mismatches: Some(ratios().filter(|(ratio, _)| ratio > limit).count()),
                elements: Some(truth.len()),
                ..Breach::new(format!("has a value that is {ratio:.1} steps of its format off."))
            };
            self.fail(breach);
        }
    }
}
