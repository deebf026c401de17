//! The failing stage as files that need no parity, ready to attach to a bug report. The model's weights
//! may not be the user's to pass on, so these only name them.

use std::fmt::Write;
use std::path::Path;

use rayon::prelude::*;
use serde_json::{Value, json};

use crate::error::Result;
use crate::files::{self, digest, text::shell_word};
use crate::formats::safetensors;
use crate::plan::{INPUT_PREFIX, ProgramListing};
use crate::tensor::Tensor;

const FOLDER: &str = "reproducer";
const SCHEMA: u32 = 1;
const READER: &str = include_str!("../../python/reproducer/read_weights.py");

const FIND_WEIGHTS: &str = r#"# Unless they were copied here, the weights are read from the checkpoint, which an argument may name.
weights=$here/weights
if [ ! -d "$weights" ]; then
  weights=$(mktemp -d)
  trap 'rm -r "$weights"' EXIT
  python3 "$here/read_weights.py" "$weights" "$@"
fi
"#;

/// `are_raw` says that a program takes them, each from a file of its own.
fn name_weights(folder: &Path, weights: &[&(String, Tensor)], are_raw: bool) -> Result<()> {
    if weights.is_empty() {
        return Ok(());
    }
    let entry = |(name, weight): &&(String, Tensor)| {
        json!({
            "name": name,
            "dtype": weight.dtype().numpy_name(),
            "shape": weight.shape(),
            "sha256": digest::of(weight.bytes()),
            "file": are_raw.then(|| ProgramListing::file_of(name)),
        })
    };
    let entries: Vec<Value> = weights.par_iter().map(entry).collect();
    files::write_json(&folder.join("weights.json"), &json!({"schema": SCHEMA, "weights": entries}))?;
    files::write(&folder.join("read_weights.py"), READER)
}

/// For a trace: the module's inputs, and the names of its weights. Gives the folder's name within the report.
pub fn write_tensors(report: &Path, materials: Vec<(String, Tensor)>, expected: &Tensor) -> Result<String> {
    let folder = report.join(FOLDER);
    let (inputs, weights): (Vec<_>, Vec<_>) =
        materials.into_iter().partition(|(name, _)| name.starts_with(INPUT_PREFIX));
    if !inputs.is_empty() {
        safetensors::write(&folder.join("inputs.safetensors"), &inputs)?;
    }
    name_weights(&folder, &Vec::from_iter(&weights), false)?;
    safetensors::write(&folder.join("expected.safetensors"), &[("expected", expected.clone())])?;
    Ok(FOLDER.into())
}

/// For a built-in port: its StableHLO, its inputs as raw arrays, and the lines that run them.
pub fn write_program(report: &Path, listing: &ProgramListing, expected: &Tensor) -> Result<String> {
    let (folder, rows, weights) = (report.join(FOLDER), &listing.rows, Vec::from_iter(listing.weights()));
    files::write(&folder.join("stage.mlir"), &listing.stablehlo)?;
    name_weights(&folder, &weights, true)?;
    let flags: Vec<String> = listing.compile_flags.iter().map(|flag| shell_word(flag)).collect();
    let mut script = format!(
        "#!/bin/sh\n# Runs the failing stage with IREE's own tools. Rows {} to {} of actual.{}.bin, a raw array,\n\
         # are what expected.safetensors should match; the other rows are padding.\n\
         set -e\nhere=$(cd \"$(dirname \"$0\")\" && pwd)\n{}cd \"$here\"\n\
         iree-compile stage.mlir -o stage.vmfb {}\niree-run-module --module=stage.vmfb --device={} --function=main",
        rows.start,
        rows.end - 1,
        listing.output,
        if weights.is_empty() { "" } else { FIND_WEIGHTS },
        flags.join(" "),
        listing.device
    );
    for (name, tensor) in &listing.arguments {
        let file = match name.strip_prefix(INPUT_PREFIX) {
            Some(input) => {
                let file = format!("arguments/{}", ProgramListing::file_of(input));
                files::write(&folder.join(&file), tensor.bytes())?;
                file
            }
            None => format!("\"$weights\"/{}", ProgramListing::file_of(name)),
        };
        let dims: String = tensor.shape().iter().map(|dim| format!("{dim}x")).collect();
        let _ = write!(script, " \\\n  --input={dims}{}=@{file}", tensor.dtype());
    }
    for output in &listing.outputs {
        let _ = write!(script, " \\\n  --output=@actual.{output}.bin");
    }
    files::write(&folder.join("run.sh"), script + "\n")?;
    write_tensors(report, Vec::new(), expected)
}
