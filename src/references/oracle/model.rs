//! Any model, addressed by its module paths.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::endpoint::{Endpoint, Wire};
use super::loaded::Loaded;
use super::messages::{
    Capture, CaptureCase, Edges, Inputs, LayOver, LoadModel, PairByValue, Parameters, PlanSuite, ReadTrace,
    ReuseSurveys, SuiteCase, SuiteInputs,
};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::limits;
use crate::plan::request::Request;
use crate::plan::{ModelEdges, Pairing, TracedCase, context_length};
use crate::tensor::{DType, Tensor};

#[derive(Clone)]
pub struct ModelOracle(pub(super) Rc<Loaded>);

impl ModelOracle {
    pub fn load(checkpoint: &Checkpoint, trust_remote_code: bool) -> Result<Self> {
        if let Some(function) = &checkpoint.function {
            return Loaded::of_function(function).map(Rc::new).map(Self);
        }
        Loaded::new(checkpoint, trust_remote_code, |source| LoadModel { source }).map(Rc::new).map(Self)
    }

    /// `native`, `assembled`, `remote code` or `torch module`.
    pub fn origin(&self) -> &str {
        &self.0.origin
    }

    pub fn lay_over(&self, weights: &[(String, Tensor)]) -> Result<()> {
        weights.iter().try_for_each(|(name, weight)| {
            self.0.endpoint.ask(&LayOver { name: name.clone(), weight: Wire(weight.clone()) })
        })
    }

    /// The model's own name for each of the checkpoint's tensors that it loads.
    pub fn parameters(&self, shapes: Vec<(String, Option<Vec<usize>>)>) -> Result<BTreeMap<String, String>> {
        self.0.endpoint.ask(&Parameters { shapes })
    }

    /// What the model's processor makes of a request.
    pub fn inputs(&self, request: &Request) -> Result<Vec<(String, Tensor)>> {
        let inputs = unwired(self.0.endpoint.ask(&Inputs { request: request.into() })?);
        context_length::check_request(&inputs, request.max_new_tokens)?;
        Ok(inputs)
    }

    /// `None` if the trace's names are all the model's.
    pub fn pair_by_value(&self, case: &TracedCase) -> Result<Option<Pairing>> {
        let request = case.request.as_ref().map(Into::into);
        self.0.endpoint.ask(&PairByValue { tensors: wired(case), request, dtype: case.dtype })
    }

    pub(super) fn read_trace(&self, case: &TracedCase) -> Result<Endpoint> {
        self.0.endpoint.open(&ReadTrace {
            tensors: wired(case),
            trusted: case.trusted.clone(),
            last_rows: case.last_rows.clone(),
            request: case.request.as_ref().map(Into::into),
            dtype: case.dtype,
            is_dtype_stated: case.is_dtype_stated,
            module_dtypes: case.module_dtypes.clone(),
            cache_dtype: case.cache_dtype,
            roundings: case.roundings.clone(),
        })
    }

    /// The cases that would expose this model's faults, and notes on those that cannot be made.
    pub fn plan_suite(&self, request: Option<&Request>) -> Result<(Vec<SuiteCase>, Vec<String>)> {
        request.map(|request| self.inputs(request)).transpose()?;
        self.0
            .endpoint
            .ask(&PlanSuite { most_tokens: limits::CONTEXT_TOKENS, request: request.map(Into::into) })
    }

    pub fn suite_inputs(&self, index: usize) -> Result<Vec<(String, Tensor)>> {
        self.0.endpoint.ask(&SuiteInputs { index }).map(unwired)
    }

    /// While on, a trace takes the plan of an earlier one that differs from it only in sizes and values.
    pub fn reuse_surveys(&self, is_on: bool) -> Result<()> {
        self.0.endpoint.ask(&ReuseSurveys { is_on })
    }

    pub fn edges(&self) -> Result<ModelEdges> {
        self.0.endpoint.ask(&Edges {})
    }

    /// The oracle's own trace of one case of [`Self::plan_suite`].
    pub fn capture_case(&self, index: usize, dtype: DType) -> Result<Vec<(String, Tensor)>> {
        self.0.endpoint.ask(&CaptureCase { index, dtype }).map(unwired)
    }

    /// The oracle's own trace, in the order computed.
    pub fn capture(&self, request: &Request, dtype: DType) -> Result<Vec<(String, Tensor)>> {
        self.inputs(request)?;
        let message = Capture { request: request.into(), dtype, new_tokens: request.max_new_tokens };
        self.0.endpoint.ask(&message).map(unwired)
    }
}

fn wired(case: &TracedCase) -> Vec<(String, Wire)> {
    case.tensors.iter().map(|(name, tensor)| (name.clone(), Wire(tensor.clone()))).collect()
}

fn unwired(tensors: Vec<(String, Wire)>) -> Vec<(String, Tensor)> {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.0)).collect()
}
