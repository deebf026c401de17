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
        /// The gap between its smallest numbers, times the largest scale.
        least_step: f64,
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
    /// Whether blocks run down the columns of the checkpoint's matrices, and not along their rows.
    pub down_columns: bool,
    /// How many values share the scale that the blocks' own scales are multiples of, or 0.
    pub super_block: usize,
    /// Whether the levels are a codebook's, for which the even grid only stands in.
    pub is_codebook: bool,
    /// Whether the scales were fitted to the channels that matter, at the cost of the others.
    pub is_weighted: bool,
}

/// The contract's numbers for quantised weights. A *step* is the gap between neighbouring levels.
#[derive(Clone, Copy, Debug)]
pub struct WeightLimits {
    /// How many steps any one value may be off, on an even grid and in a codebook.
    pub steps: f64,
    pub codebook_steps: f64,
    /// A block's step is no finer than this share of its super-block's, since its scale is rounded too.
    pub share_of_super_block: f64,
    /// A quantiser may clip a block's largest value to this share of itself.
    pub clipped_to: f64,
    /// One that weighs channels may give up this share of a block's values, from the largest down.
    pub given_up: f64,
    /// A calibrated method's floor, in errors of rounding to nearest, and its factor on `steps`,
    /// which is also that of a quantiser that weighs channels.
    pub calibrated_error: f64,
    pub calibrated_steps: f64,
    /// How often its scales of rows and columns are fitted in turn.
    pub fitting_rounds: usize,
}

/// How far each value of a quantised weight may be off: `limit` times its element of `sizes`.
#[derive(Clone)]
pub struct Steps {
    pub sizes: Tensor,
    pub limit: f64,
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
    /// The parts that were rounded in another way, each marked by ones in a tensor of the same shape.
    pub other_roundings: Vec<(Rounding, Loader)>,
    /// What each row is off by because a multiplier was rounded before it was folded in. Most have none.
    pub row_gains: Vec<f64>,
    /// Whether it is a vector with just the checkpoint's values. A model may keep one as a buffer.
    pub is_same_vector: bool,
    /// Its values, dequantised.
    pub load: Loader,
}

/// Both values are text: a number, or else JSON.
#[derive(Deserialize)]
pub struct StoredSetting {
    /// In `config.json`.
    pub key: String,
    pub stored_as: String,
    pub value: String,
    /// What the checkpoint's config calls for.
    pub expected: String,
    /// The precision that a number is held to.
    pub dtype: DType,
}

/// A tensor or a setting that nothing could be compared with.
#[derive(Deserialize)]
pub struct Unread {
    pub name: String,
    pub is_setting: bool,
    pub reason: String,
}

pub struct WeightFile {
    pub settings: Vec<StoredSetting>,
    pub weights: Vec<StoredWeight>,
    /// The checkpoint's tensors that the file should hold and does not.
    pub missing: Vec<String>,
    /// The checkpoint's tensors that the file has no place for, such as a tower kept in another file.
    pub absent: Vec<String>,
    pub unread: Vec<Unread>,
    /// What only a run can check, such as a layout that was found from the values.
    pub left_to_a_run: Vec<String>,
}

fn setting_stage(key: &str) -> StageId {
    Holds::named(Role::Setting, &format!("config.{key}")).in_prompt()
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
        setting_stage(&self.key)
    }

    /// The file's value and the checkpoint's: two numbers, or else the bytes of two texts.
    pub fn tensors(&self) -> [Tensor; 2] {
        match (self.value.parse::<f64>(), self.expected.parse::<f64>()) {
            (Ok(value), Ok(expected)) => [value, expected].map(|number| Tensor::new(&[1], vec![number])),
            _ => [&self.value, &self.expected]
                .map(|text| Tensor::index_vector(text.bytes().map(usize::from).collect())),
        }
    }
}

impl Unread {
    pub fn stage(&self) -> StageId {
        if self.is_setting { setting_stage(&self.name) } else { weight_stage(&self.name) }
    }
}

impl WeightFile {
    /// What is to lie over the checkpoint's weights.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let changed = self.weights.iter().filter(|weight| !weight.is_same_vector);
        changed.map(|weight| Ok((weight.name.clone(), (weight.load)()?))).collect()
    }
}
