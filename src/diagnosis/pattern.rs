//! The shape of an error: where it sits, and whether it is a simple map of the reference.
//!
//! A pattern is stated only if what it leaves of the error would pass. It describes the tensors and
//! guesses no cause, so it holds whichever cause is confirmed.

use std::collections::HashMap;

use crate::judge::Assessment;
use crate::plan::{Holds, Scale, Statistic};
use crate::tensor::Tensor;

/// A map must also leave less than this share of the error, or a faint fault would fit any.
const LEFT_BY_A_MAP: f64 = 0.01;
/// The places that are named leave less than this share of it.
const LEFT_BY_PLACES: f64 = 0.001;
/// Larger tensors are not searched for patterns, which keeps `compare`'s memory flat.
const LARGEST: usize = 1 << 25;
const NAMED_RANGES: usize = 12;

/// What a map makes of the reference for one element: `gain * reference[source] + offset`.
#[derive(Clone, Copy)]
struct Mapped {
    source: usize,
    gain: f64,
    offset: f64,
}

impl Mapped {
    fn from_place(source: usize) -> Self {
        Self { source, gain: 1.0, offset: 0.0 }
    }
}

struct Comparison<'a> {
    assessment: &'a Assessment,
    scale: Scale,
    actual: Vec<f64>,
    reference: Vec<f64>,
    /// The sum of [`Self::excess`] that a passing stage may have.
    allowed: f64,
}

/// Follows "5 of 24 rows".
fn ranges(indexes: &[usize]) -> String {
    let runs: Vec<&[usize]> = indexes.chunk_by(|a, b| a + 1 == *b).collect();
    if runs.len() > NAMED_RANGES {
        return format!(", between {} and {}", indexes[0], indexes[indexes.len() - 1]);
    }
    let text = |run: &&[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    format!(": {}", runs.iter().map(text).collect::<Vec<_>>().join(", "))
}

impl<'a> Comparison<'a> {
    fn new(assessment: &'a Assessment, truth: &Tensor) -> Option<Self> {
        // A stage can fail by another rule while its error against the truth is only noise.
        let is_within = |statistic: &Statistic| statistic.ratio.0 <= statistic.limit;
        let is_noise = assessment.rows.is_some() && assessment.report.statistics.iter().all(is_within);
        if is_noise || !assessment.fits || truth.len() > LARGEST || truth.len() == 0 {
            return None;
        }
        let limit = assessment.report.statistics.first().map_or(0.0, |whole| whole.limit);
        Some(Self {
            assessment,
            scale: assessment.scale(),
            actual: assessment.actual.to_f64(),
            reference: truth.to_f64(),
            allowed: limit.powi(2) * truth.len() as f64,
        })
    }

    fn gap(&self, at: usize, mapped: Mapped) -> f64 {
        let value = mapped.gain * self.reference[mapped.source] + mapped.offset;
        if self.actual[at] == value { 0.0 } else { (self.actual[at] - value).abs() }
    }

    /// What an element counts against a map: its squared error in floors, or else 1 if it would fail.
    /// `slack` is allowed on top.
    fn excess(&self, at: usize, mapped: Mapped, slack: f64) -> f64 {
        let unit = self.assessment.unit_of_error(mapped.source, self.reference[mapped.source]);
        let (gap, unit) = (self.gap(at, mapped), unit * mapped.gain.abs().max(1.0) + slack);
        match self.scale {
            _ if gap == 0.0 => 0.0,
            Scale::Floor => (gap / unit).powi(2),
            Scale::Tolerance | Scale::Exact => f64::from(gap > unit),
        }
    }

    fn excesses(&self) -> Vec<f64> {
        (0..self.actual.len()).map(|at| self.excess(at, Mapped::from_place(at), 0.0)).collect()
    }

    fn is_explained_by(&self, map: impl Fn(usize) -> Mapped) -> bool {
        // The port rounds what the map gives, and a fitted number is not exact either.
        let dtype = self.assessment.actual.dtype();
        let rounding = if dtype.is_float() { dtype.unit_roundoff().max(1e-12) } else { 1e-12 };
        let (mut error, mut left, mut excess) = (0.0, 0.0, 0.0);
        for at in 0..self.actual.len() {
            error += self.gap(at, Mapped::from_place(at)).powi(2);
            left += self.gap(at, map(at)).powi(2);
            excess += self.excess(at, map(at), rounding * self.actual[at].abs());
        }
        error > 0.0 && left <= LEFT_BY_A_MAP * error && excess <= self.allowed
    }

    /// Names the few of `count` groups that hold the error, if the others would pass without them.
    fn concentration(
        &self,
        kind: &str,
        count: usize,
        excesses: impl Iterator<Item = (usize, f64)>,
    ) -> Option<String> {
        let mut shares = vec![0.0; count];
        excesses.for_each(|(group, excess)| shares[group.min(count - 1)] += excess);
        let mut holding: Vec<usize> = (0..count).collect();
        holding.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
        let negligible = self.allowed.min(LEFT_BY_PLACES * shares.iter().sum::<f64>());
        let mut left = 0.0;
        while let Some(group) = holding.pop_if(|group| left + shares[*group] <= negligible) {
            left += shares[group];
        }
        holding.sort_unstable();
        (!holding.is_empty() && holding.len() * 4 <= count * 3)
            .then(|| format!("The error is in {} of {count} {kind}{}.", holding.len(), ranges(&holding)))
    }

    fn first_not_finite(&self, truth: &Tensor) -> Option<String> {
        let is_broken = |at: usize| !self.gap(at, Mapped::from_place(at)).is_finite();
        let first = (0..truth.len()).find(|&at| is_broken(at))?;
        let (width, rows) = (truth.width(), truth.len() / truth.width());
        let broken: Vec<usize> =
            (0..rows).filter(|row| (row * width..(row + 1) * width).any(is_broken)).collect();
        let is_nan = self.actual[first].is_nan() || self.reference[first].is_nan();
        Some(format!(
            "The first {} is at {:?}. {} of {rows} rows hold one{}.",
            if is_nan { "NaN" } else { "overflow" },
            truth.coordinates(first),
            broken.len(),
            ranges(&broken)
        ))
    }

    /// The first simple map that turns the reference into the output. It follows "the reference".
    fn simple_map(&self, shape: &[usize], excesses: &[f64]) -> Option<String> {
        let (actual, reference) = (&self.actual, &self.reference);
        let (count, width) = (actual.len(), shape.last().copied().unwrap_or(1));
        let rows = count / width;
        if count < 4 {
            return None;
        }
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let gain = dot(actual, reference) / dot(reference, reference);
        if self.is_explained_by(|at| Mapped { gain, ..Mapped::from_place(at) }) {
            return Some(format!("times {gain:.6}"));
        }

        let mut offsets = vec![0.0; width];
        (0..count).for_each(|at| offsets[at % width] += (actual[at] - reference[at]) / rows as f64);
        let offset = offsets.iter().sum::<f64>() / width as f64;
        if self.is_explained_by(|at| Mapped { offset, ..Mapped::from_place(at) }) {
            return Some(format!("plus {offset:.4e}"));
        }
        if rows > 3
            && self.is_explained_by(|at| Mapped { offset: offsets[at % width], ..Mapped::from_place(at) })
        {
            return Some("plus one offset for each channel".into());
        }

        let height = shape.len().checked_sub(2).map_or(1, |axis| shape[axis]);
        let area = height * width;
        let transposed = |at: usize| at / area * area + at % height * width + at % area / height;
        if self.is_explained_by(|at| Mapped::from_place(transposed(at))) {
            return Some("with its last two axes transposed".into());
        }

        let by_row = self.matching_order(rows, excesses, |row, at| row * width + at);
        if self.is_explained_by(|at| Mapped::from_place(by_row[at / width] * width + at % width)) {
            return Some(format!("with its rows permuted: {}", moved(&by_row)));
        }
        let by_channel = self.matching_order(width, excesses, |channel, at| at * width + channel);
        self.is_explained_by(|at| Mapped::from_place(at - at % width + by_channel[at % width]))
            .then(|| format!("with its channels permuted: {}", moved(&by_channel)))
    }

    /// For each line of the output, the reference's line that it may be. Only lines that are wrong
    /// where they stand can have moved; those are paired by sorting a projection of each.
    fn matching_order(
        &self,
        lines: usize,
        excesses: &[f64],
        place: impl Fn(usize, usize) -> usize,
    ) -> Vec<usize> {
        let length = excesses.len() / lines;
        let excess_of = |line: usize| (0..length).map(|at| excesses[place(line, at)]).sum::<f64>();
        let wrong: Vec<usize> =
            (0..lines).filter(|&line| excess_of(line) > self.allowed / lines as f64).collect();
        let weights: Vec<f64> = (1..=length).map(|at| (at as f64).sin()).collect();
        let sorted = |values: &[f64]| {
            let key = |line: usize| (0..length).map(|at| values[place(line, at)] * weights[at]).sum::<f64>();
            let mut keyed: Vec<(f64, usize)> = wrong.iter().map(|&line| (key(line), line)).collect();
            keyed.sort_by(|a, b| a.0.total_cmp(&b.0));
            keyed.into_iter().map(|(_, line)| line)
        };
        let mut order: Vec<usize> = (0..lines).collect();
        sorted(&self.actual).zip(sorted(&self.reference)).for_each(|(own, other)| order[own] = other);
        order
    }
}

fn moved(order: &[usize]) -> String {
    let first = (0..order.len()).find(|&at| order[at] != at).unwrap_or(0);
    let count = (0..order.len()).filter(|&at| order[at] != at).count();
    format!("{count} of {} have moved, and {first} holds the reference's {}", order.len(), order[first])
}

pub fn heads(assessment: &Assessment, truth: &Tensor, heads: usize) -> Option<String> {
    let (comparison, width) = (Comparison::new(assessment, truth)?, truth.width());
    let by_head = comparison.excesses().into_iter().enumerate();
    comparison.concentration("heads", heads, by_head.map(|(at, excess)| (at % width * heads / width, excess)))
}

/// `plans` are the request's passed integer stages, which say where its windows and pictures are.
pub fn describe(assessment: &Assessment, truth: &Tensor, plans: &HashMap<Holds, Tensor>) -> Vec<String> {
    let Some(comparison) = Comparison::new(assessment, truth) else { return Vec::new() };
    if let Some(finding) = comparison.first_not_finite(truth) {
        return vec![finding];
    }
    let (excesses, width, rows) = (comparison.excesses(), truth.width(), truth.len() / truth.width());
    let map = comparison.simple_map(truth.shape(), &excesses);
    let mut findings = Vec::from_iter(map.map(|map| format!("The output is the reference {map}.")));

    let by_row = || excesses.chunks(width).map(|row| row.iter().sum::<f64>()).enumerate();
    findings.extend(comparison.concentration("rows", rows, by_row()));
    for (plan, kind) in [(Holds::WindowBounds, "windows"), (Holds::FrameBounds, "pictures or frames")] {
        let bounds = plans.get(&plan).map(Tensor::to_indexes).unwrap_or_default();
        if bounds.len() > 2 && bounds.last() == Some(&rows) {
            let group_of = |row: usize| bounds.partition_point(|&bound| bound <= row) - 1;
            let by_group = by_row().map(|(row, excess)| (group_of(row), excess));
            findings.extend(comparison.concentration(kind, bounds.len() - 1, by_group));
        }
    }
    let kind = if truth.shape().len() > 1 { "channels" } else { "places" };
    let by_channel = excesses.iter().enumerate().map(|(at, &excess)| (at % width, excess));
    findings.extend(comparison.concentration(kind, width, by_channel));
    findings
}
