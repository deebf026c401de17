//! mlx-vlm, which leaves a built-in family's stages.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::child::{Adapter, Child, ChildRequest};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::files::folders;
use crate::formats::safetensors;
use crate::plan::{Case, Events};
use crate::ports::recorded::Recorded;
use crate::ports::{Candidate, FamilyCases, Heading, Job, Runtime, Started};
use crate::tensor::DType;

const ADAPTER: Adapter = Adapter { name: "mlx", title: "mlx-vlm", package: "parity_mlx" };
pub const RUNTIME: Runtime = Runtime { name: ADAPTER.name, read };
const FAMILIES: [&str; 4] = ["qwen2_5_vl", "qwen2_vl", "youtu_vl", "llava"];

struct Mlx {
    family: Box<dyn FamilyCases>,
    max_patches: Option<usize>,
}

#[derive(Serialize)]
struct MlxJob<'a> {
    family: String,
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
    let is_wanted = |case: &Case| !job.cases.is_empty() || case.requests.len() == 1 && case.name != "video";
    let family = (job.read_family)(job, &is_wanted)?;
    if let Some(case) = family.cases().iter().find(|case| case.requests.len() > 1) {
        refuse!("the {} case checks parity's own engine. Leave it out with --port mlx.", case.name);
    }
    let name = family.heading("", ADAPTER.title).family;
    if !FAMILIES.contains(&name.as_str()) {
        refuse!("--port mlx has no {name}. It has {}.", FAMILIES.join(", "));
    }
    Ok(Box::new(Mlx { family, max_patches: job.max_patches }))
}

impl Candidate for Mlx {
    fn checkpoint(&self) -> &Checkpoint {
        self.family.checkpoint()
    }

    fn heading(&self) -> Heading {
        self.family.heading("", ADAPTER.title)
    }

    fn cases(&self) -> &[Case] {
        self.family.cases()
    }

    fn start<'s>(&'s self, events: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        let (checkpoint, heading) = (self.checkpoint(), self.heading());
        self.family.describe_inputs(events);
        let (child, copy, scratch) = (Child::new(&ADAPTER)?, checkpoint.clean_copy()?, folders::scratch()?);
        let request = |(index, case): (usize, &Case)| {
            child.request(index, &case.requests[0].request, self.family.end_tokens())
        };
        let job = MlxJob {
            family: heading.family,
            folder: copy.path(),
            dtype: heading.dtype,
            max_patches: self.max_patches,
            scratch: scratch.path(),
            result: child.result(),
            requests: self.cases().iter().enumerate().map(request).collect::<Result<_>>()?,
        };
        child.run(&job, events)?;
        let port = Recorded(move |case| {
            self.family.describe_layouts(case, events);
            Ok(safetensors::read(&child.trace(case))?.into_iter().collect())
        });
        Ok(Started { port: Box::new(port), naming: self.family.naming() })
    }
}
