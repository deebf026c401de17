//! Judges a StableHLO module one operation at a time, through the usual loop.
//!
//! A child process, `python/adapters/parity_stablehlo`, runs the module on IREE and on XLA. It
//! measures and searches, and asks this side whether each thing that it tries is within the contract.

mod built_in;
mod graphs;
mod link;
mod session;
mod stages;

pub use built_in::name_operation;
pub use graphs::KeepingGraphs;
pub use session::{Checkpointed, Session};
pub use stages::{CASE, Search};
