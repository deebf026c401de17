//! The process: the command runs on a thread of its own, and the main thread answers signals
//! without waiting for any native call.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::{INTERRUPTED, execute, exit_code};
use crate::error::Error;
use crate::files::folders;
use crate::plan::Outcome;
use crate::report::{Progress, abandon_open_reports, tell};

/// Python's imports and IREE's compiler both recurse deeply.
const STACK_BYTES: usize = 64 << 20;

static CAN_DRAIN: AtomicBool = AtomicBool::new(false);
static MUST_DRAIN: AtomicBool = AtomicBool::new(false);

/// A server asks this once it listens. From then on, the first SIGTERM drains it.
pub(super) fn is_draining() -> bool {
    CAN_DRAIN.store(true, Ordering::SeqCst);
    MUST_DRAIN.load(Ordering::SeqCst)
}

fn run_command(arguments: Vec<OsString>) -> i32 {
    let outcome = execute(arguments).unwrap_or_else(|error| {
        tell(format!("error: {error}"));
        if matches!(error, Error::Input(_)) { Outcome::Refused } else { Outcome::Broken }
    });
    if Progress::output_was_lost() {
        tell("error: cannot write the result to stdout. Free some space where it goes.");
        return exit_code(outcome.max(Outcome::Broken));
    }
    exit_code(outcome)
}

/// Runs the `parity` command with these arguments, the program's name first, and ends the process.
pub fn main(arguments: Vec<OsString>) -> ! {
    crate::host::memory::reuse_freed();
    let (end, ended) = mpsc::channel();
    // With SIGXFSZ handled, a limit on file size is a failed write, as a full disk is.
    let signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGXFSZ]);
    let on_signal = end.clone();
    std::thread::spawn(move || {
        for signal in
            signals.into_iter().flat_map(|mut signals| std::iter::from_fn(move || signals.forever().next()))
        {
            let drains = signal == SIGTERM
                && CAN_DRAIN.load(Ordering::SeqCst)
                && !MUST_DRAIN.swap(true, Ordering::SeqCst);
            if signal != SIGXFSZ && !drains {
                let _ = on_signal.send(INTERRUPTED);
            }
        }
    });
    let command = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let code = std::panic::catch_unwind(|| run_command(arguments)).unwrap_or_else(|_| {
            tell("error: this is a bug in parity. Please report it, with the command and the lines above.");
            exit_code(Outcome::Broken)
        });
        let _ = end.send(code);
    });
    let code = command.ok().and_then(|_| ended.recv().ok()).unwrap_or(exit_code(Outcome::Broken));
    abandon_open_reports();
    folders::remove_scratch();
    // Python, torch and IREE may be in mid-call, and their exit handlers would wait for that.
    signal_hook::low_level::exit(code)
}
