//! Porting faults that really shipped. Each is an edit to a spec or a wrapper round a stage, so
//! the inference path itself has no branch for any of them.

mod catalogue;
mod steps;

use std::collections::HashMap;

pub use catalogue::FAULTS;

use super::engine::{DecodeRow, Engine};
use super::{Model, Spec, Weights};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::plan::{Flow, Holds, RequestId, StageOutput, StageSink};
use crate::tensor::{DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The port computes another function.
    Function,
    /// The right function, with too few bits somewhere.
    Precision,
    /// Wrong state in a decode step or a KV slot.
    Slot,
}

/// The earlier stages of one request, for a wrapper that needs them.
pub type Earlier = HashMap<Holds, Tensor>;

#[derive(Clone, Copy)]
enum Effect {
    Edit(fn(&mut Spec)),
    /// Computes the output of the chosen stages in another way.
    Output(fn(&Holds) -> bool, fn(&Tensor, &Earlier, &Model) -> Tensor),
    /// Changes the inputs of each decode step.
    Decode(fn(&mut [DecodeRow], &mut SlotHistory)),
}

/// How much of each slot its requests have filled so far.
type SlotHistory = HashMap<usize, usize>;

pub struct Fault {
    pub name: &'static str,
    pub summary: &'static str,
    pub kind: Kind,
    /// The dtype that it shows in.
    pub dtype: DType,
    /// The first stage that it corrupts in a sound spec, or `None` where it does not apply.
    /// `*` stands for any text.
    pub first_stage: fn(&Spec) -> Option<String>,
    effect: Effect,
}

impl Fault {
    pub fn named(name: &str) -> Result<&'static Self> {
        let names: Vec<&str> = FAULTS.iter().map(|fault| fault.name).collect();
        FAULTS.iter().find(|fault| fault.name == name).ok_or_else(|| Error::unknown("fault", name, &names))
    }

    /// Edits the model's spec, if that is how the fault works.
    pub fn inject(&self, model: &mut Model, checkpoint: &Checkpoint) -> Result<()> {
        if (self.first_stage)(&model.spec).is_none() {
            refuse!(
                "the fault `{}` does not apply to this {} checkpoint. `parity faults` lists the families for each.",
                self.name,
                model.family.name
            );
        }
        if let Effect::Edit(edit) = self.effect {
            edit(&mut model.spec);
            model.weights = Weights::find(model.family, &model.spec, checkpoint)?;
        }
        Ok(())
    }

    /// Call it anew for each case, since a wrapper may keep state.
    pub fn wrap_decode(&self, engine: &mut Engine<'_>) {
        if let Effect::Decode(change) = self.effect {
            let mut history = SlotHistory::new();
            engine.decode_wrapper = Some(Box::new(move |rows| change(rows, &mut history)));
        }
    }
}

/// Sits between the port and its listener, and swaps a stage's output for the faulty one.
pub struct Wrapped<'a> {
    pub fault: Option<&'a Fault>,
    pub model: &'a Model,
    pub listener: &'a mut dyn StageSink,
    pub earlier: Earlier,
}

impl StageSink for Wrapped<'_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        let Some(Effect::Output(is_chosen, compute)) = self.fault.map(|fault| fault.effect) else {
            return self.listener.stage(output);
        };
        if !is_chosen(&output.id.holds) {
            self.earlier.insert(output.id.holds.clone(), output.tensor.clone());
            return self.listener.stage(output);
        }
        let tensor = compute(&output.tensor, &self.earlier, self.model);
        Ok(self
            .listener
            .stage(StageOutput { tensor: tensor.clone(), source: None, ..output })?
            .or(Some(tensor)))
    }

    fn token(&mut self, request: RequestId, token: u32) -> Flow<u32> {
        self.listener.token(request, token)
    }

    fn wants(&mut self, request: RequestId) -> Flow<bool> {
        self.listener.wants(request)
    }
}
