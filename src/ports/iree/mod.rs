//! Parity's own ports: real inference paths on StableHLO and IREE.
//! Nothing here knows of the oracle or the judge, and nothing is computed in Python.

pub mod blocks;
pub mod buckets;
mod cache;
mod candidate;
pub mod decoder;
pub mod engine;
mod executor;
pub mod families;
mod family_job;
pub mod faults;
pub mod fixture;
pub mod floor;
pub mod forward;
pub mod hlo;
mod live;
pub mod media;
mod model;
pub mod precompile;
mod prepare;
pub mod prompt;
pub mod qualification;
pub mod runtime;
pub mod schedule;
mod spec;
mod stage_run;
pub mod stages;
pub mod vision;
mod walk;
mod weights;

pub use candidate::{Options, RUNTIME};
pub use family_job::FamilyJob;
pub use live::LiveEngine;
pub use model::Model;
pub use prepare::Prepared;
pub use spec::{Spec, SpecOptions, Vision};
pub use weights::Weights;
