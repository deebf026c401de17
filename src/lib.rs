//! A numerical-parity harness for ports of vision-language models.
//!
//! The harness is the `parity` command. As a library this crate offers [`Recorder`], which dumps a
//! Rust port's tensors for that command to judge. Without default features it builds nothing else.

// Without the harness, only the recorder uses the tensor types.
#![cfg_attr(not(feature = "harness"), allow(dead_code))]

mod error;
mod files;
mod formats;
mod recorder;
mod tensor;

pub use error::Error;
pub use recorder::Recorder;
pub use tensor::Element;

#[cfg(feature = "harness")]
mod checkpoint;
#[cfg(feature = "harness")]
mod commands;
#[cfg(feature = "harness")]
mod diagnosis;
#[cfg(feature = "harness")]
mod extension;
#[cfg(feature = "harness")]
mod host;
#[cfg(feature = "harness")]
mod hunt;
#[cfg(feature = "harness")]
mod judge;
#[cfg(feature = "harness")]
mod limits;
#[cfg(feature = "harness")]
mod operations;
#[cfg(feature = "harness")]
mod plan;
#[cfg(feature = "harness")]
mod ports;
#[cfg(feature = "harness")]
mod references;
#[cfg(feature = "harness")]
mod report;

#[cfg(feature = "harness")]
#[doc(hidden)]
pub use commands::main;

#[cfg(all(test, feature = "harness"))]
#[path = "../tests/unit/mod.rs"]
mod unit;
