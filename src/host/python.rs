//! Which Python environment holds the oracle and IREE's compiler.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use super::children;
use crate::error::{Error, Result};

/// The version of each package that a result depends on.
pub type Versions = BTreeMap<String, String>;

static RUNNING: OnceLock<PathBuf> = OnceLock::new();

/// Python's own patch level, and a build's suffix such as `+cpu`, differ between equal set-ups.
pub fn comparable(versions: &Versions) -> Versions {
    let packages = versions.iter().filter(|(name, _)| *name != "python");
    packages
        .map(|(name, version)| (name.clone(), version.split('+').next().unwrap_or_default().to_owned()))
        .collect()
}

/// When parity is loaded as an extension, its environment is that of the loading interpreter.
pub fn adopt(executable: PathBuf) {
    let _ = RUNNING.set(executable);
}

/// The interpreter that loaded parity, if one did.
pub fn running() -> Option<PathBuf> {
    RUNNING.get().cloned()
}

/// `PARITY_PYTHON`, or the interpreter that loaded parity, or the one that it was built with.
pub fn executable() -> PathBuf {
    let chosen = std::env::var_os("PARITY_PYTHON").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(running).unwrap_or_else(|| env!("PARITY_BUILD_PYTHON").into())
}

/// The command that installs a missing or mismatched package.
pub fn install_hint(python: &Path, requirement: &str) -> String {
    format!("Run `{} -m pip install {requirement}`.", python.display())
}

/// A child process that ends with parity.
pub fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    children::end_with_parity(&mut command);
    command
}

/// Runs a script in a child interpreter, for what needs no embedding. Exit 2 is the script's refusal.
pub fn run_script(python: &Path, script: &str, arguments: &[&str]) -> Result<String> {
    run_script_with(python, script, arguments, Stdio::piped())
}

/// A script whose `stderr` is shown gives the reason for a failure on stdout.
pub fn run_script_with(python: &Path, script: &str, arguments: &[&str], stderr: Stdio) -> Result<String> {
    // `-P` keeps the working directory, which may be a stranger's checkpoint, off the module path.
    let output = command(python).args(["-P", "-c", script]).args(arguments).stderr(stderr).output().map_err(|cause| {
        Error::Environment(format!(
            "cannot start Python at {}: {cause}. Run `./dev parity doctor` in the checkout to set it up, or set \
             PARITY_PYTHON to an environment that has parity's packages.",
            python.display()
        ))
    })?;
    let last_line = |bytes| String::from_utf8_lossy(bytes).trim().lines().last().map(str::to_owned);
    let complaint = last_line(&output.stderr).or_else(|| last_line(&output.stdout));
    let ending = || children::how_it_ended(output.status);
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned()),
        Some(2) => Err(Error::Input(complaint.unwrap_or_else(ending))),
        Some(_) => Err(Error::Environment(complaint.unwrap_or_else(ending))),
        None => {
            let last_words = complaint.map(|line| format!(" Its last line was: {line}")).unwrap_or_default();
            Err(Error::Environment(ending() + &last_words))
        }
    }
}
