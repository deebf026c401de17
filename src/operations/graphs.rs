//! Keeps each distinct graph that a built-in port runs, in the form that `--port stablehlo` takes.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::files::{self, digest, text::file_name_for};
use crate::formats::safetensors;
use crate::plan::{Flow, Plan, Port, ProgramListing, RequestId, StageId, StageOutput, StageSink};
use crate::ports::stablehlo::Module;
use crate::tensor::Tensor;

pub struct KeepingGraphs<'a> {
    port: Box<dyn Port + 'a>,
    folder: PathBuf,
    /// The digests of the graphs that are kept.
    kept: HashSet<String>,
}

struct Watching<'a> {
    sink: &'a mut dyn StageSink,
    plan: &'a Plan,
    folder: &'a Path,
    kept: &'a mut HashSet<String>,
}

impl<'a> KeepingGraphs<'a> {
    pub fn new(port: Box<dyn Port + 'a>, report: &Path) -> Self {
        Self { port, folder: report.join("graphs"), kept: HashSet::new() }
    }
}

impl Port for KeepingGraphs<'_> {
    fn run(&mut self, plan: &Plan, sink: &mut dyn StageSink) -> Flow {
        self.port.run(plan, &mut Watching { sink, plan, folder: &self.folder, kept: &mut self.kept })
    }
}

fn write(folder: &Path, listing: &ProgramListing) -> Result<()> {
    let module = Module::of_stage(listing, &folder.join("stage.mlir"));
    files::write(&module.path, &listing.stablehlo)?;
    files::write(&folder.join("flags.txt"), module.flags.join("\n") + "\n")?;
    safetensors::write(&folder.join("inputs.safetensors"), &module.inputs)
}

impl StageSink for Watching<'_> {
    fn stage(&mut self, output: StageOutput<'_>) -> Flow<Option<Tensor>> {
        if let Some(listing) = output.source.map(|source| source.program()).transpose()?
            && self.kept.insert(digest::of(&listing.stablehlo))
        {
            let name = format!("{}.{}", self.plan.name, self.plan.name_of(&output.id));
            write(&self.folder.join(file_name_for(&name)), &listing)?;
        }
        self.sink.stage(output)
    }

    fn missing(&mut self, stage: StageId) -> Flow {
        self.sink.missing(stage)
    }

    fn token(&mut self, request: RequestId, token: u32) -> Flow<u32> {
        self.sink.token(request, token)
    }

    fn wants(&mut self, request: RequestId) -> Flow<bool> {
        self.sink.wants(request)
    }
}
