//! Tensors that were computed elsewhere, handed over in the order of the plan.

use std::collections::HashMap;

use crate::error::Result;
use crate::plan::{Flow, Halt, Holds, Plan, Port, StageId, StageOutput, StageSink};
use crate::tensor::Tensor;

/// By the printed names of their stages.
pub type Tensors = HashMap<String, Tensor>;

/// It reads one case's tensors at a time. Each case has one request.
pub struct Recorded<F: FnMut(usize) -> Result<Tensors>>(pub F);

impl<F: FnMut(usize) -> Result<Tensors>> Port for Recorded<F> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let (tensors, request) = (self.0(plan.case)?, &plan.requests[0]);
        let find = |stage: &StageId| tensors.get(&stage.to_string());
        // The reference cannot go on past a stage that is not there, so the rest stays unjudged.
        let give = |sink: &mut dyn StageSink, stage: &StageId| match find(stage) {
            Some(tensor) => sink.stage(StageOutput::new(stage.clone(), tensor.clone())).map(drop),
            None => Err(Halt::Stopped),
        };
        for stage in &request.stages {
            if stage.id.holds == Holds::Tokens {
                let tokens = find(&stage.id).map(Tensor::to_indexes).unwrap_or_default();
                for (step, token) in tokens.into_iter().enumerate() {
                    if step > 0 {
                        request.decode_step(step).try_for_each(|stage| give(sink, &stage.id))?;
                    }
                    sink.token(0, token as u32)?;
                }
            }
            give(sink, &stage.id)?;
        }
        Ok(())
    }
}
