//! How the kernel schedules a thread that waits for IREE's workers.

use libc::{SCHED_BATCH, SCHED_OTHER, c_int, sched_param};

/// While this lives, the thread does not push another off its core when it wakes.
///
/// IREE's caller wakes, and then spins until the worker that woke it has set a flag. If it has taken
/// that worker's core, it spins for a whole time slice: longer than a small stage takes.
pub struct Deferential {
    is_changed: bool,
}

fn set_policy(policy: c_int) -> bool {
    // SAFETY: 0 is the calling thread, and the pointer is to a value that outlives the call.
    unsafe { libc::sched_setscheduler(0, policy, &sched_param { sched_priority: 0 }) == 0 }
}

impl Deferential {
    pub fn begin() -> Self {
        // SAFETY: it takes an integer, and only reads.
        let is_default = unsafe { libc::sched_getscheduler(0) } == SCHED_OTHER;
        Self { is_changed: is_default && set_policy(SCHED_BATCH) }
    }
}

impl Drop for Deferential {
    fn drop(&mut self) {
        if self.is_changed {
            set_policy(SCHED_OTHER);
        }
    }
}
