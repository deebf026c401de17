//! One case's replies as both sides of the judging loop.

use crate::error::Result;
use crate::plan::served::Arithmetic;
use crate::plan::{Expectations, Holds, Plan, PlannedStage, Port, Reference, RequestId, Role, StageId};
use crate::ports::recorded::Recorded;
use crate::references::oracle::Replies;
use crate::tensor::Tensor;

pub fn logprobs() -> StageId {
    Holds::named(Role::Output, "logprobs").in_prompt()
}

pub struct Against<'a> {
    pub replies: &'a Replies,
    pub plan: Plan,
    pub arithmetic: Arithmetic,
}

impl Reference for Against<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        Ok(vec![self.plan.clone()])
    }

    fn open(&self, _: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        self.replies.open(self.arithmetic)
    }
}

/// The server's side of each stage of a case.
pub struct Given(Vec<(PlannedStage, Tensor)>);

impl Given {
    pub fn of(replies: &Replies) -> Result<Self> {
        replies.given().map(Self)
    }

    pub fn logprobs(&self) -> Option<&Tensor> {
        self.0.iter().find(|(stage, _)| stage.id == logprobs()).map(|(_, tensor)| tensor)
    }

    /// The logprobs are planned even where there are none, so that the case cannot pass without them.
    pub fn stages(&self) -> Vec<PlannedStage> {
        let lacking = self.logprobs().is_none().then(|| PlannedStage::alone(logprobs()));
        self.0.iter().map(|(stage, _)| stage.clone()).chain(lacking).collect()
    }

    pub fn port(&self) -> impl Port {
        Recorded(|_| {
            Ok(self.0.iter().map(|(stage, tensor)| (stage.id.to_string(), tensor.clone())).collect())
        })
    }
}
