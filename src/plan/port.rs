//! How a system under test hands over its stages.

use super::{Holds, Plan, RequestId, Role, StageId};
use crate::error::{Error, Result};
use crate::tensor::{Loader, Tensor};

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
    pub id: StageId,
    /// `window` or `full`, for a vision block.
    pub label: Option<&'static str>,
    pub tensor: Tensor,
    /// Present where the system can run this stage again, alone.
    pub source: Option<&'a dyn Rerun>,
    /// Present where the tensor can be read again, so that nobody need hold it.
    pub reload: Option<Loader>,
}

impl StageOutput<'_> {
    pub fn new(id: StageId, tensor: Tensor) -> Self {
        Self { id, label: None, tensor, source: None, reload: None }
    }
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
    /// Those of `compile_flags` that the user chose.
    pub own_flags: Vec<String>,
    pub device: &'static str,
    /// In the function's order. An input is `input.NAME`, and a weight has its name in the checkpoint.
    pub arguments: Vec<(String, Tensor)>,
    pub outputs: Vec<String>,
    /// Which output is the stage, and which of its rows are not padding.
    pub output: String,
    pub rows: std::ops::Range<usize>,
}

/// Tells a stage's inputs from its weights.
pub const INPUT_PREFIX: &str = "input.";

impl ProgramListing {
    pub fn weights(&self) -> impl Iterator<Item = &(String, Tensor)> {
        self.arguments.iter().filter(|(name, _)| !name.starts_with(INPUT_PREFIX))
    }

    /// The file that holds an argument as a raw array.
    pub fn file_of(argument: &str) -> String {
        format!("{}.bin", crate::files::text::file_name_for(argument))
    }
}

pub trait StageSink {
    /// May answer with a tensor that the chain must go on with, in place of its own.
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>>;

    /// The stage should be there and is not. A stage that is merely never handed over is not judged.
    fn missing(&mut self, _stage: StageId) -> Flow {
        Ok(())
    }

    /// The token chosen from the logits just handed over. May answer with another to go on from.
    fn token(&mut self, _request: RequestId, token: u32) -> Flow<u32> {
        Ok(token)
    }

    /// Asked before each stage. `false` spares the copy from the device; an error ends the request.
    fn wants(&mut self, _request: RequestId) -> Flow<bool> {
        Ok(true)
    }
}

/// One of a port's tensors, and what its other tensors say that it must be, bit for bit.
pub struct Identity {
    pub name: String,
    pub actual: Tensor,
    pub expected: Tensor,
}

impl Identity {
    pub fn stage(&self) -> StageId {
        Holds::named(Role::Unknown, &self.name).in_prompt()
    }
}

/// A system under test, ready to run its cases.
pub trait Port {
    /// Hands over one case's stages, each request's in the plan's order.
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow;
}

/// What the judge needs to know of a model's tokens.
pub trait Vocabulary {
    fn end_tokens(&self) -> &[u32];
    fn spell(&self, tokens: &[u32]) -> String;
}
