//! A user's own StableHLO module, with its inputs. `operations/` runs and judges it.

mod live;

use std::path::{Path, PathBuf};

use clap::Args;

use super::iree::runtime::Target;
use super::{Runtime, trace};
use crate::error::{Result, refuse};
use crate::files::text;
use crate::formats::dump::Dump;
use crate::formats::map_file;
use crate::plan::ProgramListing;
use crate::tensor::{DType, Tensor};

pub const RUNTIME: Runtime = Runtime { name: "stablehlo", read: live::read };

const BYTECODE_MAGIC: &[u8] = b"ML\xefR";
const MODULE_EXTENSIONS: [&str; 3] = ["mlir", "mlirbc", "stablehlo"];
const COMPILED_EXTENSION: &str = "vmfb";

#[derive(Args, Clone, Debug, Default)]
#[group(id = "stablehlo")]
pub struct Options {
    /// A StableHLO module's arguments: a tensor file, with arg0, arg1, ... or their own names. For another port, a trace whose inputs it replays
    #[arg(long, value_name = "FILE")]
    pub inputs: Option<PathBuf>,
    /// The module's function to run [default: main, or the only public one]
    #[arg(long, value_name = "NAME")]
    pub entry: Option<String>,
}

impl Options {
    pub fn check(&self, runtime: &Runtime) -> Result<()> {
        let has_no_use = self.inputs.is_some() && runtime.name == trace::RUNTIME.name;
        if has_no_use || self.entry.is_some() && runtime.name != RUNTIME.name {
            refuse!("--inputs and --entry are for --port stablehlo. Give that, or leave them out.");
        }
        Ok(())
    }
}

/// A module, and all that is needed to run it.
pub struct Module {
    pub path: PathBuf,
    /// Bytecode, or text in UTF-8.
    pub contents: Tensor,
    /// The `.vmfb` beside it.
    pub compiled: Option<(PathBuf, Tensor)>,
    pub entry: Option<String>,
    pub inputs: Vec<(String, Tensor)>,
    pub flags: Vec<String>,
    /// Those of `flags` that the user chose.
    pub own_flags: Vec<String>,
    pub device: &'static str,
}

fn bytes_of(path: &Path) -> Result<Tensor> {
    let storage = map_file(path)?;
    let length = (*storage).as_ref().len();
    Tensor::view(DType::U8, &[length], storage, 0..length)
}

fn text_as_bytes(text: String) -> Tensor {
    Tensor::new(&[text.len()], text.into_bytes())
}

fn contents_of(path: &Path) -> Result<Tensor> {
    let stored = bytes_of(path)?;
    if stored.bytes().starts_with(BYTECODE_MAGIC) {
        return Ok(stored);
    }
    let decoded = text::refuse_lfs_pointer(stored.bytes()).and_then(|()| text::decode(stored.bytes()));
    decoded.map(text_as_bytes).map_err(|error| {
        error.about(format_args!("{} is neither MLIR's bytecode nor its text", path.display()))
    })
}

/// `--artifact` may name either of a module and its compiled program.
fn module_of(artifact: &Path) -> Result<PathBuf> {
    if artifact.extension().is_none_or(|extension| extension != COMPILED_EXTENSION) {
        return Ok(artifact.to_owned());
    }
    bytes_of(artifact)?;
    let beside = MODULE_EXTENSIONS.map(|extension| artifact.with_extension(extension));
    match beside.iter().find(|path| path.exists()) {
        Some(module) => Ok(module.clone()),
        None => refuse!(
            "{} is judged against the module that it was compiled from. Put that beside it, as {}.",
            artifact.display(),
            beside[0].display()
        ),
    }
}

impl Module {
    pub fn read(artifact: Option<&Path>, options: &Options, target: &Target) -> Result<Self> {
        let Some(artifact) = artifact else {
            refuse!("--port stablehlo runs a StableHLO module. Name it with --artifact.");
        };
        let path = module_of(artifact)?;
        let contents = contents_of(&path)?;
        let compiled = Some(path.with_extension(COMPILED_EXTENSION)).filter(|compiled| compiled.exists());
        let inputs = options.inputs.as_deref().map(|inputs| Dump::open(inputs)?.tensors());
        Ok(Self {
            contents,
            compiled: compiled.map(|path| bytes_of(&path).map(|bytes| (path, bytes))).transpose()?,
            entry: options.entry.clone(),
            inputs: inputs.transpose()?.unwrap_or_default(),
            flags: target.untuned_flags(),
            own_flags: target.extra_flags.clone(),
            device: target.device.name(),
            path,
        })
    }

    /// One stage of a built-in port. `path` is where its text has been written.
    pub fn of_stage(listing: &ProgramListing, path: &Path) -> Self {
        let inputs = listing.arguments.iter().enumerate();
        Self {
            path: path.to_owned(),
            contents: text_as_bytes(listing.stablehlo.clone()),
            compiled: None,
            entry: None,
            inputs: inputs.map(|(at, (_, tensor))| (format!("arg{at}"), tensor.clone())).collect(),
            flags: listing.compile_flags.clone(),
            own_flags: listing.own_flags.clone(),
            device: listing.device,
        }
    }
}
