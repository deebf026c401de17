//! Where a run's time goes. Each thread counts its own, so work in the background adds nothing.

use std::cell::Cell;
use std::time::{Duration, Instant};

use serde::Serialize;

#[derive(Clone, Copy)]
pub enum Work {
    /// Inside the port's compiled programs.
    Port,
    /// Inside the oracle's passes.
    Oracle,
    /// Testing the stages that pass for faults below the floor.
    BelowFloor,
    Compiling,
    /// Waiting for Python's imports.
    PythonStart,
}

/// A run's time so far, and each kind of work's part of it.
#[derive(Serialize)]
pub struct Seconds {
    total: f64,
    port: f64,
    oracle: f64,
    below_floor: f64,
    compiling: f64,
    python_start: f64,
}

thread_local! {
    static SPENT: [Cell<Duration>; Work::PythonStart as usize + 1] = Default::default();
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

    pub fn seconds(&self) -> Seconds {
        let rounded = |time: Duration| time.as_millis() as f64 / 1e3;
        let spent = |work: Work| rounded(SPENT.with(|spent| spent[work as usize].get()));
        Seconds {
            total: rounded(self.0.elapsed()),
            port: spent(Work::Port),
            oracle: spent(Work::Oracle),
            below_floor: spent(Work::BelowFloor),
            compiling: spent(Work::Compiling),
            python_start: spent(Work::PythonStart),
        }
    }
}
