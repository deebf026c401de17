//! mlx-vlm, which leaves a built-in family's stages.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::child::{Adapter, Child, ChildRequest};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::files::folders;
use crate::formats::safetensors;
use crate::plan::{Case, Events};
use crate::ports::iree::FamilyJob;
use crate::ports::iree::fixture::cases::LIFECYCLE;
use crate::ports::recorded::Recorded;
use crate::ports::{Candidate, Heading, Job, Runtime, Started};
use crate::tensor::DType;

const ADAPTER: Adapter = Adapter { name: "mlx", title: "mlx-vlm", package: "parity_mlx" };
pub const RUNTIME: Runtime = Runtime { name: ADAPTER.name, read };
const FAMILIES: [&str; 4] = ["qwen2_5_vl", "qwen2_vl", "youtu_vl", "llava"];

struct Mlx(FamilyJob);

#[derive(Serialize)]
struct MlxJob<'a> {
    family: &'static str,
    folder: &'a Path,
    dtype: DType,
    max_patches: Option<usize>,
    scratch: &'a Path,
    result: PathBuf,
    requests: Vec<ChildRequest>,
}

fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    if job.iree.fault.is_some() || job.is_replay {
        refuse!("--fault and --golden are for the IREE port. Leave them out with --port mlx.");
    }
    if job.cases.iter().any(|name| name == LIFECYCLE) {
        refuse!("the lifecycle case checks parity's own engine. Leave it out with --port mlx.");
    }
    let is_wanted = |case: &Case| !job.cases.is_empty() || ![LIFECYCLE, "video"].contains(&case.name);
    let read = FamilyJob::read(job, None, is_wanted)?;
    let family = read.model.family.name;
    if !FAMILIES.contains(&family) {
        refuse!("--port mlx has no {family}. It has {}.", FAMILIES.join(", "));
    }
    Ok(Box::new(Mlx(read)))
}

impl Candidate for Mlx {
    fn checkpoint(&self) -> &Checkpoint {
        &self.0.checkpoint
    }

    fn heading(&self) -> Heading {
        self.0.heading("", ADAPTER.title)
    }

    fn cases(&self) -> &[Case] {
        &self.0.cases
    }

    fn start<'s>(&'s self, events: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        let FamilyJob { checkpoint, model, cases, max_patches, .. } = &self.0;
        self.0.describe_inputs(events);
        let (child, copy, scratch) = (Child::new(&ADAPTER)?, checkpoint.clean_copy()?, folders::scratch()?);
        let request = |(index, case): (usize, &Case)| {
            child.request(index, &case.requests[0].request, &model.prompter.end_tokens)
        };
        let job = MlxJob {
            family: model.family.name,
            folder: copy.path(),
            dtype: model.dtype,
            max_patches: *max_patches,
            scratch: scratch.path(),
            result: child.result(),
            requests: cases.iter().enumerate().map(request).collect::<Result<_>>()?,
        };
        child.run(&job, events)?;
        let port = Recorded(move |case| {
            self.0.describe_layouts(case, events);
            Ok(safetensors::read(&child.trace(case))?.into_iter().collect())
        });
        Ok(Started { port: Box::new(port), naming: self.0.naming() })
    }
}
