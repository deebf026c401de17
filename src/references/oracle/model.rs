//! Any model that transformers loads, addressed by its module paths.

use std::collections::BTreeMap;

use super::endpoint::{Endpoint, Wire};
use super::loaded::Loaded;
use super::messages::{Capture, LayOver, LoadModel, Process, ReadTrace};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::plan::TracedCase;
use crate::plan::request::Request;
use crate::tensor::{DType, Tensor};

pub struct ModelOracle(Loaded);

impl ModelOracle {
    pub fn load(checkpoint: &Checkpoint, trust_remote_code: bool) -> Result<Self> {
        Loaded::new(checkpoint, trust_remote_code, |source| LoadModel { source }).map(Self)
    }

    /// `native`, `assembled` or `remote code`.
    pub fn origin(&self) -> &str {
        &self.0.origin
    }

    pub fn lay_over(&self, weights: &[(String, Tensor)]) -> Result<()> {
        weights.iter().try_for_each(|(name, weight)| {
            self.0.endpoint.ask(&LayOver { name: name.clone(), weight: Wire(weight.clone()) })
        })
    }

    pub(super) fn read_trace(&self, case: &TracedCase) -> Result<Endpoint> {
        self.0.endpoint.open(&ReadTrace {
            tensors: case.tensors.iter().map(|(name, tensor)| (name.clone(), Wire(tensor.clone()))).collect(),
            dtype: case.dtype,
            module_dtypes: case.module_dtypes.clone(),
            cache_dtype: case.cache_dtype,
        })
    }

    /// The model's inputs for a request, by the processor's `torchvision` or `pil` backend.
    pub(super) fn process(
        &self,
        request: &Request,
        backend: &'static str,
    ) -> Result<BTreeMap<String, Tensor>> {
        let made = self.0.endpoint.ask(&Process { request: request.into(), backend })?;
        Ok(made.into_iter().map(|(name, tensor)| (name, tensor.0)).collect())
    }

    /// The oracle's own trace, in the order computed.
    pub fn capture(&self, request: &Request, dtype: DType) -> Result<Vec<(String, Tensor)>> {
        let message = Capture { request: request.into(), dtype, new_tokens: request.max_new_tokens };
        Ok(self.0.endpoint.ask(&message)?.into_iter().map(|(name, tensor)| (name, tensor.0)).collect())
    }
}
