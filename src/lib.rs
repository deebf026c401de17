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
mod cli;
#[cfg(feature = "harness")]
mod diagnosis;
#[cfg(feature = "harness")]
mod extension;
#[cfg(feature = "harness")]
mod fixture;
#[cfg(feature = "harness")]
mod gate;
#[cfg(feature = "harness")]
mod golden;
#[cfg(feature = "harness")]
mod host;
#[cfg(feature = "harness")]
mod judge;
#[cfg(feature = "harness")]
mod limits;
#[cfg(feature = "harness")]
mod oracle;
#[cfg(feature = "harness")]
mod port;
#[cfg(feature = "harness")]
mod report;
#[cfg(feature = "harness")]
mod request;
#[cfg(feature = "harness")]
mod run;
#[cfg(feature = "harness")]
mod serve;
#[cfg(feature = "harness")]
mod stage;
#[cfg(feature = "harness")]
mod trace;

#[cfg(feature = "harness")]
#[doc(hidden)]
pub use cli::main;

#[cfg(all(test, feature = "harness"))]
#[path = "../tests/unit/mod.rs"]
mod unit;
