//! Starts Python, or joins the interpreter that loaded parity, and imports the oracle.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use include_dir::{Dir, include_dir};
use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::endpoint::{Endpoint, explain};
use super::messages::{Start, UseDevice};
use crate::error::{Error, Result};
use crate::host::python::Versions;
use crate::host::{self, python};

static SOURCES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/oracle_py/parity_oracle");
const IMPORTER: &str = include_str!("../../../oracle_py/importer.py");
const REQUIREMENTS: &str = env!("PARITY_ORACLE_REQUIREMENTS");

pub struct Interpreter {
    pub(super) root: Endpoint,
    pub executable: PathBuf,
    pub versions: Versions,
}

static STARTED: OnceLock<Result<Interpreter>> = OnceLock::new();
/// Whether transformers is imported at the start, while Rust has other work, and not with the first model.
static IMPORTS_TRANSFORMERS: AtomicBool = AtomicBool::new(true);
static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

fn sources(folder: &Dir<'static>, into: &mut BTreeMap<String, &'static str>) {
    let python_files =
        folder.files().filter(|file| file.path().extension().is_some_and(|extension| extension == "py"));
    into.extend(python_files.filter_map(|file| {
        Some((format!("parity_oracle/{}", file.path().display()), file.contents_utf8()?))
    }));
    folder.dirs().for_each(|child| sources(child, into));
}

fn is_running() -> bool {
    // SAFETY: this may be called at any time, from any thread.
    unsafe { ffi::Py_IsInitialized() != 0 }
}

/// Python finds a virtual environment by where its executable is.
fn initialise(executable: &Path) -> Result<()> {
    let found = python::run_script(executable, "import sys; print('%d.%d' % sys.version_info[:2])", &[])?;
    // SAFETY: the version is a static C string, which may be read before Python starts.
    let linked = unsafe { CStr::from_ptr(ffi::Py_GetVersion()) }.to_string_lossy();
    let linked = linked.split('.').take(2).collect::<Vec<_>>().join(".");
    if found != linked {
        let message = format!(
            "{} is Python {found}, and parity was built for {linked}. Give an environment of Python {linked}.",
            executable.display()
        );
        return Err(Error::Environment(message));
    }
    let path = CString::new(executable.as_os_str().as_bytes()).unwrap_or_default();
    let mut config = MaybeUninit::<ffi::PyConfig>::uninit();
    // SAFETY: this is CPython's documented embedding sequence. `PyConfig_InitPythonConfig` fills
    // the whole struct before any field is touched, `path` outlives the call that copies it, and
    // `STARTED` lets one thread in, once. The lock is released so that any thread may attach.
    let started = unsafe {
        let config = config.as_mut_ptr();
        ffi::PyConfig_InitPythonConfig(config);
        (*config).install_signal_handlers = 0;
        (*config).parse_argv = 0;
        ffi::PyConfig_SetBytesString(config, &raw mut (*config).program_name, path.as_ptr());
        let status = ffi::Py_InitializeFromConfig(config);
        ffi::PyConfig_Clear(config);
        let started = ffi::PyStatus_Exception(status) == 0;
        if started {
            ffi::PyEval_SaveThread();
        }
        started
    };
    let message = || {
        format!("Python did not start from {}. Unset PYTHONHOME, or set PARITY_PYTHON.", executable.display())
    };
    if started { Ok(()) } else { Err(Error::Environment(message())) }
}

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

    /// The imports take seconds, so a run starts them first and prepares the port meanwhile.
    pub fn start_in_background() {
        let variables = python::CopiedVariables::take();
        // Imports recurse deeply. If the thread cannot start, the first use does the work.
        let _ = std::thread::Builder::new().stack_size(32 << 20).spawn(|| drop((Self::get(), variables)));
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
            let mut files = BTreeMap::new();
            sources(&SOURCES, &mut files);
            let importer = PyModule::from_code(
                py,
                &CString::new(IMPORTER).unwrap_or_default(),
                c"importer.py",
                c"parity_importer",
            );
            importer
                .and_then(|importer| {
                    importer.call_method1("root", (files, IMPORTS_TRANSFORMERS.load(Ordering::Relaxed)))
                })
                .map(Endpoint::new)
                .map_err(|cause| {
                    let what = if cause.is_instance_of::<PyImportError>(py) {
                        cause.to_string()
                    } else {
                        explain(py, &cause).to_string()
                    };
                    Error::Environment(format!(
                        "the oracle cannot start: {what}. {}",
                        python::install_hint(&executable, REQUIREMENTS)
                    ))
                })
        })?;
        let mut versions = root.ask(&Start { threads: host::threads() })?;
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
