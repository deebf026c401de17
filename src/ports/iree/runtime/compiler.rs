//! Compiles StableHLO for a target, through a disk cache keyed by the artifact identity.

use std::cell::OnceCell;
use std::path::PathBuf;

use eerie::compiler::CompilerError;

use super::DeviceKind;
use crate::error::{Error, Result};
use crate::files::{digest, folders};
use crate::host::stopwatch::Work;
use crate::host::{self, python};
use crate::ports::iree::hlo::Tile;
use crate::tensor::DType;

/// The version of the runtime that eerie links. The compiler must match it.
pub const IREE_VERSION: &str = "3.13.0";

const LOCATE_COMPILER: &str = "import importlib.metadata as m; d = m.distribution('iree-base-compiler'); \
                               print(d.version); print(d.locate_file('iree/compiler/_mlir_libs'))";

/// Repacks each matmul's operands into tiles. This early form of it is the one that compiles inside
/// loops, and that leaves alone an operand which is already packed.
const DATA_TILING: &str = "--iree-global-opt-data-tiling";
/// Lets a matmul reuse what it has in cache. The compiler takes it for a whole process only.
const CACHE_BLOCKING: &str = "--iree-llvmcpu-matmul-tile-bytes=4194304";

/// Everything besides the graph that decides what a compiled program computes.
#[derive(Clone, Debug)]
pub struct Target {
    pub device: DeviceKind,
    /// Flags change numerics. One with the name of a default flag replaces it.
    pub extra_flags: Vec<String>,
    pub contract_version: u32,
}

impl Target {
    pub fn flags(&self) -> Vec<String> {
        let mut flags = vec!["--iree-input-type=stablehlo"];
        match self.device {
            DeviceKind::Cuda => flags.push("--iree-hal-target-device=cuda"),
            DeviceKind::LocalTask | DeviceKind::LocalSync => {
                flags.extend([
                    "--iree-hal-target-device=local",
                    "--iree-hal-local-target-device-backends=llvm-cpu",
                    "--iree-llvmcpu-target-cpu=host",
                    DATA_TILING,
                    CACHE_BLOCKING,
                ]);
            }
        }
        let name = |flag: &str| flag.split('=').next().map(str::to_owned);
        flags.retain(|flag| self.extra_flags.iter().all(|extra| name(extra) != name(flag)));
        flags.into_iter().map(str::to_owned).chain(self.extra_flags.iter().cloned()).collect()
    }

    /// The tile that the compiler's matmul kernel reads a weight in. Another would be slower, never wrong.
    pub fn weight_tile(&self, dtype: DType) -> Option<Tile> {
        let is_for_host = self.flags().iter().any(|flag| flag.ends_with("target-cpu=host"));
        let has = |feature| is_for_host && host::cpu().has(feature);
        let is_tiled = self.flags().iter().any(|flag| flag == DATA_TILING);
        is_tiled.then(|| Tile {
            rows: if has("avx512f") { 16 } else { 8 },
            columns: if dtype == DType::Bf16 && has("avx512_bf16") { 2 } else { 1 },
        })
    }

    /// The artifact identity of a graph that was built from `spec`. Bucket and dtype are in the graph.
    pub fn identity(&self, spec: &str, graph: &str) -> String {
        let cpu = host::cpu();
        let toolchain = (IREE_VERSION, self.contract_version, self.flags(), &cpu.name, &cpu.features);
        digest::of(format!("{toolchain:?}\n{spec}\n{graph}"))
    }
}

pub struct Compiler {
    pub target: Target,
    /// Loaded at the first miss: a warm cache needs no compiler.
    library: OnceCell<Result<eerie::compiler::Compiler>>,
}

impl Compiler {
    pub fn new(target: Target) -> Self {
        Self { target, library: OnceCell::new() }
    }

    /// The folder of the compiler's library, in the Python environment.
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

    fn load() -> Result<eerie::compiler::Compiler> {
        let mut compiler = eerie::compiler::Compiler::with_library(Self::locate()?).map_err(|cause| {
            let requirement = format!("--force-reinstall iree-base-compiler=={IREE_VERSION}");
            Error::Environment(format!(
                "{cause}. {}",
                python::install_hint(&python::executable(), &requirement)
            ))
        })?;
        match compiler.setup_global_cl(vec!["parity".into(), CACHE_BLOCKING.into()]) {
            Ok(_) | Err(CompilerError::GlobalCLAlreadySet) => Ok(compiler),
            Err(cause) => Err(Error::Environment(format!("IREE's compiler did not start: {cause}"))),
        }
    }

    /// `on_miss` is told when the program really has to be compiled.
    pub fn compile(&self, identity: &str, graph: &str, on_miss: impl FnOnce()) -> Result<Vec<u8>> {
        let _timing = Work::Compiling.start();
        if let Some(program) = folders::recall("programs", identity) {
            return Ok(program);
        }
        // Specs that differ elsewhere often share a graph, and the compiler sees nothing else.
        let of_graph = self.target.identity("", graph);
        let program =
            folders::recall("programs", &of_graph).map_or_else(|| self.compile_anew(graph, on_miss), Ok)?;
        [identity, &of_graph].iter().for_each(|key| folders::remember("programs", key, &program));
        Ok(program)
    }

    fn compile_anew(&self, graph: &str, announce: impl FnOnce()) -> Result<Vec<u8>> {
        announce();
        let compiler = self.library.get_or_init(Self::load).as_ref().map_err(Error::clone)?;
        let flags = self.target.flags().into_iter().filter(|flag| flag != CACHE_BLOCKING);
        compiler.compile_str(graph, flags).map_err(|cause| {
            let cause = match cause {
                // The error's own text is a debug dump of these.
                CompilerError::IREECompilerDiagnosticsError(diagnostics) => diagnostics.to_string(),
                other => other.to_string(),
            };
            // Warnings may come before it, and a listing of the operation follows it.
            let error = cause.lines().find(|line| line.starts_with("Error: ")).unwrap_or(&cause);
            let cause: String = error.chars().take(1500).collect();
            Error::Environment(format!(
                "IREE did not compile it. Check any --iree-flag, or try --iree-flag={DATA_TILING}=false. The compiler said: {cause}"
            ))
        })
    }
}
