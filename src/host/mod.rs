//! Facts about this machine that a result depends on.

pub mod children;
pub mod memory;
pub mod python;
pub mod scheduling;
pub mod stopwatch;

use std::sync::OnceLock;

/// A hash of parity's sources and of how they were compiled.
pub const BUILD: &str = env!("PARITY_BUILD");

static THREADS: OnceLock<usize> = OnceLock::new();

/// Bounds IREE, torch and parity's own pool. The first call in a process wins.
pub fn limit_threads(threads: Option<usize>) {
    let threads = *THREADS.get_or_init(|| threads.unwrap_or_else(available_threads));
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}

fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn threads() -> usize {
    *THREADS.get_or_init(available_threads)
}

pub struct Cpu {
    pub name: String,
    /// Every feature that the kernel lists: code compiled for the host may use any of them.
    pub features: String,
}

pub fn cpu() -> &'static Cpu {
    static CPU: OnceLock<Cpu> = OnceLock::new();
    CPU.get_or_init(|| {
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let field = |keys: &[&str]| {
            let found = info
                .lines()
                .filter_map(|line| line.split_once(':'))
                .find(|(key, _)| keys.contains(&key.trim()));
            found.map_or(std::env::consts::ARCH, |(_, value)| value.trim()).to_owned()
        };
        Cpu { name: field(&["model name"]), features: field(&["flags", "Features"]) }
    })
}

impl Cpu {
    pub fn has(&self, feature: &str) -> bool {
        self.features.split(' ').any(|own| own == feature)
    }

    /// The name, with the features that change how floats are rounded.
    pub fn summary(&self) -> String {
        let notable = |feature: &&str| {
            ["avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16"].contains(feature)
        };
        format!("{} ({})", self.name, self.features.split(' ').filter(notable).collect::<Vec<_>>().join(" "))
    }
}
