//! The systems under test, and the registry that `--port` chooses from. Nothing here knows of the
//! oracle or the judge.

pub mod adapter;
pub mod dump;
pub mod iree;
pub mod live;
pub mod openai;
pub mod recorded;
pub mod stablehlo;
pub mod trace;

use std::collections::BTreeMap;
use std::path::Path;

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::plan::request::{Picture, Request};
use crate::plan::weights::WeightFile;
use crate::plan::{Case, Events, Identity, Naming, Pairing, Port, Tolerance, TracedCase};
use crate::tensor::{DType, Tensor};

/// A way to run a model.
#[derive(Debug)]
pub struct Runtime {
    /// The value of `--port`.
    pub name: &'static str,
    /// Reads and checks all that it can without starting anything native.
    pub read: fn(&Job<'_>) -> Result<Box<dyn Candidate>>,
}

/// The first is the default. [`trace::RUNTIME`] is chosen by `--trace`.
pub const RUNTIMES: [&Runtime; 9] = [
    &iree::RUNTIME,
    &adapter::mlx::RUNTIME,
    &adapter::mlx_lm::RUNTIME,
    &adapter::llama::RUNTIME,
    &adapter::onnx::RUNTIME,
    &adapter::mlxcel::RUNTIME,
    &stablehlo::RUNTIME,
    &openai::RUNTIME,
    &adapter::python::RUNTIME,
];

/// What the user asked of a runtime. One that has no use for a setting refuses it.
pub struct Job<'a> {
    /// It may download, so a runtime reads its own files first.
    pub open_checkpoint: &'a dyn Fn() -> Result<Checkpoint>,
    /// Refuses a file that is no whole picture, for a runtime that hands it on undecoded.
    pub check_picture: fn(&Picture) -> Result<()>,
    /// What a report calls the model's kind.
    pub family_name: fn(&Checkpoint) -> Result<String>,
    /// Reads the model as a built-in family, with those of its cases that are wanted.
    pub read_family: fn(&Job<'_>, IsWanted<'_>) -> Result<Box<dyn FamilyCases>>,
    pub dtype: Option<DType>,
    /// From `--prompt`, `--image` and `--video`.
    pub request: Option<Request>,
    /// The built-in cases that are named.
    pub cases: &'a [String],
    pub max_new_tokens: Option<usize>,
    pub max_patches: Option<usize>,
    /// From `--atol` and `--rtol`.
    pub tolerance: Option<Tolerance>,
    /// Whether the reference is a golden, whose tensors the port must be able to go on from.
    pub is_replay: bool,
    /// Whether parity chooses its inputs, as in a hunt.
    pub is_driven: bool,
    pub iree: iree::Options<'a>,
    pub adapter: &'a adapter::Options,
    pub module: &'a stablehlo::Options,
    pub trace: Option<&'a Path>,
    pub map: Option<&'a Path>,
    pub weights: Option<&'a Path>,
}

/// What a report's first line says of a system under test.
pub struct Heading {
    pub family: String,
    pub dtype: DType,
    /// As in "the llava port in bf16 on IREE".
    pub subject: String,
    /// Goes into the name of the report's folder.
    pub short_name: String,
}

pub type IsWanted<'a> = &'a dyn Fn(&Case) -> bool;

/// A built-in family's cases, for any runtime that gives that family's stages.
pub trait FamilyCases {
    fn checkpoint(&self) -> &Checkpoint;
    fn cases(&self) -> &[Case];
    fn end_tokens(&self) -> &[u32];
    /// `variant` follows "the llava port".
    fn heading(&self, variant: &str, runtime: &str) -> Heading;
    fn naming(&self) -> Naming<'_>;
    fn describe_inputs(&self, events: &dyn Events);
    fn describe_layouts(&self, case: usize, events: &dyn Events);
}

/// What `parity capture` tells a porter: the names to use and the inputs to feed. It gives no result.
pub trait Guide {
    /// The model's own name for each of the checkpoint's tensors that it loads.
    fn parameters(&self, shapes: Vec<(String, Option<Vec<usize>>)>) -> Result<BTreeMap<String, String>>;
    fn inputs(&self, request: &Request) -> Result<Vec<(String, Tensor)>>;
    /// For a trace with names that are not the model's.
    fn pair_by_value(&self, case: &TracedCase) -> Result<Option<Pairing>>;
    /// Writes the map to `file` in the report's folder.
    fn keep_pairing(&self, pairing: &Pairing, case: &str, file: &str) -> Result<()>;
}

/// A system under test that has been read, and has not started.
pub trait Candidate {
    fn checkpoint(&self) -> &Checkpoint;
    fn heading(&self) -> Heading;

    /// Its built-in or custom cases, for a lock file to check.
    fn cases(&self) -> &[Case] {
        &[]
    }

    /// The weights that it runs on, where those are not the checkpoint's own files.
    fn weights(&self, _events: &dyn Events) -> Result<Option<&WeightFile>> {
        Ok(None)
    }

    /// The cases that are parity's own output, and no port's.
    fn own_captures(&self) -> Vec<String> {
        Vec::new()
    }

    fn identities(&self) -> &[Identity] {
        &[]
    }

    /// Asks what it needs to know of the model, before it starts.
    fn consult(&self, _guide: &dyn Guide) -> Result<()> {
        Ok(())
    }

    /// The name of its first case, in which its weights and identities are judged.
    fn first_case(&self) -> &str {
        trace::RUNTIME.name
    }

    /// Does what may take long: compiling, or running a child process. `has_time` says whether the
    /// reference is still starting, so that work done ahead costs nothing.
    fn start<'s>(&'s self, events: &'s dyn Events, has_time: &dyn Fn() -> bool) -> Result<Started<'s>>;

    /// Starts it in place of [`Self::start`], to stay loaded for inputs that parity chooses.
    fn live<'s>(&'s self, _events: &'s dyn Events) -> Result<live::Live<'s>> {
        Err(live::cannot_be_driven())
    }

    /// Every stage passed, against a reference of this origin.
    fn passed(&self, _origin: &str) -> Result<()> {
        Ok(())
    }
}

pub struct Started<'s> {
    pub port: Box<dyn Port + 's>,
    pub naming: Naming<'s>,
}
