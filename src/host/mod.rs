//! This machine: what a result depends on, and all that differs from one system or CPU to another.

pub mod children;
mod cpu;
pub mod memory;
pub mod python;
pub mod scheduling;
pub mod signals;
pub mod stopwatch;
pub mod writers;

use std::sync::OnceLock;

pub use cpu::{cpu, vectorised};

/// A hash of parity's sources and of how they were compiled.
pub const BUILD: &str = env!("PARITY_BUILD");

/// The program that opens a page in the user's browser.
pub const OPENER: &str = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };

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

/// macOS allows 256 by default, which the files that are watched would use up.
pub fn allow_open_files() {
    const WANTED: libc::rlim_t = 1024;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to a value that outlives them.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && limit.rlim_cur < WANTED {
            limit.rlim_cur = WANTED.min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
