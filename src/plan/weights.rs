//! A converted file's weights and settings, in the checkpoint's names and layouts.

use serde::Deserialize;

use super::{Holds, Role, StageId};
use crate::error::Result;
use crate::tensor::{DType, Loader, Tensor};

/// How a format rounds a tensor's values.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Rounding {
    /// `offset` is added before rounding, as Gemma's converter adds 1 to its norms.
    Float {
        dtype: DType,
        offset: f64,
    },
    Fp8 {
        mantissa_bits: i32,
    },
    Grid(Grid),
}

/// Evenly spaced levels, with a scale for each block of neighbouring values.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Grid {
    /// How many steps span a block's range.
    pub steps: u32,
    pub is_symmetric: bool,
    pub block: usize,
    /// Whether blocks run down the columns of the checkpoint's matrix, and not along its rows.
    pub down_columns: bool,
}

pub struct StoredWeight {
    /// In the checkpoint.
    pub name: String,
    /// The checkpoint's tensor, where this is a head that only the file stores apart.
    pub tied_to: Option<String>,
    pub stored_as: String,
    /// As in "Q4_0".
    pub format: String,
    pub rounding: Rounding,
    /// Its values, dequantised.
    pub load: Loader,
}

pub struct StoredSetting {
    /// In `config.json`.
    pub key: String,
    /// The way to that key. An attention scale that the config leaves to the head size has none.
    pub path: Option<Vec<String>>,
    pub stored_as: String,
    pub value: f64,
}

pub struct WeightFile {
    pub settings: Vec<StoredSetting>,
    pub weights: Vec<StoredWeight>,
    /// The checkpoint's tensors that the file should hold and does not.
    pub missing: Vec<String>,
    /// The checkpoint's tensors that the file has no place for, such as a tower kept in another file.
    pub absent: Vec<String>,
    /// Tensors that the model may know by their names, though the checkpoint does not.
    pub unmatched: Vec<(String, Loader)>,
}

pub fn weight_stage(name: &str) -> StageId {
    Holds::named(Role::Weight, &format!("weights.{name}")).in_prompt()
}

impl StoredWeight {
    pub fn stage(&self) -> StageId {
        weight_stage(&self.name)
    }

    /// The name of the checkpoint's tensor that it should be a copy of.
    pub fn original(&self) -> &str {
        self.tied_to.as_deref().unwrap_or(&self.name)
    }
}

impl StoredSetting {
    pub fn stage(&self) -> StageId {
        Holds::named(Role::Setting, &format!("config.{}", self.key)).in_prompt()
    }
}

impl WeightFile {
    /// All that is to lie over the checkpoint's weights.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let matched = self.weights.iter().map(|weight| (&weight.name, &weight.load));
        let all = matched.chain(self.unmatched.iter().map(|(name, load)| (name, load)));
        all.map(|(name, load)| Ok((name.clone(), load()?))).collect()
    }
}
