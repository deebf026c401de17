//! Child processes, and theirs, end when parity does, even if it is killed.
//!
//! They join the process group of a shell that waits on a pipe from parity. The system closes that pipe
//! however parity ends, and the shell then kills its group.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// A group that loses its parent while a member is stopped is sent SIGHUP.
const WAIT_AND_KILL: &str = "trap '' HUP; read -r _; kill -s KILL 0";

static WATCHDOG: OnceLock<Option<Child>> = OnceLock::new();
static HAVE_ENDED: AtomicBool = AtomicBool::new(false);

pub fn end_with_parity(command: &mut Command) {
    while HAVE_ENDED.load(Ordering::SeqCst) {
        std::thread::park();
    }
    let watchdog = WATCHDOG.get_or_init(|| {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", WAIT_AND_KILL]).env_clear().process_group(0);
        // Where no process can start, the child's own start fails next, and says why.
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()
    });
    if let Some(shell) = watchdog {
        command.process_group(shell.id() as i32);
    }
}

/// For the last moment of the process, so that no child writes to a folder that is being removed. A thread
/// that starts a child after this waits for good.
pub fn end_all() {
    HAVE_ENDED.store(true, Ordering::SeqCst);
    if let Some(Some(shell)) = WATCHDOG.get() {
        // SAFETY: it takes two integers. The shell is never reaped, so no other group can have its number.
        unsafe { libc::killpg(shell.id() as i32, libc::SIGKILL) };
    }
}

/// Ends every process of the group that `leader` leads.
pub fn kill_group(leader: u32) {
    // SAFETY: `killpg` touches no memory. Callers name themselves, or a child that they have not yet
    // waited for, so the id is still that process's.
    unsafe { libc::killpg(leader as libc::pid_t, libc::SIGKILL) };
}

/// For a child that was killed, or that failed without a word.
pub fn how_it_ended(status: ExitStatus) -> String {
    match status.signal() {
        Some(libc::SIGKILL) => {
            "the process was killed by signal 9 (SIGKILL), as it is when memory runs out. \
                                Free some memory, and run again."
                .into()
        }
        Some(signal) => format!(
            "the process was killed by signal {signal} ({}). Run again and, if it crashes again, reinstall its packages.",
            signal_hook::low_level::signal_name(signal).unwrap_or("unknown")
        ),
        None => format!(
            "the process ended with {status}, and gave no reason. Check its packages with `parity doctor`."
        ),
    }
}
