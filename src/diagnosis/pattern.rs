//! The shape of an error: where it sits, and whether it is a simple map of the reference.

use std::collections::HashMap;

use crate::judge::Assessment;
use crate::plan::Holds;
use crate::tensor::Tensor;

/// A map explains an error when it leaves less than this share of it.
const EXPLAINED: f64 = 0.01;
/// The error sits in some places when they hold this share of it.
const CONCENTRATED: f64 = 0.999;
/// Larger tensors are not searched for patterns, which keeps `compare`'s memory flat.
const LARGEST: usize = 1 << 25;

fn ranges(indexes: &[usize]) -> String {
    let runs: Vec<&[usize]> = indexes.chunk_by(|a, b| a + 1 == *b).collect();
    let text = |run: &&[usize]| {
        if run.len() == 1 { run[0].to_string() } else { format!("{}-{}", run[0], run[run.len() - 1]) }
    };
    let more = if runs.len() > 6 { ", ..." } else { "" };
    format!("{}{more}", runs.iter().take(6).map(text).collect::<Vec<_>>().join(", "))
}

/// Names the few of `count` groups that hold the error, if only some do.
fn concentration(kind: &str, count: usize, errors: impl Iterator<Item = (usize, f64)>) -> Option<String> {
    let mut shares = vec![0.0; count];
    errors.for_each(|(group, error)| shares[group.min(count - 1)] += error);
    let total: f64 = shares.iter().sum();
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
    let (mut held, mut holding) = (0.0, Vec::new());
    for group in order {
        if held >= CONCENTRATED * total {
            break;
        }
        held += shares[group];
        holding.push(group);
    }
    holding.sort_unstable();
    (total > 0.0 && holding.len() * 4 <= count * 3)
        .then(|| format!("The error is in {} of {count} {kind}: {}.", holding.len(), ranges(&holding)))
}

fn squared_errors(actual: &[f64], truth: &[f64]) -> Vec<f64> {
    actual.iter().zip(truth).map(|(a, t)| if a == t { 0.0 } else { (a - t).powi(2) }).collect()
}

pub fn heads(assessment: &Assessment, truth: &Tensor, heads: usize) -> Option<String> {
    if !assessment.fits {
        return None;
    }
    let (errors, width) = (squared_errors(&assessment.actual.to_f64(), &truth.to_f64()), truth.width());
    concentration(
        "heads",
        heads,
        errors.into_iter().enumerate().map(|(at, error)| (at % width * heads / width, error)),
    )
}

/// `plans` are the request's passed integer stages, which say where its windows and pictures are.
pub fn describe(assessment: &Assessment, truth: &Tensor, plans: &HashMap<Holds, Tensor>) -> Vec<String> {
    if !assessment.fits || truth.len() > LARGEST || truth.len() == 0 {
        return Vec::new();
    }
    let (actual, reference, width) = (assessment.actual.to_f64(), truth.to_f64(), truth.width());
    let (rows, errors) = (truth.len() / width, squared_errors(&actual, &reference));
    let broken: Vec<usize> = (0..rows)
        .filter(|row| errors[row * width..][..width].iter().any(|error| !error.is_finite()))
        .collect();
    if let Some(first) = errors.iter().position(|error| !error.is_finite()) {
        let what = if actual[first].is_nan() || reference[first].is_nan() { "NaN" } else { "overflow" };
        return vec![format!(
            "The first {what} is at {:?}. {} of {rows} rows hold one: {}.",
            truth.coordinates(first),
            broken.len(),
            ranges(&broken)
        )];
    }

    let mut findings = Vec::from_iter(simple_map(&actual, &reference, truth.shape(), errors.iter().sum()));
    let by_row = || errors.chunks(width).map(|row| row.iter().sum::<f64>()).enumerate();
    findings.extend(concentration("rows", rows, by_row()));
    for (plan, kind) in [(Holds::WindowBounds, "windows"), (Holds::FrameBounds, "pictures or frames")] {
        if let Some(bounds) = plans
            .get(&plan)
            .map(Tensor::to_indexes)
            .filter(|bounds| bounds.len() > 2 && bounds.last() == Some(&rows))
        {
            findings.extend(concentration(
                kind,
                bounds.len() - 1,
                by_row().map(|(row, error)| (bounds.partition_point(|&bound| bound <= row) - 1, error)),
            ));
        }
    }
    let kind = if truth.shape().len() > 1 { "channels" } else { "places" };
    findings.extend(concentration(
        kind,
        width,
        errors.iter().enumerate().map(|(at, &error)| (at % width, error)),
    ));
    findings
}

/// The first simple map that turns the reference into the output.
fn simple_map(actual: &[f64], reference: &[f64], shape: &[usize], error: f64) -> Option<String> {
    let (count, width) = (actual.len(), shape.last().copied().unwrap_or(1));
    let rows = count / width;
    let explains = |map: &dyn Fn(usize) -> f64| {
        (0..count).map(|at| (actual[at] - map(at)).powi(2)).sum::<f64>() <= EXPLAINED * error
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();

    let scale = dot(actual, reference) / dot(reference, reference);
    let offset = (0..count).map(|at| actual[at] - reference[at]).sum::<f64>() / count as f64;
    let mut offsets = vec![0.0; width];
    (0..count).for_each(|at| offsets[at % width] += (actual[at] - reference[at]) / rows as f64);
    let height = shape.len().checked_sub(2).map_or(1, |axis| shape[axis]);
    let transposed = |at: usize| {
        at / (height * width) * height * width + at % height * width + at % (height * width) / height
    };

    if count < 4 {
        None
    } else if explains(&|at| scale * reference[at]) {
        Some(format!("The output is the reference times {scale:.6}."))
    } else if explains(&|at| reference[at] + offset) {
        Some(format!("The output is the reference plus {offset:.4e}."))
    } else if rows > 3 && explains(&|at| reference[at] + offsets[at % width]) {
        Some(
            "The output is the reference plus one offset for each channel, as a missing or extra bias gives."
                .into(),
        )
    } else if explains(&|at| reference[transposed(at)]) {
        Some("The output is the reference with its last two axes transposed.".into())
    } else if let Some(order) =
        matching_order(rows, width, |row, at| (actual[row * width + at], reference[row * width + at]))
            .filter(|order| explains(&|at| reference[order[at / width] * width + at % width]))
    {
        Some(format!("The output is the reference with its rows permuted: {}.", moved(&order)))
    } else {
        let order = matching_order(width, rows, |column, at| {
            (actual[at * width + column], reference[at * width + column])
        })?;
        explains(&|at| reference[at - at % width + order[at % width]])
            .then(|| format!("The output is the reference with its channels permuted: {}.", moved(&order)))
    }
}

fn moved(order: &[usize]) -> String {
    let first = (0..order.len()).find(|&at| order[at] != at).unwrap_or(0);
    let count = (0..order.len()).filter(|&at| order[at] != at).count();
    format!("{count} of {} have moved, and {first} holds the reference's {}", order.len(), order[first])
}

/// Pairs up the lines of two matrices by sorting a projection of each.
fn matching_order(
    lines: usize,
    length: usize,
    pair: impl Fn(usize, usize) -> (f64, f64),
) -> Option<Vec<usize>> {
    let sorted = |side: fn((f64, f64)) -> f64| {
        let keys: Vec<f64> = (0..lines)
            .map(|line| (0..length).map(|at| side(pair(line, at)) * (at as f64 + 1.0).sin()).sum())
            .collect();
        let mut order: Vec<usize> = (0..lines).collect();
        order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
        order
    };
    let mut order = vec![0; lines];
    sorted(|pair| pair.0).into_iter().zip(sorted(|pair| pair.1)).for_each(|(own, other)| order[own] = other);
    (lines > 1).then_some(order)
}
