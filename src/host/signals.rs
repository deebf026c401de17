//! The signals that parity answers.

use signal_hook::consts::{SIGBUS, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

/// A thread that reads past the end of a truncated mapping gets SIGBUS. It can neither go on nor
/// unwind, so it waits in the handler while the main thread says why and ends the process.
pub fn listen() -> std::io::Result<Signals> {
    // SAFETY: this only drops Rust's own handler, which would restore the fatal default on the first
    // signal. On Linux, the stack overflows that it reports arrive as SIGSEGV. On macOS they end the
    // process as a file that cannot be read does.
    unsafe { libc::signal(SIGBUS, libc::SIG_DFL) };
    // With SIGXFSZ handled, a limit on file size is a failed write, as a full disk is.
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGXFSZ, SIGBUS])?;
    let wait = || loop {
        // SAFETY: `pause` has no precondition.
        unsafe { libc::pause() };
    };
    // SAFETY: the action calls only `pause`, which a handler may. Actions run in the order of their
    // registration, so `signals` has been told by then.
    unsafe { signal_hook::low_level::register(SIGBUS, wait) }?;
    Ok(signals)
}
