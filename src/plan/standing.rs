//! What a gate adds to a run's report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::{Num, Outcome, Report, Status};
use crate::files::text;

/// How a run stands in the gate that ran it. The report's `verdict` stays the run's own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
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

/// A waiver from `parity.toml`. In its patterns, `*` stands for any text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownBreach {
    pub run: String,
    pub case: Option<String>,
    pub stage: String,
    pub reason: String,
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

fn fits(pattern: &str, name: &str) -> bool {
    let composed = |text: &str| text.nfc().collect::<String>();
    text::wildcard_matches(&composed(pattern.trim()), &composed(name)).is_some()
}

impl KnownBreach {
    pub fn is_of_run(&self, run: &str) -> bool {
        fits(&self.run, run)
    }

    pub fn covers(&self, case: &str, stage: &str) -> bool {
        fits(&self.stage, stage) && self.case.as_ref().is_none_or(|own| fits(own, case))
    }
}

impl Report {
    /// Gives each stage that a known breach excuses its reason. Only a case with a breach has any.
    pub fn mark_known(&mut self) {
        let Some(standing) = &self.standing else { return };
        for case in &mut self.cases {
            let has_breach = case.stages.iter().any(|stage| stage.status == Status::Fail);
            for stage in case.stages.iter_mut().filter(|stage| has_breach && stage.status != Status::Pass) {
                let known =
                    standing.known_breaches.iter().find(|known| known.covers(&case.name, &stage.name));
                stage.known = known.map(|known| known.reason.clone());
            }
        }
    }
}
