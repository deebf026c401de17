//! Starts Python inside the `parity` binary.

use std::path::Path;

use pyo3::ffi;

use crate::error::{Error, Result};

pub fn is_running() -> bool {
    // SAFETY: this may be called at any time, from any thread.
    unsafe { ffi::Py_IsInitialized() != 0 }
}

/// Python finds a virtual environment by where its executable is.
#[cfg(not(Py_LIMITED_API))]
pub fn initialise(executable: &Path) -> Result<()> {
    use std::ffi::{CStr, CString};
    use std::mem::MaybeUninit;
    use std::os::unix::ffi::OsStrExt;

    use crate::host::python;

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
    let mut early = MaybeUninit::<ffi::PyPreConfig>::uninit();
    let mut config = MaybeUninit::<ffi::PyConfig>::uninit();
    // SAFETY: this is CPython's documented embedding sequence. Each `InitPythonConfig` fills
    // its whole struct before any field is touched, `path` outlives the call that copies it, and
    // `STARTED` lets one thread in, once. The lock is released so that any thread may attach.
    let started = unsafe {
        let (early, config) = (early.as_mut_ptr(), config.as_mut_ptr());
        ffi::PyPreConfig_InitPythonConfig(early);
        // That would set a variable behind Rust's lock. The C locale gets UTF-8 without it.
        (*early).coerce_c_locale = 0;
        ffi::Py_PreInitialize(early);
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

/// Python's stable ABI cannot configure an interpreter. A wheel is always loaded by one that runs.
#[cfg(Py_LIMITED_API)]
pub fn initialise(executable: &Path) -> Result<()> {
    let hint = format!("Start it as `{} -m parity`.", executable.display());
    Err(Error::Environment(format!("this build of parity cannot start Python. {hint}")))
}
