//! How any thread asks the main one to end the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, mpsc};

use crate::error::Error;
use crate::files::watch;

static CAN_DRAIN: AtomicBool = AtomicBool::new(false);
static MUST_DRAIN: AtomicBool = AtomicBool::new(false);

/// A server asks this once it listens. From then on, the first SIGTERM drains it.
pub fn is_draining() -> bool {
    CAN_DRAIN.store(true, Ordering::SeqCst);
    MUST_DRAIN.load(Ordering::SeqCst)
}

/// False if no server listens, or it is draining already.
pub fn start_draining() -> bool {
    CAN_DRAIN.load(Ordering::SeqCst) && !MUST_DRAIN.swap(true, Ordering::SeqCst)
}

/// Why the process ends.
pub enum End {
    Done(i32),
    Interrupted,
    /// Something has voided the command's work, and the command cannot be asked to stop.
    Failed(Error),
}

static ENDS: OnceLock<mpsc::Sender<End>> = OnceLock::new();

/// For the main thread, before any other starts.
pub fn listen() -> mpsc::Receiver<End> {
    let (ends, ended) = mpsc::channel();
    let _ = ENDS.set(ends);
    ended
}

pub fn end(why: End) {
    let _ = ENDS.get().map(|ends| ends.send(why));
}

/// For a command that answers as it goes. It returns only if the weights are as they were.
pub fn end_if_weights_changed() {
    if let Err(error) = watch::check_mapped() {
        end(End::Failed(error));
        loop {
            std::thread::park();
        }
    }
}
