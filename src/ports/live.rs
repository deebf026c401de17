//! A port that stays loaded, and runs whatever inputs parity chooses.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::adapter::live::LiveChild;
use super::iree::LiveEngine;
use super::{Runtime, adapter};
use crate::error::{Error, Result, refuse};
use crate::limits;
use crate::tensor::Tensor;

/// A kind of input that a port may not take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    Batches,
    Padding,
    Chunks,
    Decode,
    Pictures,
    SpecialTokens,
}

#[derive(Args, Clone, Debug, Default, Serialize)]
#[group(id = "live")]
pub struct Options {
    /// The Python environment that --port python runs in, which needs only numpy [default: parity's own]
    #[arg(long, value_name = "PATH")]
    pub port_python: Option<PathBuf>,
    /// Kinds of input that the port does not take; may be repeated
    #[arg(long, value_enum, value_delimiter = ',', value_name = "KIND")]
    pub without: Vec<Feature>,
    /// The longest sequence to give the port
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=limits::CONTEXT_TOKENS as i64), value_name = "N")]
    pub max_tokens: Option<u32>,
    /// A forward call that takes longer has hung [default: from the calls before it]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub step_seconds: Option<u32>,
}

impl Options {
    pub fn check(&self, runtime: &Runtime, is_driven: bool) -> Result<()> {
        if self.port_python.is_some() && runtime.name != adapter::python::RUNTIME.name {
            refuse!("--port-python is for --port python. Give that, or leave it out.");
        }
        if !is_driven && (!self.without.is_empty() || self.max_tokens.or(self.step_seconds).is_some()) {
            refuse!(
                "--without, --max-tokens and --step-seconds are for a hunt, or --port python. Leave them out."
            );
        }
        Ok(())
    }
}

pub fn cannot_be_driven() -> Error {
    Error::Input(
        "parity cannot choose this port's inputs. Call its runtime from a Python port's `step`, and give --port python."
            .into(),
    )
}

pub enum Live<'s> {
    /// It runs one forward call at a time, and gives tensors that are named as in a trace.
    Steps(Box<StepPort>),
    /// A built-in family's engine, which takes text and pictures.
    Engine(Box<LiveEngine<'s>>),
}

pub struct StepPort {
    pub child: LiveChild,
    /// The user's own.
    pub map: Option<PathBuf>,
    /// Those that it runs on, where they are not the checkpoint's.
    pub weights: Option<Vec<(String, Tensor)>>,
    /// The hash of what it runs.
    pub digest: Option<String>,
}

impl std::fmt::Display for Feature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            &self.to_possible_value().map(|value| value.get_name().replace('-', " ")).unwrap_or_default(),
        )
    }
}
