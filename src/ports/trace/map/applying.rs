//! Applies a map. It unstacks, splits, ignores, renames, joins and sums by the dump's names. Then it
//! reshapes, permutes, merges, slices and parts pairs by the new ones.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::layouts::{as_halves, joined, resolve_range, resolve_shape, summed};
use super::patterns::{Rules, filled, matches, most_specific, specificity, without_step};
use super::{Map, Named};
use crate::error::{Error, Result, refuse};
use crate::formats::check_rank;
use crate::tensor::Tensor;

/// A rule that gives a tensor of the dump a new name, alone or with others.
pub(super) struct Naming<'m> {
    pub from: &'m String,
    pub to: &'m String,
    table: &'static str,
    /// Which of how many parts it is.
    part: (usize, usize),
}

/// The tensors that have the same new name, by their parts.
struct Gathered<'m> {
    name: String,
    table: &'m str,
    parts: Vec<Option<(String, Tensor)>>,
}

pub struct Adapted {
    pub tensors: Named,
    /// What the dump calls the tensors that the map has named anew.
    pub dump_names: BTreeMap<String, String>,
}

/// The patterns that have matched some tensor.
type Used<'m> = HashSet<&'m String>;

fn rule<'m, T>(rules: &'m Rules<T>, name: &str, used: &mut Used<'m>) -> Option<&'m T> {
    let (pattern, rule) = most_specific(rules, name)?;
    used.insert(pattern);
    Some(rule)
}

fn misfit(table: &str, name: &str, tensor: &Tensor) -> Error {
    Error::Input(format!(
        "the map's [{table}] does not fit `{name}`, whose shape is {:?} by then. Mend that rule.",
        tensor.shape()
    ))
}

fn numbered(name: &str, parts: Vec<Tensor>) -> Named {
    parts.into_iter().enumerate().map(|(at, part)| (format!("{name}.{at}"), part)).collect()
}

impl Gathered<'_> {
    /// With the dump's name for it.
    fn whole(self) -> Result<(String, String, Tensor)> {
        let Self { name, table, parts } = self;
        let Some(parts) = parts.into_iter().collect::<Option<Named>>() else {
            refuse!("the dump lacks a tensor that the map's [{table}] lists for `{name}`. Mend that rule.");
        };
        let (names, tensors): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let (whole, joint) = match table {
            "join" => (joined(&tensors), ", "),
            "sum" => (summed(&tensors), " + "),
            _ => (tensors.first().cloned(), ""),
        };
        let whole = whole.ok_or_else(|| misfit(table, &names[0], &tensors[0]))?;
        Ok((name, names.join(joint), whole))
    }
}

impl Map {
    pub(super) fn namings(&self) -> impl Iterator<Item = Naming<'_>> {
        let renames = self.rename.iter().map(|(from, to)| Naming { from, to, table: "rename", part: (0, 1) });
        let combined = [("join", &self.join), ("sum", &self.sum)].into_iter().flat_map(|(table, rules)| {
            rules.iter().flat_map(move |(to, parts)| {
                parts.iter().enumerate().map(move |(at, from)| Naming {
                    from,
                    to,
                    table,
                    part: (at, parts.len()),
                })
            })
        });
        renames.chain(combined)
    }

    fn given_tensors(&self) -> Result<Named> {
        let tensor = |(name, rows): (&String, &Vec<Vec<i64>>)| {
            let width = rows.first().map_or(0, Vec::len);
            if !without_step(name).starts_with("input.") || rows.iter().any(|row| row.len() != width) {
                refuse!("[given] `{name}` must be an `input.*` name, with rows of equal length.");
            }
            Ok((name.clone(), Tensor::new(&[rows.len(), width], rows.concat())))
        };
        self.given.iter().map(tensor).collect()
    }

    /// A part may be split again, by another rule.
    fn parts_of<'m>(
        &'m self,
        name: String,
        tensor: Tensor,
        earlier: &[&String],
        used: &mut Used<'m>,
    ) -> Result<Named> {
        if earlier.is_empty()
            && let [layers, rest @ ..] = tensor.shape()
            && self.unstack.iter().any(|pattern| matches(pattern, &name).is_some())
        {
            return Ok(numbered(
                &name,
                (0..*layers).map(|at| tensor.slice(0, at..at + 1).reshape(rest)).collect(),
            ));
        }
        let found = most_specific(&self.split, &name).filter(|(pattern, _)| !earlier.contains(pattern));
        let Some((pattern, split)) = found.filter(|_| !self.ignores(&name)) else {
            return Ok(vec![(name, tensor)]);
        };
        used.insert(pattern);
        let mut parts = Vec::new();
        for (name, part) in
            numbered(&name, split.parts(&tensor).ok_or_else(|| misfit("split", &name, &tensor))?)
        {
            parts.extend(self.parts_of(name, part, &[earlier, &[pattern]].concat(), used)?);
        }
        Ok(parts)
    }

    fn gathered<'m>(&'m self, tensors: Named, used: &mut Used<'m>) -> Result<Vec<Gathered<'m>>> {
        let (mut gathered, mut places) = (Vec::<Gathered<'m>>::new(), HashMap::new());
        for (own, tensor) in tensors {
            let fitting = self.namings().filter_map(|rule| Some((filled(rule.to, rule.from, &own)?, rule)));
            let (name, table, (at, count)) = match fitting.max_by_key(|(_, rule)| specificity(rule.from)) {
                Some((name, rule)) => {
                    used.insert(rule.from);
                    (name, rule.table, rule.part)
                }
                None => (own.clone(), "rename", (0, 1)),
            };
            let place = *places.entry(name.clone()).or_insert(gathered.len());
            if place == gathered.len() {
                gathered.push(Gathered { name: name.clone(), table, parts: vec![None; count] });
            }
            let known = &mut gathered[place];
            match known.parts.get_mut(at).filter(|_| known.table == table) {
                Some(part @ None) => *part = Some((own, tensor)),
                _ => refuse!("the map gives two tensors the name `{name}`. Rename or ignore one."),
            }
        }
        Ok(gathered)
    }

    fn laid_out<'m>(&'m self, name: &str, mut tensor: Tensor, used: &mut Used<'m>) -> Result<Tensor> {
        let reshaped = |table: &str, tensor: Tensor, shape: Option<&Vec<i64>>| -> Result<Tensor> {
            let Some(shape) = shape else { return Ok(tensor) };
            check_rank(shape.len())?;
            Ok(tensor
                .reshape(&resolve_shape(shape, tensor.len()).ok_or_else(|| misfit(table, name, &tensor))?))
        };
        tensor = reshaped("reshape", tensor, rule(&self.reshape, name, used))?;
        if let Some(axes) = rule(&self.permute, name, used) {
            let is_order =
                axes.len() == tensor.shape().len() && (0..axes.len()).all(|axis| axes.contains(&axis));
            tensor =
                is_order.then(|| tensor.permute(axes)).ok_or_else(|| misfit("permute", name, &tensor))?;
        }
        tensor = reshaped("merge", tensor, rule(&self.merge, name, used))?;
        for (axis, bounds) in rule(&self.slice, name, used).into_iter().flatten().enumerate() {
            let range = tensor.shape().get(axis).and_then(|&length| resolve_range(bounds, length));
            tensor = tensor.slice(axis, range.ok_or_else(|| misfit("slice", name, &tensor))?);
        }
        if let Some(&rotated) = rule(&self.pairs, name, used) {
            tensor = as_halves(&tensor, rotated).ok_or_else(|| misfit("pairs", name, &tensor))?;
        }
        rule(&self.rows, name, used);
        used.extend(self.trust.iter().filter(|pattern| matches(pattern, name).is_some()));
        Ok(tensor)
    }

    fn patterns(&self) -> impl Iterator<Item = &String> {
        let of_layouts = self.reshape.keys().chain(self.permute.keys()).chain(self.merge.keys());
        let of_rows = self.slice.keys().chain(self.pairs.keys()).chain(self.rows.keys());
        let of_names =
            self.ignore.iter().chain(self.split.keys()).chain(self.namings().map(|rule| rule.from));
        of_names.chain(of_layouts).chain(of_rows).chain(&self.trust)
    }

    pub fn apply(&self, tensors: Named, notes: &mut Vec<String>) -> Result<Adapted> {
        let (mut parts, mut used) = (Vec::new(), Used::new());
        for (name, tensor) in tensors {
            parts.extend(self.parts_of(name, tensor, &[], &mut used)?);
        }
        parts.extend(self.given_tensors()?);
        let total = parts.len();
        parts.retain(|(name, _)| {
            let ignoring = self.ignore.iter().find(|pattern| matches(pattern, name).is_some());
            used.extend(ignoring);
            ignoring.is_none()
        });
        let ignored = total - parts.len();
        notes.extend((ignored > 0).then(|| format!("the map ignores {ignored} of the {total} tensors")));

        let mut adapted = Adapted { tensors: Vec::new(), dump_names: BTreeMap::new() };
        for gathered in self.gathered(parts, &mut used)? {
            let (name, own, tensor) = gathered.whole()?;
            adapted.tensors.push((name.clone(), self.laid_out(&name, tensor, &mut used)?));
            adapted.dump_names.extend((own != name).then_some((name, own)));
        }
        let unused = self.patterns().filter(|pattern| !used.contains(pattern));
        notes.extend(unused.map(|pattern| format!("the map's `{pattern}` matches no tensor")));
        Ok(adapted)
    }
}
