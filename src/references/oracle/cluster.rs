//! While this lives, a trace's layers are computed by Ray workers.

use super::Interpreter;
use super::messages::{JoinCluster, LeaveCluster};
use crate::error::Result;
use crate::host;

pub struct Cluster {
    pub workers: usize,
}

impl Cluster {
    /// `local` starts one on this machine.
    pub fn join(address: &str) -> Result<Self> {
        let message = JoinCluster { address: address.to_owned(), threads: host::threads() };
        Ok(Self { workers: Interpreter::get()?.root.ask(&message)? })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = Interpreter::get().and_then(|interpreter| interpreter.root.ask(&LeaveCluster {}));
    }
}
