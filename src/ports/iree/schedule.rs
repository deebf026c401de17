//! Drives the engine through a fixed script of arrivals, steps and cancellations.

use super::Prepared;
use super::engine::Engine;
use crate::plan::{Action, Flow, StageSink};

pub struct Schedule<'a, 'm> {
    pub engine: &'a mut Engine<'m>,
    pub requests: &'a [Prepared],
    pub actions: &'a [Action],
}

impl Schedule<'_, '_> {
    pub fn run(&mut self, sink: &mut dyn StageSink) -> Flow {
        let engine = &mut *self.engine;
        engine.reset();
        for &action in self.actions {
            match action {
                Action::Admit(request) => {
                    while !engine.has_free_slot() {
                        engine.step(sink)?;
                    }
                    engine.admit(request, &self.requests[request], sink)?;
                }
                Action::Step => drop(engine.step(sink)?),
                Action::Cancel(request) => engine.cancel(request, sink)?,
                Action::Drain => while !engine.step(sink)?.is_empty() {},
                Action::Reset => engine.reset(),
            }
        }
        Ok(())
    }
}
