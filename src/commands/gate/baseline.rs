//! Each stage's change since an earlier gate. It informs, and never gates.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::gather::{self, Found};
use super::part::Part;
use crate::error::{Result, refuse};
use crate::files::{self, text::file_name_for};
use crate::plan::{EarlierStage, Num, Outcome, Report, StageReport, Status};
use crate::report::escape::markdown;
use crate::report::terminal::scientific;

/// How many changes of a run go into the gate's summary. `changes.md` has them all.
const LARGEST_CHANGES: usize = 5;

/// By the names of case and stage.
type Stages = HashMap<(String, String), EarlierStage>;

#[derive(Debug, Default)]
pub struct Baseline {
    by_folder: HashMap<String, Arc<Stages>>,
    by_title: HashMap<String, Arc<Stages>>,
    /// Every run that its gates list, with how it stood if it ended.
    listed: BTreeMap<String, Option<Outcome>>,
}

/// The baseline, for one run.
#[derive(Debug)]
pub struct Earlier {
    baseline: Arc<Baseline>,
    run: String,
}

fn stages_of(report: &Report) -> Stages {
    let mut stages = Stages::new();
    for case in &report.cases {
        for stage in &case.stages {
            let share_of_limit = stage.deciding().map(|deciding| deciding.share);
            let earlier = EarlierStage { status: stage.status, own_error: stage.own_error, share_of_limit };
            stages.insert((case.name.clone(), stage.name.clone()), earlier);
        }
    }
    stages
}

impl Baseline {
    pub fn read(folder: &Path) -> Result<Arc<Self>> {
        let Found { gates, runs } = gather::find(folder)?;
        if gates.is_empty() && runs.is_empty() {
            refuse!(
                "{} holds no report to take as the baseline. Name an earlier gate's folder.",
                folder.display()
            );
        }
        let mut baseline = Self::default();
        for gate in gates {
            let part = Part::read(&gate)?;
            for name in part.matrix {
                baseline.listed.entry(name).or_default();
            }
            baseline.listed.extend(part.runs.into_iter().map(|run| (run.name, Some(run.outcome))));
        }
        for run in runs {
            let report = Report::read(&run)?;
            let stages = Arc::new(stages_of(&report));
            let name = run.file_name().unwrap_or_default().to_string_lossy().into_owned();
            baseline.by_folder.entry(name).or_insert(stages.clone());
            baseline.by_title.entry(report.title).or_insert(stages);
        }
        Ok(Arc::new(baseline))
    }

    /// The baseline's runs that are not in this matrix.
    pub fn vanished(&self, matrix: &[String]) -> Vec<String> {
        let kept: HashSet<&String> = matrix.iter().collect();
        self.listed.keys().filter(|name| !kept.contains(name)).cloned().collect()
    }

    pub fn of_run(self: &Arc<Self>, run: &str) -> Earlier {
        Earlier { baseline: self.clone(), run: run.to_owned() }
    }
}

/// How many times its earlier own error a stage has now.
fn factor(stage: &StageReport) -> Option<f64> {
    let (then, now) = (stage.baseline.as_ref()?.own_error?, stage.own_error?);
    Some(if then.0.to_bits() == now.0.to_bits() { 1.0 } else { now.0 / then.0 })
}

struct Change {
    /// A stage whose status changed comes before any that only moved.
    flipped: bool,
    size: f64,
    text: String,
}

fn change(case: &str, stage: &StageReport) -> Option<Change> {
    let Some(earlier) = stage.baseline.as_ref().filter(|earlier| earlier.status != Status::NotRun) else {
        let text = format!("{case} {}: it fails, and the baseline did not judge it", stage.name);
        return (stage.status == Status::Fail).then_some(Change { flipped: true, size: 0.0, text });
    };
    let flip = match (earlier.status, stage.status) {
        (Status::Pass, Status::Fail) => "; it fails now",
        (Status::Fail, Status::Pass) => "; it passes now",
        _ => "",
    };
    let factor = factor(stage).filter(|&factor| factor != 1.0);
    if flip.is_empty() && factor.is_none() {
        return None;
    }
    let (then, now) = (scientific(earlier.own_error), scientific(stage.own_error));
    let times =
        factor.filter(|factor| factor.is_finite()).map(|factor| format!(" ({})", Num(factor).multiple()));
    Some(Change {
        flipped: !flip.is_empty(),
        size: factor.map_or(0.0, |factor| factor.ln().abs()),
        text: format!("{case} {}: own error {then} -> {now}{}{flip}", stage.name, times.unwrap_or_default()),
    })
}

impl Earlier {
    /// Gives each stage its earlier self, and says what changed most. The earlier run is that of the
    /// same name or, failing that, with the same title.
    pub fn compare(&self, report: &mut Report) -> Vec<String> {
        let by_name = self.baseline.by_folder.get(&file_name_for(&self.run));
        let listed = self.baseline.listed.get(&self.run);
        let by_title = self.baseline.by_title.get(&report.title).filter(|_| listed.is_none());
        let Some(earlier) = by_name.or(by_title) else {
            return vec![match listed {
                Some(Some(outcome)) => {
                    format!("in the baseline this run was {}, and left no report", outcome.word())
                }
                Some(None) => "the baseline lists this run, and has no report of it".into(),
                None => "the baseline has no such run".into(),
            }];
        };
        let mut changes = Vec::new();
        for case in &mut report.cases {
            for stage in &mut case.stages {
                stage.baseline = earlier.get(&(case.name.clone(), stage.name.clone())).cloned();
                changes.extend(change(&case.name, stage));
            }
        }
        changes.sort_by(|a, b| b.flipped.cmp(&a.flipped).then(b.size.total_cmp(&a.size)));
        let mut lines: Vec<String> = changes.into_iter().take(LARGEST_CHANGES).map(|one| one.text).collect();

        let judged_then = earlier.values().filter(|stage| stage.status != Status::NotRun).count();
        let judged_now = report.count(Status::Pass) + report.count(Status::Fail);
        if judged_then != judged_now {
            lines.push(format!("stages judged: {judged_now}, and in the baseline {judged_then}"));
        }
        if lines.is_empty() {
            lines.push("no stage's own error has changed since the baseline".into());
        }
        lines
    }
}

/// Writes `changes.md` into the folder of a run that the baseline has.
pub fn write_changes(report: &Report, folder: &Path) -> Result<()> {
    if report.stages().all(|stage| stage.baseline.is_none()) {
        return Ok(());
    }
    let mut table =
        "| case | stage | own error before | now | change |\n|---|---|---:|---:|---:|\n".to_owned();
    for case in &report.cases {
        for stage in &case.stages {
            table += &format!(
                "| {} | {} | {} | {} | {} |\n",
                markdown(&case.name),
                markdown(&stage.name),
                scientific(stage.baseline.as_ref().and_then(|earlier| earlier.own_error)),
                scientific(stage.own_error),
                factor(stage).map_or("-".into(), |factor| Num(factor).multiple())
            );
        }
    }
    files::write(&folder.join("changes.md"), table)
}
