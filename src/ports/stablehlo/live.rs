//! A model's module with dynamic shapes, called on whatever inputs a hunt chooses.

use serde_json::json;

use super::Module;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::files::{self, digest, folders};
use crate::formats::safetensors;
use crate::host;
use crate::plan::Events;
use crate::ports::adapter::child::{Adapter, Child};
use crate::ports::adapter::live::LiveChild;
use crate::ports::iree::runtime::{Compiler, IREE_VERSION};
use crate::ports::live::{Live, StepPort};
use crate::ports::{Candidate, Heading, Job, Started, adapter};
use crate::tensor::DType;

const ADAPTER: Adapter = Adapter { name: "stablehlo", title: "the module", package: "parity_stablehlo" };

struct LiveModule {
    module: Module,
    checkpoint: Checkpoint,
    family: String,
}

pub fn read(job: &Job<'_>) -> Result<Box<dyn Candidate>> {
    adapter::refuse_engine_flags(ADAPTER.name, job)?;
    let module = Module::read(job.adapter.artifact.as_deref(), job.module, &job.iree.target)?;
    let checkpoint = (job.open_checkpoint)()?;
    checkpoint.shards()?;
    Ok(Box::new(LiveModule { module, family: (job.family_name)(&checkpoint)?, checkpoint }))
}

impl Candidate for LiveModule {
    fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    fn heading(&self) -> Heading {
        let subject = format!("{} on IREE's {}", self.module.path.display(), self.module.device);
        Heading { family: self.family.clone(), dtype: DType::F32, subject, short_name: ADAPTER.name.into() }
    }

    fn start<'s>(&'s self, _: &'s dyn Events, _: &dyn Fn() -> bool) -> Result<Started<'s>> {
        Err(Error::Environment("a module has no inputs of its own, so it runs only live.".into()))
    }

    fn live<'s>(&'s self, _: &'s dyn Events) -> Result<Live<'s>> {
        let (module, scratch) = (&self.module, folders::scratch()?);
        files::write(&scratch.path().join("module"), module.contents.bytes())?;
        if let Some((_, program)) = &module.compiled {
            files::write(&scratch.path().join("program"), program.bytes())?;
        }
        safetensors::write(&scratch.path().join("weights"), &self.checkpoint.readable_tensors()?)?;
        let job = json!({
            "folder": scratch.path().to_string_lossy(),
            "path": module.path.to_string_lossy(),
            "entry": module.entry,
            "compiler": Compiler::locate()?.join("iree-compile").to_string_lossy(),
            "version": IREE_VERSION,
            "flags": module.flags,
            "device": module.device,
            "threads": host::threads(),
        });
        let child = LiveChild::start(Child::new(&ADAPTER)?, &job, None, vec![scratch])?;
        let digest = Some(digest::of(module.contents.bytes()));
        Ok(Live::Steps(Box::new(StepPort { child, map: None, weights: None, digest })))
    }
}
