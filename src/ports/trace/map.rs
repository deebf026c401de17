//! The map file, which adapts a dump's names and layouts to the model's.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;

use super::Dtypes;
use crate::error::{Error, Result, refuse};
use crate::files::text::{self, wildcard_matches};
use crate::formats::check_rank;
use crate::tensor::Tensor;

const SCHEMA: u32 = 1;

type Rules<T> = BTreeMap<String, T>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Map {
    schema: Option<u64>,
    /// Tensors whose first axis counts layers. Each layer is then named `NAME.N`.
    unstack: Vec<String>,
    /// The ids that a dump lacks.
    given: Rules<Vec<Vec<i64>>>,
    ignore: Vec<String>,
    /// Inputs that need not be what transformers would derive.
    trust: Vec<String>,
    rename: Rules<String>,
    reshape: Rules<Vec<i64>>,
    permute: Rules<Vec<usize>>,
    /// A shape to take after `permute`.
    merge: Rules<Vec<i64>>,
    slice: Rules<Vec<String>>,
    /// How many channels, from the first, hold rotated pairs side by side.
    pairs: Rules<usize>,
    rows: Rules<Rows>,
    dtype: Rules<String>,
    #[serde(skip)]
    pub dtypes: Dtypes,
}

/// Which tokens a tensor holds.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Rows {
    All,
    Last,
}

/// A name without its `step.N.`.
pub fn without_step(name: &str) -> &str {
    let numbered = name.strip_prefix("step.").and_then(|rest| rest.split_once('.'));
    numbered.filter(|(number, _)| number.parse::<u32>().is_ok()).map_or(name, |(_, rest)| rest)
}

/// The more of a pattern is spelled out, the earlier it is tried.
pub(super) fn specificity(pattern: &str) -> usize {
    pattern.chars().filter(|&c| c != '*').count()
}

/// What each `*` stood for, and the `step.N.` that the pattern left out.
fn matches<'n>(pattern: &str, name: &'n str) -> Option<(Vec<String>, &'n str)> {
    // Editors differ in how they store an accent.
    let composed = |text: &str| text.nfc().collect::<String>();
    let (pattern, bare) = (composed(pattern.trim()), without_step(name));
    let in_any_step = wildcard_matches(&pattern, &composed(bare))
        .map(|captures| (captures, &name[..name.len() - bare.len()]));
    in_any_step.or_else(|| wildcard_matches(&pattern, &composed(name)).map(|captures| (captures, "")))
}

fn most_specific<'m, T>(rules: &'m Rules<T>, name: &str) -> Option<(&'m String, &'m T)> {
    let matching = rules.iter().filter(|(pattern, _)| matches(pattern, name).is_some());
    matching.max_by_key(|(pattern, _)| specificity(pattern))
}

impl Map {
    pub fn parse(source: &str) -> Result<Self> {
        let mut map: Self = text::parse_toml(source)?;
        text::check_schema(map.schema.or(Some(1)), SCHEMA)?;
        if let Some((from, to)) =
            map.rename.iter().find(|(from, to)| to.matches('*').count() > from.matches('*').count())
        {
            refuse!("[rename] `{to}` has more `*` than `{from}`. Each takes what one of those stood for.");
        }
        map.dtypes = Dtypes::parse(&map.dtype)?;
        Ok(map)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?).map_err(|error| error.about(path.display()))
    }

    pub fn ignores(&self, name: &str) -> bool {
        self.ignore.iter().any(|pattern| matches(pattern, name).is_some())
    }

    pub fn trusts(&self, name: &str) -> bool {
        self.trust.iter().any(|pattern| matches(pattern, name).is_some())
    }

    pub fn has_last_rows(&self, name: &str) -> bool {
        most_specific(&self.rows, name).is_some_and(|(_, rows)| *rows == Rows::Last)
    }

    pub fn states_dtype(&self, name: &str) -> bool {
        self.dtypes.modules.iter().any(|(pattern, _)| {
            matches(pattern, name).is_some() || matches(&format!("{pattern}.*"), name).is_some()
        })
    }

    fn unstacked(&self, (name, tensor): (String, Tensor)) -> Vec<(String, Tensor)> {
        match tensor.shape() {
            [layers, rest @ ..] if self.unstack.iter().any(|pattern| matches(pattern, &name).is_some()) => (0
                ..*layers)
                .map(|at| (format!("{name}.{at}"), tensor.slice(0, at..at + 1).reshape(rest)))
                .collect(),
            _ => vec![(name, tensor)],
        }
    }

    fn given_tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let tensor = |(name, rows): (&String, &Vec<Vec<i64>>)| {
            let width = rows.first().map_or(0, Vec::len);
            if !without_step(name).starts_with("input.") || rows.iter().any(|row| row.len() != width) {
                refuse!("[given] `{name}` must be an `input.*` name, with rows of equal length.");
            }
            Ok((name.clone(), Tensor::new(&[rows.len(), width], rows.concat())))
        };
        self.given.iter().map(tensor).collect()
    }

    /// Unstacks, ignores and renames by the dump's names; then reshapes, permutes, merges, slices and parts pairs by the new ones.
    pub fn apply(
        &self,
        tensors: Vec<(String, Tensor)>,
        notes: &mut Vec<String>,
    ) -> Result<Vec<(String, Tensor)>> {
        let (mut adapted, mut used, mut names) = (Vec::new(), HashSet::new(), HashSet::new());
        fn rule<'m, T>(
            rules: &'m Rules<T>,
            name: &str,
            used: &mut HashSet<&'m String>,
        ) -> Option<(&'m String, &'m T)> {
            let found = most_specific(rules, name);
            used.extend(found.map(|(pattern, _)| pattern));
            found
        }
        let unstacked = tensors.into_iter().flat_map(|tensor| self.unstacked(tensor));
        let tensors: Vec<_> = unstacked.chain(self.given_tensors()?).collect();
        let total = tensors.len();
        for (mut name, mut tensor) in tensors {
            if let Some(pattern) = self.ignore.iter().find(|pattern| matches(pattern, &name).is_some()) {
                used.insert(pattern);
                continue;
            }
            if let Some((pattern, to)) = rule(&self.rename, &name, &mut used) {
                let (captures, step) = matches(pattern, &name).unwrap_or_default();
                let fillers = captures.iter().map(String::as_str).take(to.matches('*').count()).chain([""]);
                name = to
                    .trim()
                    .split('*')
                    .zip(fillers)
                    .fold(step.to_owned(), |name, (literal, filler)| name + literal + filler);
            }
            let (reshape, permute, slice) = (
                rule(&self.reshape, &name, &mut used),
                rule(&self.permute, &name, &mut used),
                rule(&self.slice, &name, &mut used),
            );
            let misfit = |table: &str, tensor: &Tensor| {
                Error::Input(format!(
                    "the map's [{table}] does not fit `{name}`, whose shape is {:?} by then. Mend that rule.",
                    tensor.shape()
                ))
            };
            if let Some((_, shape)) = reshape {
                check_rank(shape.len())?;
                tensor = tensor
                    .reshape(&resolve_shape(shape, tensor.len()).ok_or_else(|| misfit("reshape", &tensor))?);
            }
            if let Some((_, axes)) = permute {
                let is_order =
                    axes.len() == tensor.shape().len() && (0..axes.len()).all(|axis| axes.contains(&axis));
                tensor = is_order.then(|| tensor.permute(axes)).ok_or_else(|| misfit("permute", &tensor))?;
            }
            if let Some((_, shape)) = rule(&self.merge, &name, &mut used) {
                check_rank(shape.len())?;
                tensor = tensor
                    .reshape(&resolve_shape(shape, tensor.len()).ok_or_else(|| misfit("merge", &tensor))?);
            }
            for (axis, bounds) in slice.iter().flat_map(|(_, bounds)| bounds.iter().enumerate()) {
                let range = tensor.shape().get(axis).and_then(|&length| resolve_range(bounds, length));
                tensor = tensor.slice(axis, range.ok_or_else(|| misfit("slice", &tensor))?);
            }
            if let Some((_, &rotated)) = rule(&self.pairs, &name, &mut used) {
                tensor = as_halves(&tensor, rotated).ok_or_else(|| misfit("pairs", &tensor))?;
            }
            rule(&self.rows, &name, &mut used);
            used.extend(self.trust.iter().filter(|pattern| matches(pattern, &name).is_some()));
            if !names.insert(name.clone()) {
                refuse!("the map gives two tensors the name `{name}`. Rename or ignore one.");
            }
            adapted.push((name, tensor));
        }
        notes.extend(
            (adapted.len() < total)
                .then(|| format!("the map ignores {} of the {total} tensors", total - adapted.len())),
        );
        let patterns = self
            .ignore
            .iter()
            .chain(self.rename.keys())
            .chain(self.reshape.keys())
            .chain(self.permute.keys())
            .chain(self.merge.keys())
            .chain(self.slice.keys())
            .chain(self.pairs.keys())
            .chain(self.rows.keys())
            .chain(&self.trust);
        notes.extend(
            patterns
                .filter(|pattern| !used.contains(pattern))
                .map(|pattern| format!("the map's `{pattern}` matches no tensor")),
        );
        Ok(adapted)
    }
}

/// Moves the first `rotated` channels from adjacent pairs to transformers' two halves.
fn as_halves(tensor: &Tensor, rotated: usize) -> Option<Tensor> {
    let width = tensor.width();
    if rotated == 0 || rotated % 2 == 1 || rotated > width || tensor.len() == 0 {
        return None;
    }
    let order: Vec<usize> =
        (0..rotated).step_by(2).chain((1..rotated).step_by(2)).chain(rotated..width).collect();
    let channels = tensor.reshape(&[tensor.len() / width, width]).permute(&[1, 0]);
    Some(channels.take(&order).permute(&[1, 0]).reshape(tensor.shape()))
}

/// One length may be -1, for whatever is left.
fn resolve_shape(shape: &[i64], elements: usize) -> Option<Vec<usize>> {
    let known = shape
        .iter()
        .filter(|&&dim| dim != -1)
        .try_fold(1_usize, |product, &dim| product.checked_mul(usize::try_from(dim).ok()?))?;
    let rest = elements.checked_div(known)?;
    let resolved: Vec<usize> = shape.iter().map(|&dim| usize::try_from(dim).unwrap_or(rest)).collect();
    (shape.iter().filter(|&&dim| dim == -1).count() <= 1 && resolved.iter().product::<usize>() == elements)
        .then_some(resolved)
}

/// `START:END` as Python reads it, but not past the end and not empty.
fn resolve_range(bounds: &str, length: usize) -> Option<Range<usize>> {
    let bound = |text: &str, default: usize| match text.trim() {
        "" => Some(default),
        number => number.parse::<isize>().ok().and_then(|number| {
            if number < 0 { length.checked_add_signed(number) } else { Some(number.unsigned_abs()) }
        }),
    };
    let (start, end) = bounds.split_once(':')?;
    Some(bound(start, 0)?..bound(end, length)?).filter(|range| !range.is_empty() && range.end <= length)
}
