//! Other runtimes. Each runs in a child process, which shares nothing with the oracle, and leaves
//! a trace. Their Python halves are in `python/adapters/`.

mod advice;
mod artifact;
pub(super) mod child;
pub mod live;
pub mod llama;
pub mod mlx;
pub mod mlx_lm;
pub mod mlxcel;
pub mod onnx;
pub mod python;
pub mod twin;
pub mod weights;

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use super::{Job, Runtime};
use crate::error::{Result, refuse};

#[derive(Args, Clone, Debug, Default, Serialize)]
pub struct Options {
    /// What the port runs: a GGUF file, an ONNX file, a folder from mlx_lm.convert, an mlxcel capture, or a Python file
    #[arg(long, value_name = "PATH")]
    pub artifact: Option<PathBuf>,
    /// llama.cpp's projector file, which holds the vision tower
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// llama.cpp's type for cached keys and values [default: its own, f16]
    #[arg(long, value_parser = ["f32", "f16", "bf16", "q8_0", "q5_0", "q4_0"], value_name = "TYPE")]
    pub cache_type: Option<String>,
    /// llama.cpp's flash attention [default: its own, auto]
    #[arg(long = "flash-attn", value_parser = ["on", "off", "auto"], value_name = "WHEN")]
    pub flash_attention: Option<String>,
    #[command(flatten)]
    pub live: super::live::Options,
}

impl Options {
    /// Refuses the flags that `runtime` has no use for.
    pub fn check(&self, runtime: &Runtime) -> Result<()> {
        let runs_a_file = [
            llama::RUNTIME.name,
            onnx::RUNTIME.name,
            mlx_lm::RUNTIME.name,
            mlxcel::RUNTIME.name,
            super::stablehlo::RUNTIME.name,
            python::RUNTIME.name,
        ];
        if self.artifact.is_some() && !runs_a_file.contains(&runtime.name) {
            refuse!(
                "--artifact needs the runtime that it is for. Give --port, with one of: {}.",
                runs_a_file.join(", ")
            );
        }
        let has_llama_flag =
            self.mmproj.is_some() || self.cache_type.is_some() || self.flash_attention.is_some();
        if has_llama_flag && runtime.name != llama::RUNTIME.name {
            refuse!("--mmproj, --cache-type and --flash-attn are for --port llama.cpp. Leave them out.");
        }
        Ok(())
    }
}

pub(super) fn refuse_engine_flags(port: &str, job: &Job<'_>) -> Result<()> {
    let engine = &job.iree;
    if engine.fault.is_some()
        || engine.slots.is_some()
        || engine.context.is_some()
        || job.is_replay
        || !job.cases.is_empty()
    {
        refuse!(
            "--case, --fault, --golden, --slots and --context are for the IREE port. Leave them out with --port {port}."
        );
    }
    Ok(())
}
