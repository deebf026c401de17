//! mlx-vlm as the system under test. It runs in a child process, which shares nothing with the
//! oracle, and leaves every stage in a file. The Python half is `mlx_port/`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, refuse};
use crate::files::{self, folders, text};
use crate::formats::safetensors;
use crate::host::python;
use crate::oracle::Versions;
use crate::request::{Picture, Request};
use crate::stage::{Flow, StageOutput, StageSink, Subject};
use crate::tensor::{DType, Tensor};

static SOURCES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/mlx_port/parity_mlx");
const START: &str =
    "import sys; sys.path.append(sys.argv[1]); import parity_mlx; parity_mlx.main(sys.argv[2])";
const FAMILIES: [&str; 4] = ["qwen2_5_vl", "qwen2_vl", "youtu_vl", "llava"];

pub struct MlxJob<'a> {
    pub checkpoint: &'a Checkpoint,
    pub family: &'a str,
    pub dtype: DType,
    pub max_patches: Option<usize>,
    pub end_tokens: &'a [u32],
    pub requests: Vec<&'a Request>,
}

#[derive(Serialize, Deserialize)]
pub struct MlxFacts {
    pub versions: Versions,
    /// What had to be changed in a copy of the checkpoint for mlx-vlm to load it.
    pub changes: Vec<String>,
}

pub struct MlxRun {
    pub facts: MlxFacts,
    folder: TempDir,
}

fn output_file(folder: &Path, request: usize) -> PathBuf {
    folder.join(format!("{request}.safetensors"))
}

pub fn check_family(family: &str) -> Result<()> {
    if !FAMILIES.contains(&family) {
        refuse!("--port mlx has no {family}. It has {}.", FAMILIES.join(", "));
    }
    Ok(())
}

impl MlxJob<'_> {
    pub fn run(&self) -> Result<MlxRun> {
        let (folder, checkpoint, scratch) =
            (folders::scratch()?, self.checkpoint.clean_copy()?, folders::scratch()?);
        let root = folder.path();
        SOURCES
            .files()
            .try_for_each(|file| files::write(&root.join("parity_mlx").join(file.path()), file.contents()))?;
        let mut requests = Vec::new();
        for (index, request) in self.requests.iter().enumerate() {
            let save = |kind: &str, pictures: &[Picture]| {
                let path = |at: usize| root.join(format!("{index}-{kind}-{at}"));
                (0..pictures.len())
                    .map(|at| files::write(&path(at), &pictures[at].bytes).map(|()| path(at)))
                    .collect::<Result<Vec<_>>>()
            };
            requests.push(json!({
                "conversation": request.conversation(true),
                "pictures": save("picture", &request.pictures)?,
                "video": save("frame", request.video.as_ref().map_or(&[], |video| &video.files))?,
                "fps": request.video.as_ref().map_or(0.0, |video| video.fps),
                "patch_cap": request.patch_cap,
                "max_new_tokens": request.max_new_tokens,
                "end_tokens": self.end_tokens,
                "out": output_file(root, index),
            }));
        }
        let (job, result) = (root.join("job.json"), root.join("result.json"));
        let description = json!({
            "family": self.family,
            "folder": checkpoint.path(),
            "dtype": self.dtype,
            "max_patches": self.max_patches,
            "scratch": scratch.path(),
            "result": result,
            "requests": requests,
        });
        files::write_json(&job, &description)?;
        python::run_script(&python::executable(), START, &[&root.to_string_lossy(), &job.to_string_lossy()])
            .map_err(|error| error.about("mlx-vlm"))?;
        Ok(MlxRun { facts: text::read_json(&result)?, folder })
    }
}

impl MlxRun {
    /// `prompt_stages` are the names that the reference expects, up to the first logits.
    pub fn request(&self, index: usize, prompt_stages: Vec<String>) -> Result<MlxRequest> {
        Ok(MlxRequest {
            tensors: safetensors::read(&output_file(self.folder.path(), index))?.into_iter().collect(),
            prompt_stages,
        })
    }
}

pub struct MlxRequest {
    tensors: HashMap<String, Tensor>,
    prompt_stages: Vec<String>,
}

impl Subject for MlxRequest {
    fn run(&mut self, sink: &mut dyn StageSink) -> Flow {
        let find = |name: &str| {
            self.tensors
                .get(name)
                .cloned()
                .ok_or_else(|| Error::Environment(format!("mlx-vlm gave no `{name}`.")))
        };
        let give = |sink: &mut dyn StageSink, name: &str| {
            sink.stage(StageOutput { request: 0, name, label: None, tensor: find(name)?, source: None })
        };
        let repeated = self
            .prompt_stages
            .iter()
            .skip_while(|name| *name != "text.layer.0")
            .map(|name| name.trim_start_matches("text."));
        for (step, token) in find("tokens")?.to_indexes().into_iter().enumerate() {
            let names = match step.checked_sub(1) {
                None => self.prompt_stages.clone(),
                Some(later) => repeated.clone().map(|name| format!("decode.{later}.{name}")).collect(),
            };
            names.iter().try_for_each(|name| give(sink, name).map(drop))?;
            sink.token(0, token as u32)?;
        }
        give(sink, "tokens").map(drop)
    }
}
