//! Reads `report.json` back, whichever release wrote it.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use crate::error::Result;
use crate::files::text;
use crate::plan::{CaseReport, Holds, Report, Role, StageId, Status, Verdict};

pub const SCHEMA: u32 = 1;
pub const FILE: &str = "report.json";

impl Report {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut report: Self = text::read_versioned(&folder.join(FILE), SCHEMA)?;
        // Where this field is absent, only an interruption leaves a failed stage without a failed run.
        report.interrupted |= report.verdict == Verdict::Incomplete && report.count(Status::Fail) > 0;
        report.cases.iter_mut().for_each(identify_stages);
        report.restore_seconds();
        Ok(report)
    }

    /// Times differ between equal runs, so the stages' go with the others, in `provenance.seconds`.
    pub(super) fn store_seconds(&mut self) {
        let of_case = |case: &CaseReport| -> Vec<f64> {
            case.stages.iter().map(|stage| (stage.seconds * 1e3).round() / 1e3).collect()
        };
        let seconds: Vec<Vec<f64>> = self.cases.iter().map(of_case).collect();
        self.provenance.entry("seconds").or_insert(json!({}))["stages"] = json!(seconds);
    }

    fn restore_seconds(&mut self) {
        let stored = self.provenance.get("seconds").and_then(|seconds| seconds.get("stages"));
        let seconds = stored.and_then(|stored| Vec::<Vec<f64>>::deserialize(stored).ok()).unwrap_or_default();
        for (case, seconds) in self.cases.iter_mut().zip(seconds) {
            case.stages.iter_mut().zip(seconds).for_each(|(stage, seconds)| stage.seconds = seconds);
        }
    }
}

/// Gives an `id` to each stage that was stored with a name alone.
fn identify_stages(case: &mut CaseReport) {
    let mut labels: Vec<String> = Vec::new();
    for stage in case.stages.iter_mut().filter(|stage| stage.id == StageId::default()) {
        let (name, label) = stage.name.split_once('@').unwrap_or((&stage.name, ""));
        if labels.last().is_none_or(|last| last != label) {
            labels.push(label.to_owned());
        }
        let built_in = StageId::from_stored_name(name).map(|id| id.of_request(labels.len() - 1));
        stage.id = built_in.unwrap_or_else(|| Holds::named(Role::Unknown, &stage.name).in_prompt());
    }
}
