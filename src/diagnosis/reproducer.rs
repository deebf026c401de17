//! The failing stage as files that need no parity, ready to attach to a bug report.

use std::fmt::Write;
use std::path::Path;

use crate::error::Result;
use crate::files::{self, text::file_name_for, text::shell_word};
use crate::formats::safetensors;
use crate::plan::ProgramListing;
use crate::tensor::Tensor;

const FOLDER: &str = "reproducer";

/// For a trace: the module's inputs and weights. Gives the folder's name within the report.
pub fn write_tensors(report: &Path, materials: Vec<(String, Tensor)>, expected: &Tensor) -> Result<String> {
    let (inputs, weights): (Vec<_>, Vec<_>) =
        materials.into_iter().partition(|(name, _)| name.starts_with("input."));
    for (file, tensors) in
        [("inputs", inputs), ("weights", weights), ("expected", vec![("expected".into(), expected.clone())])]
    {
        if !tensors.is_empty() {
            safetensors::write(&report.join(FOLDER).join(format!("{file}.safetensors")), &tensors)?;
        }
    }
    Ok(FOLDER.into())
}

/// For a built-in port: its StableHLO, its arguments as raw arrays, and the lines that run them.
pub fn write_program(report: &Path, listing: &ProgramListing, expected: &Tensor) -> Result<String> {
    let (folder, rows) = (report.join(FOLDER), &listing.rows);
    files::write(&folder.join("stage.mlir"), &listing.stablehlo)?;
    let flags: Vec<String> = listing.compile_flags.iter().map(|flag| shell_word(flag)).collect();
    let mut script = format!(
        "#!/bin/sh\n# Runs the failing stage with IREE's own tools. Rows {} to {} of actual.{}.bin, a raw array,\n\
         # are what expected.safetensors should match; the other rows are padding.\nset -e\ncd \"$(dirname \"$0\")\"\n\
         iree-compile stage.mlir -o stage.vmfb {}\niree-run-module --module=stage.vmfb --device={} --function=main",
        rows.start,
        rows.end - 1,
        listing.output,
        flags.join(" "),
        listing.device
    );
    for (name, tensor) in &listing.arguments {
        let (file, dims) = (
            format!("arguments/{}.bin", file_name_for(name)),
            tensor.shape().iter().map(|dim| format!("{dim}x")),
        );
        files::write(&folder.join(&file), tensor.bytes())?;
        let _ = write!(script, " \\\n  --input={}{}=@{file}", dims.collect::<String>(), tensor.dtype());
    }
    for output in &listing.outputs {
        let _ = write!(script, " \\\n  --output=@actual.{output}.bin");
    }
    files::write(&folder.join("run.sh"), script + "\n")?;
    write_tensors(report, Vec::new(), expected)
}
