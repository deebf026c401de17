//! Evidence over decode steps. One step has one row, and so a wide limit. The rows of many steps
//! are held together to the limit that a prompt of as many rows would have.

use std::collections::HashMap;

use super::assess::Assessment;
use super::contract::Limits;
use crate::plan::{Breach, Num, RequestId, StageId, Statistic, Status};

/// The rows since their mean was last within the limit for many rows. So a fault that begins late
/// is not diluted by the honest steps before it.
#[derive(Default)]
struct Pool {
    rows: f64,
    total: f64,
}

impl Pool {
    /// Adds a stage's rows, and gives the statistic if it is then over its limit.
    fn add(&mut self, ratios: &[f64], limits: Limits) -> Option<(Statistic, usize)> {
        let earlier = self.rows;
        self.rows += ratios.len() as f64;
        self.total += ratios.iter().sum::<f64>();
        let (mean, limit, rows) =
            (self.total / self.rows, limits.over_rows(limits.whole, self.rows), self.rows);
        if mean <= limits.whole || mean > limit && earlier > 0.0 {
            *self = Self::default();
        }
        let statistic = Statistic { name: "mean row over decode steps".into(), ratio: Num(mean), limit };
        (mean > limit && earlier > 0.0).then_some((statistic, rows as usize))
    }
}

#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    request: RequestId,
    stages: String,
    /// Stages in another dtype have other limits.
    limit_bits: u64,
}

#[derive(Default)]
pub struct StepEvidence(HashMap<PoolKey, Pool>);

/// The stage's name with `*` for its step, and then with `*` for its layer too.
fn patterns(stage: &StageId) -> Vec<String> {
    let (name, mut patterns) = (stage.to_string(), Vec::new());
    let mut parts: Vec<&str> = name.split('.').collect();
    while let Some(number) = parts.iter_mut().find(|part| part.parse::<usize>().is_ok()) {
        *number = "*";
        patterns.push(parts.join("."));
    }
    patterns
}

impl StepEvidence {
    /// Fails a later step's stage that has passed, if it and those like it are too far off together.
    pub fn judge(&mut self, stage: &StageId, assessment: &mut Assessment) {
        let has_passed = stage.step > 0 && assessment.report.status == Status::Pass;
        let Some(rows) = assessment.rows.as_ref().filter(|_| has_passed) else { return };
        // Padding and a cache's earlier rows are equal on both sides, and are no evidence.
        let differing = (0..rows.own.len()).filter(|&row| rows.own[row].squared_error > 0.0);
        let (ratios, limits): (Vec<f64>, _) = (differing.map(|row| rows.ratio(row)).collect(), rows.limits);
        for stages in patterns(stage).into_iter().filter(|_| !ratios.is_empty()) {
            let key = PoolKey { request: stage.request, stages, limit_bits: limits.whole.to_bits() };
            let message = format!("of `{}`", key.stages);
            if let Some((statistic, rows)) = self.0.entry(key).or_default().add(&ratios, limits) {
                let ratio = statistic.ratio.multiple();
                assessment.report.statistics.push(statistic);
                return assessment.fail(Breach::new(format!(
                    "is {ratio} its noise floor, on average over {rows} rows {message}."
                )));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::judge::contract::CONTRACT;
    use crate::tensor::DType;

    fn first_breach(ratios: impl IntoIterator<Item = f64>) -> Option<usize> {
        let mut pool = Pool::default();
        ratios.into_iter().position(|ratio| pool.add(&[ratio], CONTRACT.limits(DType::Bf16)).is_some())
    }

    #[test]
    fn rows_that_pass_alone_fail_together_however_late_they_begin() {
        assert_eq!(first_breach([4.0; 20]), Some(7));
        assert_eq!(first_breach([1.0; 5000].into_iter().chain([4.0; 20])), Some(5007));
    }

    #[test]
    fn an_honest_ports_rare_bad_rows_do_not_add_up() {
        assert_eq!(first_breach([1.5, 1.2, 1.6, 1.4, 5.0, 1.0, 1.1, 1.3, 1.2, 1.0].repeat(1000)), None);
    }
}
