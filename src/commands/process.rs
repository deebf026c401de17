//! The process: the command runs on a thread of its own, and the main thread answers signals
//! without waiting for any native call.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, mpsc};

use signal_hook::consts::{SIGBUS, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::{INTERRUPTED, execute, exit_code};
use crate::error::Error;
use crate::files::{drafts, folders, watch};
use crate::host::children;
use crate::plan::Outcome;
use crate::report::{Progress, abandon_open_reports, tell};

/// Python's imports and IREE's compiler both recurse deeply.
const STACK_BYTES: usize = 64 << 20;

static CAN_DRAIN: AtomicBool = AtomicBool::new(false);
static IS_ENDING: AtomicBool = AtomicBool::new(false);
static MUST_DRAIN: AtomicBool = AtomicBool::new(false);

/// A server asks this once it listens. From then on, the first SIGTERM drains it.
pub(super) fn is_draining() -> bool {
    CAN_DRAIN.store(true, Ordering::SeqCst);
    MUST_DRAIN.load(Ordering::SeqCst)
}

/// Why the process ends.
enum End {
    Done(i32),
    Interrupted,
    /// Something has voided the command's work, and the command cannot be asked to stop.
    Failed(Error),
}

static ENDS: OnceLock<mpsc::Sender<End>> = OnceLock::new();

fn end(why: End) {
    let _ = ENDS.get().map(|ends| ends.send(why));
}

/// For a command that answers as it goes. It returns only if the weights are as they were.
pub(super) fn end_if_weights_changed() {
    if let Err(error) = watch::check_mapped() {
        end(End::Failed(error));
        loop {
            std::thread::park();
        }
    }
}

fn tell_error(error: &Error) -> Outcome {
    // A command that is cut off fails for want of its children and its scratch folder, which is no news.
    if !IS_ENDING.load(Ordering::SeqCst) {
        tell(format!("error: {error}"));
    }
    if matches!(error, Error::Input(_)) { Outcome::Refused } else { Outcome::Broken }
}

/// A thread that reads past the end of a truncated mapping gets SIGBUS. It can neither go on nor
/// unwind, so it waits in the handler while the main thread says why and ends the process.
fn listen_for_signals() -> std::io::Result<Signals> {
    // SAFETY: this only drops Rust's own handler, which would restore the fatal default on the first
    // signal. On Linux, the stack overflows that it reports arrive as SIGSEGV.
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

fn answer(signal: i32) {
    let unexplained = || {
        Error::Environment(
            "a mapped file could not be read (SIGBUS). Check the disk, and that nothing rewrites the inputs."
                .into(),
        )
    };
    match signal {
        SIGXFSZ => {}
        SIGBUS => end(End::Failed(watch::check_all().err().unwrap_or_else(unexplained))),
        SIGTERM if CAN_DRAIN.load(Ordering::SeqCst) && !MUST_DRAIN.swap(true, Ordering::SeqCst) => {}
        _ => end(End::Interrupted),
    }
}

fn run_command(arguments: Vec<OsString>) -> i32 {
    let outcome = execute(arguments);
    let outcome = watch::check_all().and(outcome).unwrap_or_else(|error| tell_error(&error));
    if Progress::output_was_lost() {
        tell("error: cannot write the result to stdout. Free some space where it goes.");
        return exit_code(outcome.max(Outcome::Broken));
    }
    exit_code(outcome)
}

/// Runs the `parity` command with these arguments, the program's name first, and ends the process.
pub fn main(arguments: Vec<OsString>) -> ! {
    crate::host::memory::reuse_freed();
    let (ends, ended) = mpsc::channel();
    let _ = ENDS.set(ends);
    if let Ok(mut signals) = listen_for_signals() {
        std::thread::spawn(move || signals.forever().for_each(answer));
    }
    let command = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let code = std::panic::catch_unwind(|| run_command(arguments)).unwrap_or_else(|_| {
            tell("error: this is a bug in parity. Please report it, with the command and the lines above.");
            exit_code(Outcome::Broken)
        });
        end(End::Done(code));
    });
    let code = match command.ok().and_then(|_| ended.recv().ok()) {
        Some(End::Done(code)) => code,
        Some(End::Interrupted) => INTERRUPTED,
        Some(End::Failed(error)) => exit_code(tell_error(&error)),
        None => exit_code(Outcome::Broken),
    };
    IS_ENDING.store(true, Ordering::SeqCst);
    abandon_open_reports();
    children::end_all();
    drafts::remove_all();
    folders::remove_scratch();
    // Python, torch and IREE may be in mid-call, and their exit handlers would wait for that.
    signal_hook::low_level::exit(code)
}
