//! The two ways that a port can name its tensors. Each has a reference of its own.

use std::borrow::Cow;

use super::request::Request;
use super::{Case, Plan, RequestPlan, Vocabulary};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

pub enum Naming<'a> {
    /// By a built-in family's stages, from pixels to tokens.
    Family(FamilyCases<'a>),
    /// By the paths of the model's modules.
    Modules(TracedCases<'a>),
}

#[derive(Clone, Copy)]
pub struct FamilyCases<'a> {
    pub family: &'static str,
    pub dtype: DType,
    pub max_patches: Option<usize>,
    pub cases: &'a [Case],
    pub vocabulary: &'a dyn Vocabulary,
}

impl FamilyCases<'_> {
    /// `prompt_plan` gives one request's stages up to its first logits.
    pub fn plans(&self, prompt_plan: impl Fn(&Request) -> Result<RequestPlan>) -> Result<Vec<Plan>> {
        let plan = |(index, case): (usize, &Case)| {
            Plan::generating(index, case, &prompt_plan)
                .map_err(|error| error.about(format_args!("case {}", case.name)))
        };
        self.cases.iter().enumerate().map(plan).collect()
    }
}

pub struct TracedCases<'a> {
    pub cases: Cow<'a, [TracedCase]>,
    /// The port's own weights, to lay over the checkpoint's.
    pub weights: Option<Cow<'a, [(String, Tensor)]>>,
}

/// One trace, once its map has been applied.
#[derive(Clone)]
pub struct TracedCase {
    pub name: String,
    pub tensors: Vec<(String, Tensor)>,
    /// What the port computes in, where nothing below says otherwise.
    pub dtype: DType,
    /// Otherwise it was read off the tensors, and a narrower one among them has a floor of its own.
    pub is_dtype_stated: bool,
    /// By module pattern, the most specific first.
    pub module_dtypes: Vec<(String, DType)>,
    pub cache_dtype: Option<DType>,
    pub roundings: super::Roundings,
    /// The names of inputs that need not be what transformers would derive.
    pub trusted: Vec<String>,
    /// The names of tensors that hold only their last tokens.
    pub last_rows: Vec<String>,
    /// What the trace's inputs should have been made from.
    pub request: Option<Request>,
}
