//! The verdict on one stage.

use super::contract::CONTRACT;
use super::element;
use super::metrics::Difference;
use super::noise::{RowErrors, Scores};
use crate::plan::Tolerance;
use crate::plan::{Breach, GateMisses, Num, StageReport, Statistic, Status};
use crate::plan::{Expected, Holds, Noise, Role};
use crate::tensor::{DType, Tensor};

/// A fixed tolerance on the total error.
#[derive(Clone, Copy, Debug)]
pub struct FixedLimit {
    pub tolerance: Tolerance,
    /// Otherwise its misses are only counted.
    pub enforced: bool,
}

pub struct Assessment {
    pub report: StageReport,
    /// Its `case` and `stage` are left for the caller to fill.
    pub breach: Option<Breach>,
    /// The port's tensor as it was judged: in the reference's shape, with padding rows zeroed.
    pub actual: Tensor,
    pub rows: Option<RowErrors>,
    /// Whether the shapes agree, so that the reference can go on from the port's tensor.
    pub fits: bool,
    /// Whether the breach is of the stage's own error, and not only of a fixed gate.
    pub is_own: bool,
}

/// A stage starts as not run, and only a comparison that it has met makes it pass.
pub fn assess(actual: &Tensor, expected: &Expected, gate: Option<FixedLimit>) -> Assessment {
    let (report, fits) =
        (StageReport::not_run(&expected.stage), actual.unbatched_shape() == expected.truth.unbatched_shape());
    let mut assessment =
        Assessment { report, breach: None, actual: actual.clone(), rows: None, fits, is_own: true };
    if !fits {
        assessment.fail(Breach::new(shape_message(actual, &expected.truth)));
        return assessment;
    }
    assessment.actual =
        without_padding(&actual.reshape(expected.truth.shape()), expected.masked_rows.as_ref());
    if expected.truth.len() == 0 {
        (assessment.report.status, assessment.report.reason) =
            (Status::Pass, Some("it is empty on both sides".into()));
    } else if expected.masked_rows.as_ref().is_some_and(|rows| !rows.bytes().contains(&0)) {
        assessment.report.skip("the attention mask marks every one of its rows as padding");
    } else if expected.is_exact || !expected.truth.dtype().is_float() {
        assessment.exactly(expected);
    } else {
        assessment.against_noise(expected);
        assessment.in_steps(expected);
        assessment.in_total(expected, gate.or_else(|| default_limit(actual, expected)));
    }
    assessment
}

/// Where nothing is known of the noise, a fixed tolerance must judge.
fn default_limit(actual: &Tensor, expected: &Expected) -> Option<FixedLimit> {
    matches!(expected.noise, Noise::Unknown).then(|| {
        let dtype = expected.truth.dtype().coarser(actual.dtype());
        FixedLimit { tolerance: CONTRACT.fixed_tolerance(dtype, &expected.truth), enforced: true }
    })
}

fn rounded(number: f64) -> f64 {
    format!("{number:.5e}").parse().unwrap_or(number)
}

fn without_padding(tensor: &Tensor, masked_rows: Option<&Tensor>) -> Tensor {
    let Some(masked) = masked_rows else { return tensor.clone() };
    let mut bytes = tensor.bytes().to_vec();
    let rows = bytes.chunks_mut(tensor.width() * tensor.dtype().size());
    rows.zip(masked.bytes()).filter(|(_, flag)| **flag != 0).for_each(|(row, _)| row.fill(0));
    Tensor::from_bytes(tensor.dtype(), tensor.shape(), bytes).expect("the bytes are the tensor's own")
}

/// The orders of up to five axes.
fn axis_orders(rank: usize) -> Vec<Vec<usize>> {
    let extend = |orders: Vec<Vec<usize>>, _| {
        let longer = |order: Vec<usize>| {
            (0..rank)
                .filter(|axis| !order.contains(axis))
                .map(|axis| [&order[..], &[axis]].concat())
                .collect::<Vec<_>>()
        };
        orders.into_iter().flat_map(longer).collect()
    };
    if rank > 5 { Vec::new() } else { (0..rank).fold(vec![Vec::new()], extend) }
}

fn shape_message(actual: &Tensor, truth: &Tensor) -> String {
    let message = format!("has shape {:?}, and the reference {:?}.", actual.shape(), truth.shape());
    if actual.len() != truth.len() {
        return message;
    }
    let turned = axis_orders(actual.shape().len()).into_iter().filter_map(|order| {
        let tensor = actual.permute(&order);
        (tensor.unbatched_shape() == truth.unbatched_shape())
            .then(|| (Difference::of(&tensor, truth, Tolerance::EXACT).relative(), order))
    });
    match turned.min_by(|a, b| a.0.abs().total_cmp(&b.0.abs())) {
        Some((error, order)) => {
            format!("{message} The transpose {order:?} fits the shape, with a relative error of {error:.1e}.")
        }
        None => format!("{message} The element counts are equal, so a reshape may be all that is missing."),
    }
}

impl Assessment {
    pub fn fail(&mut self, breach: Breach) {
        self.report.status = Status::Fail;
        self.report.reason = Some(breach.message.clone());
        self.breach = Some(breach);
    }

    fn fail_at(
        &mut self,
        problem: String,
        reference: &Tensor,
        first: usize,
        mismatches: usize,
        max_absolute: f64,
    ) {
        self.fail(Breach {
            flat_index: Some(first),
            coordinates: reference.coordinates(first),
            actual: Some(Num(self.actual.at(first))),
            reference: Some(Num(reference.at(first))),
            exact: super::detail::digits::of_pair([&self.actual, reference], first),
            max_absolute: Some(Num(max_absolute)),
            mismatches: Some(mismatches),
            elements: Some(reference.len()),
            ..Breach::new(problem)
        });
    }

    /// No element stands out, so the one with the largest error is shown.
    pub fn fail_below_floor(&mut self, problem: String, truth: &Tensor) {
        let gaps: Vec<f64> = self
            .actual
            .to_f64()
            .iter()
            .zip(truth.to_f64().iter())
            .map(|(own, other)| (own - other).abs())
            .collect();
        let worst = (0..gaps.len()).max_by(|&a, &b| gaps[a].total_cmp(&gaps[b])).unwrap_or(0);
        let rows = self.rows.as_ref();
        let floor =
            |at: usize| rows.map_or(0.0, |rows| (rows.floors[at / rows.width] / rows.width as f64).sqrt());
        let mismatches = (0..gaps.len()).filter(|&at| gaps[at] > floor(at)).count();
        self.fail_at(problem, truth, worst, mismatches, gaps[worst]);
    }

    fn exactly(&mut self, expected: &Expected) {
        let (actual, truth) = (&self.actual, &expected.truth);
        let mut difference = Difference::of(actual, truth, Tolerance::EXACT);
        // f64 cannot tell neighbouring integers apart above 2^53.
        if difference.reference_energy >= 2_f64.powi(106) && !actual.dtype().is_float() {
            let unequal = || (0..truth.len()).filter(|&at| actual.integer_at(at) != truth.integer_at(at));
            (difference.misses, difference.first_miss) = (unequal().count(), unequal().next());
            let gaps = unequal().map(|at| actual.integer_at(at).abs_diff(truth.integer_at(at)));
            difference.max_absolute = gaps.max().unwrap_or(0) as f64;
        }
        let error = Some(Num(difference.relative()));
        (self.report.own_error, self.report.noise_floor, self.report.total_error) =
            (error, Some(Num(0.0)), error);
        if let Some(first) = difference.first_miss {
            let problem = format!(
                "must equal the reference, and differs in {} of {} elements.",
                difference.misses,
                truth.len()
            );
            self.fail_at(problem, truth, first, difference.misses, difference.max_absolute);
        } else {
            self.report.status = Status::Pass;
        }
    }

    /// Says where the first value that is not finite is, and on which side.
    fn fail_not_finite(&mut self, reference: &Tensor, difference: &Difference) {
        let first = difference.first_not_finite.unwrap_or(0);
        let word = |value: f64| if value.is_nan() { "NaN" } else { "an infinity" };
        let what = match (self.actual.at(first), reference.at(first)) {
            (own, other) if own.is_nan() && other.is_nan() => {
                "has NaN where the reference has NaN too, which proves nothing".to_owned()
            }
            (own, other) if own.is_finite() => format!("is finite where the reference has {}", word(other)),
            (own, _) => format!("has {} where the reference does not", word(own)),
        };
        self.fail_at(
            format!("{what} ({} such elements).", difference.not_finite),
            reference,
            first,
            difference.not_finite,
            f64::INFINITY,
        );
    }

    fn against_noise(&mut self, expected: &Expected) {
        let truth = &expected.truth;
        let dtype = expected.dtype.unwrap_or(DType::F32);
        let Some(rows) = RowErrors::measure(&self.actual, expected, dtype) else { return };
        if rows.floors.len() != rows.own.len() {
            return self.report.skip("the golden has no noise floor for some of its rows");
        }
        let scores = rows.scores();
        let report = &mut self.report;
        (report.own_error, report.noise_floor) = (Some(Num(scores.own_error)), Some(Num(scores.noise_floor)));
        report.statistics = scores.statistics.clone();

        if !rows.floors.iter().all(|floor| floor.is_finite()) {
            report.skip("the reference is not finite on the port's input, so there is no noise floor");
        } else if !rows.own.iter().all(|row| row.squared_error.is_finite()) {
            let difference = Difference::of(&self.actual, truth, Tolerance::EXACT);
            self.fail_not_finite(truth, &difference);
        } else if scores.breached().is_some() {
            self.fail_over_floor(truth, &rows, &scores, dtype);
        } else if scores.noise_floor > rows.limits.highest_floor
            && scores.own_error > 0.0
            && !expected.may_cancel
        {
            report.skip(&format!(
                "the reference's own noise ({:.1e}) is too high to judge by",
                scores.noise_floor
            ));
        } else {
            self.by_element(expected, &rows, dtype);
        }
        self.rows = Some(rows);
    }

    /// The last test, for a stage whose rows are within their limits.
    fn by_element(&mut self, expected: &Expected, rows: &RowErrors, dtype: DType) {
        if let Some(limit) = CONTRACT.worst_element(expected, dtype) {
            let element::WorstElement { flat_index, ratio } = element::worst(&self.actual, expected, rows);
            self.report.statistics.push(Statistic { name: "worst element".into(), ratio: Num(ratio), limit });
            if ratio > limit {
                let (truth, place) = (&expected.truth, expected.truth.coordinates(flat_index));
                let problem =
                    format!("is {} its noise floor in the element {place:?}.", Num(ratio).multiple());
                let gap = (self.actual.at(flat_index) - truth.at(flat_index)).abs();
                let beyond = Tolerance { atol: gap * limit / ratio, rtol: 0.0 };
                let difference = Difference::of(&self.actual, truth, beyond);
                return self.fail_at(problem, truth, flat_index, difference.misses, difference.max_absolute);
            }
        }
        self.report.status = Status::Pass;
    }

    fn fail_over_floor(&mut self, truth: &Tensor, rows: &RowErrors, scores: &Scores, dtype: DType) {
        // An element is bad when no honest row would hold it. A faint fault may have none, and
        // then those above their row's floor stand in.
        let (actual, reference) = (self.actual.to_f64(), truth.to_f64());
        let gap =
            |at: usize| if actual[at] == reference[at] { 0.0 } else { (actual[at] - reference[at]).abs() };
        let floor = |at: usize| (rows.floors[at / rows.width] / rows.width as f64).sqrt();
        let rounding = |at: usize| CONTRACT.least_noise(dtype, 1, reference[at].powi(2)).sqrt();
        let count = |is_bad: &dyn Fn(usize) -> bool| {
            let mut bad = (0..actual.len()).filter(|&at| is_bad(at));
            bad.next().map(|first| (first, 1 + bad.count()))
        };
        let (first, mismatches) = count(&|at| gap(at) > rows.limits.worst_row * floor(at).max(rounding(at)))
            .or_else(|| count(&|at| gap(at) > floor(at)))
            .or_else(|| count(&|at| gap(at) > 0.0))
            .unwrap_or_default();

        let Some(statistic) = scores.breached() else { return };
        let ratio = statistic.ratio.multiple();
        let problem = match statistic.name.as_str() {
            "whole tensor" => format!("is {ratio} its noise floor."),
            "worst row" => format!(
                "is {ratio} its noise floor in row {}.",
                scores.worst_row * rows.width / truth.width()
            ),
            "bias" => format!("has a bias of {ratio} its noise floor."),
            other => format!("is {ratio} its noise floor in a {other}."),
        };
        self.fail_at(problem, truth, first, mismatches, (0..actual.len()).map(gap).fold(0.0, f64::max));
    }

    /// Whether it has failed, or used up most of some limit.
    pub(super) fn is_near_a_limit(&self) -> bool {
        let is_near = |statistic: &Statistic| statistic.ratio.0 > CONTRACT.near_limit * statistic.limit;
        self.breach.is_some() || self.report.statistics.iter().any(is_near)
    }

    pub(super) fn in_total(&mut self, expected: &Expected, gate: Option<FixedLimit>) {
        let Some(chained) = expected.chained.as_ref().filter(|chained| chained.len() == self.actual.len())
        else {
            return;
        };
        let tolerance = gate.map_or(Tolerance { atol: f64::INFINITY, rtol: 0.0 }, |gate| gate.tolerance);
        let total = Difference::of(&self.actual, chained, tolerance);
        self.report.total_error = Some(Num(total.relative()));
        self.report.cosine = Some(Num(total.cosine()));
        self.report.quantisation_loss = expected
            .unquantised
            .as_ref()
            .map(|original| Num(Difference::of(chained, original, tolerance).relative()));
        if matches!(expected.stage.holds, Holds::Named { role: Role::Head, .. }) {
            let model = expected.unquantised.as_ref().unwrap_or(chained);
            self.report.agreement =
                Some(super::agreement::of(&self.actual, model, expected.masked_rows.as_ref()));
        }
        let Some(gate) = gate else { return };
        let reference_misses =
            expected.chained_truth.as_ref().map(|truth| Difference::of(chained, truth, tolerance).misses);
        let enforced = gate.enforced.then_some(tolerance);
        self.report.gate = Some(GateMisses { misses: total.misses, reference_misses, enforced });

        if gate.enforced && total.misses == 0 && matches!(expected.noise, Noise::Unknown) {
            self.report.status = Status::Pass;
        }
        let Some(first) = total.first_miss.filter(|_| gate.enforced && self.breach.is_none()) else { return };
        self.is_own = false;
        if total.not_finite > 0 {
            return self.fail_not_finite(chained, &total);
        }
        let mut problem = format!(
            "has {} of {} elements outside atol = {}, rtol = {}.",
            total.misses,
            chained.len(),
            rounded(tolerance.atol),
            tolerance.rtol
        );
        if self.rows.is_some() && self.report.status == Status::Pass {
            problem += " Its own error is within the contract.";
        }
        if let Some(misses @ 1..) = reference_misses {
            problem +=
                &format!(" The reference misses its own truth in {misses}, so this gate cannot be met.");
        }
        self.fail_at(problem, chained, first, total.misses, total.max_absolute);
    }
}
