//! Compiles a request's programs before it reaches the engine, so that a new size delays no other request.

use std::cell::RefCell;
use std::sync::{Mutex, PoisonError};

use crate::error::Result;
use crate::ports::iree::precompile::Precompiler;
use crate::ports::iree::{Model, Prepared};
use crate::report::tell;

/// One compiler runs at a time, since each takes every core and much memory.
static COMPILER_TURN: Mutex<()> = Mutex::new(());

/// Blocks until the programs are ready, or the request is no longer wanted.
pub fn compile(
    precompiler: &Precompiler,
    model: &Model,
    prepared: &Prepared,
    is_wanted: impl Fn() -> bool,
) -> Result<()> {
    let turn = RefCell::new(None);
    let on_miss = |title: &str| {
        turn.replace(Some(COMPILER_TURN.lock().unwrap_or_else(PoisonError::into_inner)));
        tell(format!("compiling {title}"));
    };
    // The turn is given up between programs: the next may be one that a thread in the line has claimed.
    let go_on = || {
        turn.take();
        is_wanted()
    };
    precompiler.compile(model, prepared, &on_miss, &go_on)
}
