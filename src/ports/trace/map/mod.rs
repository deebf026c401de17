//! The map file, which adapts a dump's names and layouts to the model's.

mod applying;
mod layouts;
mod patterns;

use std::path::Path;

pub use applying::Adapted;
use applying::Naming;
use layouts::Split;
pub(super) use patterns::specificity;
pub use patterns::without_step;
use patterns::{Rules, matches, most_specific};
use serde::Deserialize;

use super::Dtypes;
use crate::error::{Error, Result, refuse};
use crate::files::text;
use crate::tensor::Tensor;

const SCHEMA: u32 = 1;

type Named = Vec<(String, Tensor)>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Map {
    schema: Option<u64>,
    /// Tensors whose first axis counts layers. Each layer is then named `NAME.N`.
    unstack: Vec<String>,
    /// Tensors that hold several of the model's, or one and its padding. The parts are named `NAME.N`.
    split: Rules<Split>,
    /// The ids that a dump lacks.
    given: Rules<Vec<Vec<i64>>>,
    ignore: Vec<String>,
    /// Inputs that need not be what transformers would derive.
    trust: Vec<String>,
    rename: Rules<String>,
    /// By the new name, the tensors that make it: side by side, or added up.
    join: Rules<Vec<String>>,
    sum: Rules<Vec<String>>,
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
    #[serde(skip)]
    source: String,
}

/// Which tokens a tensor holds.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Rows {
    All,
    Last,
}

impl Map {
    pub fn parse(source: &str) -> Result<Self> {
        let mut map: Self = text::parse_toml(source)?;
        text::check_schema(map.schema.or(Some(1)), SCHEMA)?;
        let stars = |pattern: &str| pattern.matches('*').count();
        if let Some(Naming { from, to, .. }) = map.namings().find(|rule| stars(rule.to) > stars(rule.from)) {
            refuse!("the name `{to}` has more `*` than `{from}`. Each takes what one of those stood for.");
        }
        source.clone_into(&mut map.source);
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

    /// Whether it says only how to judge, and leaves the dump's names and layouts as they are. An empty
    /// map does not: it is how a user turns pairing off.
    pub fn leaves_names_open(&self) -> bool {
        let tables = text::parse_toml::<toml::Table>(&self.source).unwrap_or_default();
        let states_something = tables.keys().any(|key| key != "schema");
        states_something
            && tables.keys().all(|key| ["schema", "dtype", "ignore", "trust"].contains(&key.as_str()))
    }

    /// The text of a map with these rules too, which must leave the names open.
    pub fn added_to(&self, other: &str) -> Result<String> {
        let own: toml::Table = text::parse_toml(&self.source)?;
        if own.is_empty() {
            return Ok(other.to_owned());
        }
        let mut both: toml::Table = text::parse_toml(other)?;
        for (key, value) in own {
            match (both.get_mut(&key), value) {
                (Some(toml::Value::Array(known)), toml::Value::Array(more)) => known.extend(more),
                (_, value) => drop(both.insert(key, value)),
            }
        }
        toml::to_string(&both).map_err(|cause| Error::Input(cause.to_string()))
    }
}
