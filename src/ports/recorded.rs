//! Tensors that were computed elsewhere, handed over in the order of the plan.

use std::collections::HashMap;

use crate::error::Result;
use crate::plan::{Flow, Halt, Holds, Plan, PlannedStage, Port, StageOutput, StageSink};
use crate::tensor::{DType, Tensor};

/// By the printed names of their stages.
pub type Tensors = HashMap<String, Tensor>;

/// It reads one case's tensors at a time. Each case has one request.
pub struct Recorded<F: FnMut(usize) -> Result<Tensors>>(pub F);

/// Rounded as the port's next norm rounds it.
fn sum(first: &Tensor, second: &Tensor) -> Tensor {
    let sums = first.to_f64().into_iter().zip(second.to_f64()).map(|(first, second)| first + second);
    let dtype = if first.dtype() == second.dtype() { first.dtype() } else { DType::F32 };
    Tensor::new(first.shape(), sums.collect::<Vec<f64>>()).cast(dtype)
}

impl<F: FnMut(usize) -> Result<Tensors>> Port for Recorded<F> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        let (tensors, request) = (self.0(plan.case)?, &plan.requests[0]);
        let find = |stage: &PlannedStage| {
            let rows = |name: &str| {
                tensors
                    .get(name)
                    .map(|whole| stage.part.as_ref().map_or_else(|| whole.clone(), |part| part.of(whole)))
            };
            let first = rows(&stage.id.to_string())?;
            match &stage.addend {
                Some(addend) => Some(sum(&first, &rows(addend)?)),
                None => Some(first),
            }
        };
        // The reference cannot go on past a stage that is not there, so the rest stays unjudged.
        let give = |sink: &mut dyn StageSink, stage: &PlannedStage| match find(stage) {
            Some(tensor) => sink.stage(StageOutput::new(stage.id.clone(), tensor)).map(drop),
            None => Err(Halt::Stopped),
        };
        for stage in &request.stages {
            if stage.id.holds == Holds::Tokens {
                let tokens = find(stage).map(|tokens| tokens.to_indexes()).unwrap_or_default();
                for (step, token) in tokens.into_iter().enumerate() {
                    if step > 0 {
                        request.decode_step(step).try_for_each(|stage| give(sink, &stage))?;
                    }
                    sink.token(0, token as u32)?;
                }
            }
            give(sink, stage)?;
        }
        Ok(())
    }
}
