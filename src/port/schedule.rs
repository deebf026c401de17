//! Drives the engine through a fixed script of arrivals, steps and cancellations.

use super::Prepared;
use super::engine::Engine;
use crate::stage::{Flow, RequestId, StageSink, Subject};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Steps first, if that is what it takes to free a slot.
    Admit(RequestId),
    Step,
    Cancel(RequestId),
    /// Steps until every request has ended.
    Drain,
    Reset,
}

pub struct Schedule<'a, 'm> {
    pub engine: &'a mut Engine<'m>,
    pub requests: &'a [Prepared],
    pub actions: &'a [Action],
}

impl Subject for Schedule<'_, '_> {
    fn run(&mut self, sink: &mut dyn StageSink) -> Flow {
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
