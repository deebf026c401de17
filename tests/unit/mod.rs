//! Tests that reach inside the crate. They share one process, and so one import of torch.
//! What a user can do from the command line is tested in `tests/*.py`.

mod against_transformers;
mod contract;
mod engine;
#[path = "../../fuzz/exercise.rs"]
mod exercise;
mod layers;
mod metrics;
mod parsers;
mod stablehlo;
mod terminal;
mod verdict;

use proptest::test_runner::{Config, RngSeed};

use crate::checkpoint::Checkpoint;
use crate::ports::iree::families::Family;
use crate::ports::iree::fixture::{Fixture, GOLDEN_GEOMETRY};
use crate::ports::iree::{Model, SpecOptions};
use crate::tensor::DType;

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    }
}

fn shallow(family: &str, dtype: DType) -> (Checkpoint, Model) {
    let checkpoint = Fixture { family: Family::named(family).unwrap(), geometry: GOLDEN_GEOMETRY, seed: 0 }
        .checkpoint(true)
        .unwrap();
    let model = Model::read(&checkpoint, dtype, SpecOptions::default()).unwrap();
    (checkpoint, model)
}

/// Seeded values that are roughly normal.
fn noise(seed: u64, count: usize) -> Vec<f64> {
    let mut state = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1;
    let mut uniform = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
    };
    (0..count).map(|_| uniform() + uniform() + uniform()).collect()
}
