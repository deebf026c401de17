//! Starts Python, or joins the interpreter that loaded parity, and imports the oracle.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use super::embedding::{initialise, is_running};
use super::endpoint::{Endpoint, explain};
use super::importer::import_root;
use super::messages::{Start, UseDevice};
use crate::error::{Error, Result};
use crate::host::python::Versions;
use crate::host::{self, python};

const REQUIREMENTS: &str = env!("PARITY_ORACLE_REQUIREMENTS");

pub struct Interpreter {
    pub(super) root: Endpoint,
    pub executable: PathBuf,
    pub versions: Versions,
}

static STARTED: OnceLock<Result<Interpreter>> = OnceLock::new();
/// Whether transformers is imported at the start, while Rust has other work, and not with the first model.
static IMPORTS_TRANSFORMERS: AtomicBool = AtomicBool::new(true);
static KEEPS_PRODUCTS: AtomicBool = AtomicBool::new(false);
static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

impl Interpreter {
    /// Picks another environment for the oracle. It must come before any other use.
    pub fn choose(executable: &Path) -> Result<()> {
        let executable =
            if executable.is_dir() { executable.join("bin/python") } else { executable.to_owned() };
        let executable =
            std::path::absolute(&executable).map_err(|cause| Error::reading(&executable, cause))?;
        if is_running() && executable != python::running().unwrap_or_else(python::executable) {
            return Err(Error::Environment(format!(
                "Python is already running. Start parity as `{} -m parity`.",
                executable.display()
            )));
        }
        let _ = CHOSEN.set(executable);
        Ok(())
    }

    /// For a run whose reference is a plain torch module. It must come before any other use.
    pub fn leave_out_transformers() {
        IMPORTS_TRANSFORMERS.store(false, Ordering::Relaxed);
    }

    /// For a process that judges one model again and again. It must come before any other use.
    pub fn keep_products() {
        KEEPS_PRODUCTS.store(true, Ordering::Relaxed);
    }

    /// The imports take seconds, so a run starts them first and prepares the port meanwhile.
    pub fn start_in_background() {
        // Imports recurse deeply. If the thread cannot start, the first use does the work.
        let _ = std::thread::Builder::new().stack_size(32 << 20).spawn(|| drop(Self::get()));
    }

    pub fn is_ready() -> bool {
        STARTED.get().is_some()
    }

    pub fn get() -> Result<&'static Self> {
        let _timing = host::stopwatch::Work::PythonStart.start();
        STARTED.get_or_init(Self::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Self> {
        let executable = CHOSEN.get().cloned().unwrap_or_else(python::executable);
        if !is_running() {
            initialise(&executable)?;
        }
        let root = Python::attach(|py| {
            import_root(py, IMPORTS_TRANSFORMERS.load(Ordering::Relaxed)).map(Endpoint::new).map_err(
                |cause| {
                    let what = if cause.is_instance_of::<PyImportError>(py) {
                        cause.to_string()
                    } else {
                        explain(py, &cause).to_string()
                    };
                    Error::Environment(format!(
                        "the oracle cannot start: {what}. {}",
                        python::install_hint(&executable, REQUIREMENTS)
                    ))
                },
            )
        })?;
        let keeps_products = KEEPS_PRODUCTS.load(Ordering::Relaxed);
        let mut versions = root.ask(&Start { threads: host::threads(), keeps_products })?;
        versions
            .insert("python".into(), Python::version_str().split(' ').next().unwrap_or_default().to_owned());
        Ok(Self { root, executable, versions })
    }

    /// Where the oracle multiplies: `cpu` or `cuda`.
    pub fn use_device(&self, name: &str) -> Result<()> {
        self.root.ask(&UseDevice { name: name.to_owned() })
    }

    /// The built-in families' oracles need transformers 5; a trace can do with an older one.
    pub fn require_current(&self) -> Result<()> {
        let version = self.versions.get("transformers").map_or("missing", String::as_str);
        match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
            Some(5..) => Ok(()),
            _ => Err(Error::Environment(format!(
                "transformers is {version}, and the built-in families need version 5. {}",
                python::install_hint(&self.executable, REQUIREMENTS)
            ))),
        }
    }
}
