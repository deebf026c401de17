//! How the kernel schedules a thread that waits for IREE's workers.

/// While this lives, the thread does not push another off its core when it wakes.
///
/// IREE's caller wakes, and then spins until the worker that woke it has set a flag. If it has taken
/// that worker's core, it spins for a whole time slice: longer than a small stage takes.
pub struct Deferential {
    is_changed: bool,
}

/// Whether the thread had the other policy, and now has this one.
#[cfg(target_os = "linux")]
fn set_batch(is_batch: bool) -> bool {
    let (from, to) = match is_batch {
        true => (libc::SCHED_OTHER, libc::SCHED_BATCH),
        false => (libc::SCHED_BATCH, libc::SCHED_OTHER),
    };
    // SAFETY: 0 is the calling thread, and the pointer is to a value that outlives the call.
    unsafe {
        libc::sched_getscheduler(0) == from
            && libc::sched_setscheduler(0, to, &libc::sched_param { sched_priority: 0 }) == 0
    }
}

/// No other system has such a policy.
#[cfg(not(target_os = "linux"))]
fn set_batch(_: bool) -> bool {
    false
}

impl Deferential {
    pub fn begin() -> Self {
        Self { is_changed: set_batch(true) }
    }
}

impl Drop for Deferential {
    fn drop(&mut self) {
        if self.is_changed {
            set_batch(false);
        }
    }
}
