//! Where a run's time goes. Each thread counts its own, so work in the background adds nothing.

use std::cell::Cell;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub enum Work {
    /// Inside the port's compiled programs.
    Port,
    /// Inside the oracle's passes.
    Oracle,
    Compiling,
    /// Waiting for Python's imports.
    PythonStart,
}

const NAMES: [&str; 4] = ["port", "oracle", "compiling", "python_start"];

thread_local! {
    static SPENT: [Cell<Duration>; NAMES.len()] = Default::default();
}

/// Counts until it is dropped.
pub struct Timing(Work, Instant);

impl Work {
    pub fn start(self) -> Timing {
        Timing(self, Instant::now())
    }
}

impl Drop for Timing {
    fn drop(&mut self) {
        SPENT.with(|spent| spent[self.0 as usize].update(|sum| sum + self.1.elapsed()));
    }
}

pub struct Stopwatch(Instant);

impl Stopwatch {
    pub fn start() -> Self {
        SPENT.with(|spent| spent.iter().for_each(|sum| sum.set(Duration::ZERO)));
        Self(Instant::now())
    }

    /// The total so far, and each kind of work's part of it.
    pub fn seconds(&self) -> Value {
        let parts = NAMES.into_iter().zip(SPENT.with(|spent| spent.each_ref().map(Cell::get)));
        let all = [("total", self.0.elapsed())].into_iter().chain(parts);
        all.map(|(name, time)| (name, json!(time.as_millis() as f64 / 1e3))).collect()
    }
}
