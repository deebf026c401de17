//! How a system under test hands over its stages. The port and the judge share only this.

use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// Tells the requests of one case, or of one server, apart.
pub type RequestId = usize;

/// Why a chain of stages ended early.
#[derive(Debug)]
pub enum Halt {
    /// The listener has seen enough: a breach, or a cancelled request.
    Stopped,
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Flow<T = ()> = std::result::Result<T, Halt>;

pub struct StageOutput<'a> {
    pub request: RequestId,
    pub name: &'a str,
    /// `window` or `full`, for a vision block.
    pub label: Option<&'static str>,
    pub tensor: Tensor,
    /// Present where the system can run this stage again, alone.
    pub source: Option<&'a dyn Rerun>,
}

/// A stage that has just run, with the inputs that it had.
pub trait Rerun {
    /// Its output when the same inputs go through the same function in f32.
    fn in_f32(&self) -> Result<Tensor>;
    /// The values inside a block, in the order computed. Empty for other stages.
    fn parts(&self) -> Result<Vec<(String, Tensor)>>;
    fn program(&self) -> Result<ProgramListing>;
}

/// All that is needed to run one stage without parity.
pub struct ProgramListing {
    pub stablehlo: String,
    pub compile_flags: Vec<String>,
    pub device: &'static str,
    /// Inputs, then weights, as the function takes them.
    pub arguments: Vec<(String, Tensor)>,
    pub outputs: Vec<String>,
    /// Which output is the stage, and which of its rows are not padding.
    pub output: String,
    pub rows: std::ops::Range<usize>,
}

pub trait StageSink {
    /// May answer with a tensor that the chain must go on with, in place of its own.
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>>;

    /// The token chosen from the logits just handed over. May answer with another to go on from.
    fn token(&mut self, _request: RequestId, token: u32) -> Flow<u32> {
        Ok(token)
    }

    /// Asked before each stage. `false` spares the copy from the device; an error ends the request.
    fn wants(&mut self, _request: RequestId) -> Flow<bool> {
        Ok(true)
    }
}

/// A system under test, on one case: the IREE port, or a trace of any other.
pub trait Subject {
    fn run(&mut self, sink: &mut dyn StageSink) -> Flow;
}
