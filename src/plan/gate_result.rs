//! What a gate adds to a run's report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{KnownBreach, Num, Outcome, Status};

/// How a run stands in the gate that ran it. The report's `verdict` stays the run's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GateResult {
    /// The run's name in the gate's matrix.
    pub run: String,
    pub outcome: Outcome,
    /// Replaces the run's own headline, where known breaches change what must be said.
    pub headline: Option<String>,
    pub known_breaches: Vec<KnownBreach>,
    pub sources: Sources,
    /// Under `--baseline`, the largest changes since then.
    pub changes: Vec<String>,
}

/// What a run read, named as `parity.toml` names it, which is the same on every runner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sources {
    pub model: Option<String>,
    pub trace: Option<String>,
    /// The SHA-256 of each other file.
    pub files: BTreeMap<String, String>,
}

/// A stage as it was in the gate given as `--baseline`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EarlierStage {
    pub status: Status,
    pub own_error: Option<Num>,
    /// Its deciding statistic, as a share of that statistic's limit.
    pub share_of_limit: Option<Num>,
}
