//! The process that a command runs in: its signals, and how it ends.

mod ending;
mod main_thread;

pub(super) use ending::{end_if_weights_changed, is_draining};
pub use main_thread::main;
