//! What a result depends on. Each variant is one key of a report's `provenance`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Tolerance;
use crate::host::python::Versions;
use crate::host::stopwatch::Seconds;
use crate::tensor::DType;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Provenance {
    Parity(&'static str),
    /// Differs between any two builds that could give different results.
    Build(&'static str),
    Contract(u32),
    Started(String),
    Cpu(String),
    Threads(usize),
    Checkpoint {
        model: String,
        revision: Option<String>,
        /// `seeded`, `published` or `unknown`.
        weights: &'static str,
        sha256: BTreeMap<String, String>,
    },
    Oracle {
        origin: String,
        attention: &'static str,
        versions: Versions,
    },
    /// The digest of the goldens' manifest.
    Golden(String),
    Port(PortFacts),
    Inputs(Inputs),
    /// The library whose resize the trace's pixels match, if any does.
    ProcessorBackend(Option<String>),
    Seconds(Seconds),
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum PortFacts {
    Iree {
        name: &'static str,
        version: &'static str,
        device: &'static str,
        flags: Vec<String>,
        identity: String,
        slots: usize,
        context: usize,
        fault: Option<&'static str>,
        gate: Option<Tolerance>,
    },
    Adapter {
        name: &'static str,
        versions: Versions,
        /// What was changed or assumed for the runtime to run the model.
        changes: Vec<String>,
    },
    Module {
        name: &'static str,
        device: &'static str,
        flags: Vec<String>,
        versions: Versions,
    },
    Server {
        name: &'static str,
        url: String,
        model: String,
        owner: Option<String>,
        /// What its precision really is, where that could be told.
        bits: Option<u32>,
        arithmetic: Option<super::served::Arithmetic>,
        /// Their format, where they are quantised.
        weights: Option<String>,
    },
    Trace {
        name: &'static str,
        module_dtypes: BTreeMap<String, DType>,
        cache_dtype: Option<DType>,
        gate: Option<Tolerance>,
    },
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Inputs {
    /// Each case's hash, by its name.
    Cases(BTreeMap<String, String>),
    /// Hashes too.
    Trace { trace: String, weights: Option<String>, request: Option<String> },
    /// Paths.
    Dumps { reference: String, candidate: String, gate: Option<Tolerance> },
}
