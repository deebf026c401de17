//! Searches for an input that breaks a port, shrinks it, and says what it needs. It knows the shape of an
//! input, and neither the port nor the reference: a [`Subject`] joins those. `docs/hunt.md` has the method.

mod dice;
mod edges;
mod input;
mod knobs;
mod random;
mod search;
mod shrink;
mod space;
mod suspicion;
#[cfg(test)]
mod tests;
mod trials;
mod trigger;

pub use input::Input;
pub use search::{Budget, Ending, hunt};
pub use space::Space;

use crate::error::Result;
use crate::plan::{Breach, CaseReport};
use crate::tensor::Tensor;

/// A live port, and the reference that judges it.
pub trait Subject {
    /// Runs the input's earlier requests, and then judges its own.
    fn attempt(&mut self, input: &Input, care: Care) -> Result<Attempt>;

    /// How long the port has worked, where that can be told from the judging.
    fn seconds_in_port(&self) -> Option<f64> {
        None
    }

    /// Whether a restart makes the port forget all that it has run.
    fn can_restart(&self) -> bool;
    fn restart(&mut self) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Care {
    /// Also test for faults smaller than rounding, which costs many forward passes.
    pub below_floor: bool,
    /// How long to wait for a call, as a multiple of the usual wait.
    pub patience: f64,
}

#[derive(Clone)]
pub enum Attempt {
    /// With a digest of the port's outputs.
    Passed(String),
    Failed(Box<Failure>),
    /// The input is valid, and some stage of it could not be judged.
    Unjudged,
    /// The reference does not take the input, or it cannot be made for this port.
    Invalid,
}

/// Two failures are the same if this is.
#[derive(Clone, Debug, PartialEq)]
pub enum Symptom {
    /// At this stage, in whichever step.
    Breach(String),
    Crash,
    Hang,
}

#[derive(Clone)]
pub struct Failure {
    pub symptom: Symptom,
    /// The worst statistic, in multiples of its limit. Infinite where no number decides.
    pub excess: f64,
    pub is_below_floor: bool,
    /// A digest of the port's outputs.
    pub answer: String,
    pub case: CaseReport,
    /// With no diagnosis.
    pub breach: Breach,
    /// What `smallest.safetensors` holds.
    pub trace: Vec<(String, Tensor)>,
}

impl Attempt {
    fn failure(self) -> Option<Failure> {
        match self {
            Self::Failed(failure) => Some(*failure),
            _ => None,
        }
    }
}
