//! Compiles StableHLO for a target, through a disk cache. IREE's compiler runs as a child process,
//! since some flags crash it.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::target::{DATA_TILING, Target};
use crate::error::{Error, Result};
use crate::files::folders;
use crate::host::stopwatch::Work;
use crate::host::{self, python};

/// The version of the runtime that eerie links. The compiler must match it.
pub const IREE_VERSION: &str = "3.13.0";

const LOCATE_COMPILER: &str = "import importlib.metadata as m; d = m.distribution('iree-base-compiler'); \
                               print(d.version); print(d.locate_file('iree/compiler/_mlir_libs'))";
/// A compiled program is also a zip file.
const PROGRAM_MAGIC: &[u8] = b"PK";
const QUOTED_CHARACTERS: usize = 1500;

type Compiled = Arc<[u8]>;

/// Threads may share one. A program that two of them ask for is compiled once.
pub struct Compiler {
    pub target: Target,
    /// Found at the first miss: a warm cache needs no compiler.
    folder: OnceLock<Result<PathBuf>>,
    /// By key. They are held here too, since the disk cache may not be writable.
    programs: Mutex<HashMap<String, Arc<Mutex<Option<Compiled>>>>>,
}

impl Compiler {
    pub fn new(target: Target) -> Self {
        Self { target, folder: OnceLock::new(), programs: Mutex::default() }
    }

    /// The compiler's folder, in the Python environment.
    pub fn locate() -> Result<PathBuf> {
        let interpreter = python::executable();
        let remedy = python::install_hint(&interpreter, &format!("iree-base-compiler=={IREE_VERSION}"));
        let found = python::run_script(&interpreter, LOCATE_COMPILER, &[]).map_err(|cause| {
            Error::Environment(format!("IREE's compiler was not found ({cause}). {remedy}"))
        })?;
        match found.split_once('\n') {
            Some((IREE_VERSION, folder)) => Ok(folder.into()),
            other => Err(Error::Environment(format!(
                "iree-base-compiler is {}, and the runtime needs {IREE_VERSION}. {remedy}",
                other.map_or("unknown", |(version, _)| version)
            ))),
        }
    }

    /// The compiler sees nothing but the graph, so models that share a graph share its program.
    pub fn key(&self, graph: &str) -> String {
        self.target.identity("", graph)
    }

    /// `on_miss` is told when the program really has to be compiled.
    pub fn compile(&self, graph: &str, on_miss: impl FnOnce()) -> Result<Compiled> {
        let _timing = Work::Compiling.start();
        let key = self.key(graph);
        let place = self
            .programs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(key.clone())
            .or_default()
            .clone();
        let mut held = place.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = &*held {
            return Ok(program.clone());
        }
        let program = match folders::recall("programs", &key) {
            Some(program) => program,
            None => {
                on_miss();
                let program = program_in(self.run(graph)?)?;
                folders::remember("programs", &key, &program);
                program
            }
        };
        Ok(held.insert(program.into()).clone())
    }

    fn run(&self, graph: &str) -> Result<Output> {
        let path = self.folder.get_or_init(Self::locate).clone()?.join("iree-compile");
        let mut command = python::command(&path);
        command.args(self.target.flags()).arg("-");
        if host::threads() == 1 {
            command.arg("--mlir-disable-threading");
        }
        let not_started = |cause| {
            let requirement = format!("--force-reinstall iree-base-compiler=={IREE_VERSION}");
            let remedy = python::install_hint(&python::executable(), &requirement);
            Error::Environment(format!("cannot run {}: {cause}. {remedy}", path.display()))
        };
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(not_started)?;
        let input = child.stdin.take();
        std::thread::scope(|scope| {
            // A compiler that stops reading has failed, and says why.
            scope.spawn(|| input.map(|mut input| input.write_all(graph.as_bytes())));
            child.wait_with_output().map_err(not_started)
        })
    }
}

fn program_in(output: Output) -> Result<Vec<u8>> {
    if output.status.success() && output.stdout.starts_with(PROGRAM_MAGIC) {
        return Ok(output.stdout);
    }
    let ending = match output.status.code() {
        Some(0) => "wrote no program".to_owned(),
        Some(_) => "failed".to_owned(),
        None => format!("crashed ({})", output.status),
    };
    // Warnings may come before the error, and a listing of the operation or a stack trace follows it.
    let said = String::from_utf8_lossy(&output.stderr);
    let mut lines = said.lines().take_while(|line| !line.starts_with("Please report issues"));
    let error = lines.clone().find(|line| line.to_lowercase().contains("error:")).or_else(|| lines.next());
    let quote =
        error.map(|line| format!(" It said: {}", line.chars().take(QUOTED_CHARACTERS).collect::<String>()));
    Err(Error::Environment(format!(
        "IREE's compiler {ending}. Check any --iree-flag, or try --iree-flag={DATA_TILING}=false.{}",
        quote.unwrap_or_default()
    )))
}
