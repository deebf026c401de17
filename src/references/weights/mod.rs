//! The checkpoint as the reference of a converted file. A weight's noise floor is the error of
//! rounding the checkpoint's own tensor to the file's format.

mod calibrated;
pub mod rounding;
mod steps;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::files::text::natural_order;
use crate::plan::weights::{Rounding, StoredSetting, StoredWeight, WeightFile, WeightLimits, weight_stage};
use crate::plan::{
    Expectations, Expected, Gaps, Noise, Plan, PlannedStage, Reference, RequestId, RequestPlan, StageId,
};
use crate::tensor::{DType, Tensor};

pub struct CheckpointWeights<'a> {
    pub checkpoint: &'a Checkpoint,
    pub file: &'a WeightFile,
    pub case: &'a str,
    /// Whether the file's weights were moved on purpose, to make up for their rounding.
    pub is_calibrated: bool,
    /// Whether a run of the model follows, which will try what the file's values leave open.
    pub is_run: bool,
    pub limits: WeightLimits,
}

enum Item<'a> {
    Setting(&'a StoredSetting),
    Weight(&'a StoredWeight),
    Missing(&'a str),
}

impl Item<'_> {
    fn stage(&self) -> StageId {
        match self {
            Self::Setting(setting) => setting.stage(),
            Self::Weight(weight) => weight.stage(),
            Self::Missing(name) => weight_stage(name),
        }
    }
}

fn with_row_gains(tensor: Tensor, gains: &[f64]) -> Tensor {
    if gains.is_empty() {
        return tensor;
    }
    let width = tensor.len().div_ceil(gains.len());
    Tensor::new(tensor.shape(), (0..tensor.len()).map(|at| tensor.at(at) * gains[at / width]).collect())
}

impl<'a> CheckpointWeights<'a> {
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let found = self.checkpoint.shards()?.tensors.get(name);
        let lacking = || Error::Input(format!("the checkpoint has no `{name}`. Download it again."));
        found.ok_or_else(lacking)?.1.clone()
    }

    /// A calibrated method may fold any scale into a vector, so that nothing is left to hold it to.
    fn can_judge(&self, weight: &StoredWeight) -> bool {
        !self.is_calibrated || self.tensor(weight.original()).is_ok_and(|tensor| tensor.shape().len() > 1)
    }

    /// Settings come first, since a wrong head count would explain a wrong weight.
    fn items(&self) -> Vec<Item<'a>> {
        let file = self.file;
        let present = file.weights.iter().filter(|weight| self.can_judge(weight)).map(Item::Weight);
        let mut weights: Vec<_> =
            present.chain(file.missing.iter().map(|name| Item::Missing(name))).collect();
        weights.sort_by(|a, b| natural_order(&a.stage().to_string(), &b.stage().to_string()));
        file.settings.iter().map(Item::Setting).chain(weights).collect()
    }

    /// What `weight` is judged against, if it is a copy of `original`.
    pub fn expect(&self, weight: &StoredWeight, stored: &Tensor, original: Tensor) -> Result<Expected> {
        let original = with_row_gains(original, &weight.row_gains);
        let mut expected = self.as_rounded(weight, weight.rounding, stored, &original);
        for (rounding, mask) in &weight.other_roundings {
            let (mask, other) = (mask()?, self.as_rounded(weight, *rounding, stored, &original));
            let merge = |own: &Tensor, other: &Tensor, factor: f64| {
                let value = |at| if mask.at(at) == 0.0 { own.at(at) } else { factor * other.at(at) };
                Tensor::new(own.shape(), (0..own.len()).map(value).collect())
            };
            if mask.len() != original.len() {
                continue;
            }
            if let (Noise::Baseline(own), Noise::Baseline(other)) = (&mut expected.noise, &other.noise) {
                *own = merge(own, other, 1.0);
            }
            if let (Some(own), Some(other)) = (&mut expected.steps, &other.steps) {
                own.sizes = merge(&own.sizes, &other.sizes, other.limit / own.limit);
            }
        }
        Ok(expected)
    }

    fn as_rounded(
        &self,
        weight: &StoredWeight,
        rounding: Rounding,
        stored: &Tensor,
        original: &Tensor,
    ) -> Expected {
        let limits = self.limits;
        let (truth, baseline) = if self.is_calibrated {
            calibrated::truth_and_baseline(original, stored, rounding, limits)
        } else {
            (original.clone(), steps::baseline(original, stored, rounding, limits))
        };
        let dtype = match rounding {
            Rounding::Float { dtype, .. } => dtype,
            // What their scales are stored in.
            Rounding::Fp8 { .. } | Rounding::Grid(_) => DType::F16,
        };
        let steps = steps::of(&truth, stored, rounding, limits, self.is_calibrated);
        Expected {
            dtype: Some(dtype),
            steps,
            ..Expected::new(weight.stage(), truth, Noise::Baseline(baseline))
        }
    }

    fn expected(&self, item: &Item<'_>) -> Result<Expected> {
        match *item {
            Item::Weight(weight) => self.expect(weight, &(weight.load)()?, self.tensor(weight.original())?),
            Item::Missing(name) => Ok(Expected::new(item.stage(), self.tensor(name)?, Noise::Unknown)),
            Item::Setting(setting) => {
                let [_, truth] = setting.tensors();
                let baseline =
                    if truth.dtype().is_float() { truth.cast(setting.dtype) } else { truth.clone() };
                let expected = Expected::new(item.stage(), truth, Noise::Baseline(baseline));
                Ok(Expected { dtype: Some(setting.dtype), ..expected })
            }
        }
    }
}

impl Reference for CheckpointWeights<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        let stages = self.items().iter().map(|item| PlannedStage::alone(item.stage())).collect();
        let unjudged = self.file.weights.iter().filter(|weight| !self.can_judge(weight));
        let untried = self.file.left_to_a_run.iter().filter(|_| !self.is_run).cloned();
        let named = |name: &String| weight_stage(name).to_string();
        let gaps = Gaps {
            uncovered: self.file.absent.iter().map(named).collect(),
            trusted: unjudged.map(|weight| named(&weight.name)).chain(untried).collect(),
            ..Gaps::default()
        };
        Ok(vec![Plan::single(0, self.case, RequestPlan { stages, gaps, ..RequestPlan::default() })])
    }

    fn open(&self, _: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        Ok(Box::new(Items { reference: self, rest: self.items().into_iter() }))
    }
}

struct Items<'a> {
    reference: &'a CheckpointWeights<'a>,
    rest: std::vec::IntoIter<Item<'a>>,
}

impl Expectations for Items<'_> {
    fn next(&mut self) -> Result<Option<Expected>> {
        self.rest.next().map(|item| self.reference.expected(&item)).transpose()
    }
}
