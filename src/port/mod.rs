//! The system under test: real inference paths on StableHLO and IREE.
//! Nothing here knows of the oracle or the judge, and nothing is computed in Python.

pub mod blocks;
pub mod buckets;
pub mod decoder;
pub mod engine;
mod executor;
pub mod families;
pub mod faults;
pub mod floor;
pub mod hlo;
pub mod media;
mod model;
mod prefill;
mod prepare;
pub mod prompt;
pub mod runtime;
pub mod schedule;
mod spec;
pub mod stages;
pub mod vision;
mod weights;

pub use model::Model;
pub use prepare::Prepared;
pub use spec::{Spec, SpecOptions, Vision};
pub use weights::Weights;
