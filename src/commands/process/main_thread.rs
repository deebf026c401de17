//! The command runs on a thread of its own, and the main thread answers signals
//! without waiting for any native call.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGBUS, SIGTERM, SIGXFSZ};

use super::ending::{self, End, end};
use crate::commands::{INTERRUPTED, execute, exit_code};
use crate::error::Error;
use crate::files::{drafts, folders, watch};
use crate::host::{self, children, signals};
use crate::plan::Outcome;
use crate::report::{Progress, abandon_open_reports, tell};

/// Python's imports and IREE's compiler both recurse deeply.
const STACK_BYTES: usize = 64 << 20;

static IS_ENDING: AtomicBool = AtomicBool::new(false);

fn tell_error(error: &Error) -> Outcome {
    // A command that is cut off fails for want of its children and its scratch folder, which is no news.
    if !IS_ENDING.load(Ordering::SeqCst) {
        tell(format!("error: {error}"));
    }
    if matches!(error, Error::Input(_)) { Outcome::Refused } else { Outcome::Broken }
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
        SIGTERM if ending::start_draining() => {}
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
    host::memory::reuse_freed();
    host::allow_open_files();
    let ended = ending::listen();
    if let Ok(mut signals) = signals::listen() {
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
