//! Says why a stage failed. It sees the failing tensors and the oracle, never the port's spec or
//! any `--fault`.

pub mod pattern;
mod reproducer;
pub mod weights;

use std::path::Path;

use crate::error::Result;
use crate::judge::{Assessment, Judged, assess};
use crate::plan::Rerun;
use crate::plan::{Breach, BreachKind, Cause, Event, Events, Evidence, Holds, Num, Status};
use crate::plan::{Expected, Inquiry, Noise, Outline, Pair};
use crate::tensor::{DType, Tensor};

/// How many hypotheses that did not hold are shown.
const SHOWN_EVIDENCE: usize = 5;

pub struct Diagnosis<'a> {
    pub folder: &'a Path,
    pub events: &'a dyn Events,
}

/// Judges `actual` as `stage` was judged, but against another reference.
fn judge_against(
    actual: &Tensor,
    Pair { truth, baseline }: Pair,
    stage: &Expected,
    dtype: Option<DType>,
) -> Assessment {
    let other = Expected::new(stage.stage.clone(), truth, Noise::Baseline(baseline));
    assess(
        actual,
        &Expected { dtype, longest_sum: stage.longest_sum, is_quantised: stage.is_quantised, ..other },
        None,
    )
}

/// How far a stage is from passing: at most 1 when it does.
fn distance(assessment: &Assessment) -> f64 {
    let shares = assessment.report.statistics.iter().map(|statistic| statistic.ratio.0 / statistic.limit);
    shares.reduce(f64::max).unwrap_or(if assessment.report.status == Status::Pass {
        0.0
    } else {
        f64::INFINITY
    })
}

impl Diagnosis<'_> {
    pub fn explain(&self, judged: &Judged<'_>, breach: &mut Breach) -> Result<()> {
        breach.pattern = pattern::describe(judged.assessment, &judged.expected.truth, judged.plans);
        // Only a stage that is wrong in itself has a cause, and two dumps have nobody to ask for it.
        if !judged.is_first || !judged.assessment.is_own || matches!(judged.expected.noise, Noise::Unknown) {
            return Ok(());
        }
        if let Some(source) = judged.output.source {
            breach.reproducer =
                Some(reproducer::write_program(self.folder, &source.program()?, &judged.expected.truth)?);
        }
        // The breach stands whatever becomes of the search for its cause.
        if let Err(error) = self.inquire(judged, breach) {
            breach.pattern.push(format!("The diagnosis was cut short: {error}"));
        }
        Ok(())
    }

    fn inquire(&self, judged: &Judged<'_>, breach: &mut Breach) -> Result<()> {
        let (actual, dtype) = (&judged.assessment.actual, judged.expected.dtype);
        let is_narrow =
            judged.expected.truth.dtype().is_float() && dtype.is_some_and(|dtype| dtype.size() == 2);
        self.events.send(Event::Activity(format!("looking for the cause at {}", breach.stage)));
        breach.kind = match judged.output.source.filter(|_| is_narrow) {
            Some(source) => self.kind_in_f32(source, judged)?,
            None => (!is_narrow || !judged.assessment.fits).then_some(BreachKind::Function),
        };
        let Some(inquiry) = judged.expectations.inquire(actual)? else { return Ok(()) };
        let outline = inquiry.outline()?;
        if let Some(source) = judged.output.source.filter(|_| judged.assessment.fits) {
            first_wrong_part(source, &*inquiry, &outline, judged.expected, breach)?;
        }
        // A trace names modules, so its breach can say which to dump next.
        if matches!(judged.output.id.holds, Holds::Named { .. }) {
            breach.dump_next.clone_from(&outline.dump_next);
            breach.reproducer =
                Some(reproducer::write_tensors(self.folder, inquiry.materials()?, &judged.expected.truth)?);
        }
        // Every hypothesis changes the function, which has just been shown to be right.
        if breach.kind == Some(BreachKind::Precision) {
            return Ok(());
        }

        let mut tried = Vec::new();
        for (index, hypothesis) in outline.hypotheses.iter().enumerate() {
            self.events.send(Event::Activity(format!(
                "trying hypothesis {} of {}: {}",
                index + 1,
                outline.hypotheses.len(),
                hypothesis.name
            )));
            let Some(pair) = inquiry.evaluate(index)? else { continue };
            let assessment = judge_against(actual, pair, judged.expected, dtype);
            let ratio = assessment
                .report
                .statistics
                .first()
                .map(|whole| whole.ratio)
                .or(assessment.report.own_error)
                .unwrap_or(Num(f64::NAN));
            let holds = assessment.report.status == Status::Pass;
            tried.push((
                distance(&assessment),
                Evidence { name: hypothesis.name.clone(), detail: hypothesis.detail.clone(), ratio, holds },
            ));
        }
        tried.sort_by(|(a, first), (b, second)| second.holds.cmp(&first.holds).then(a.total_cmp(b)));
        let evidence: Vec<Evidence> = tried.into_iter().map(|(_, evidence)| evidence).collect();
        let holding = evidence.iter().take_while(|evidence| evidence.holds).count();
        breach.hypotheses_tried = outline.hypotheses.len();
        breach.cause = evidence.first().filter(|best| best.holds).map(|best| Cause {
            name: best.name.clone(),
            detail: best.detail.clone(),
            confirmed: evidence[..holding].iter().all(|rival| rival.name == best.name),
        });
        if breach.cause.as_ref().is_some_and(|cause| cause.confirmed) {
            breach.kind = Some(BreachKind::Function);
        }
        breach.evidence = evidence.into_iter().take(holding + SHOWN_EVIDENCE).collect();
        Ok(())
    }

    /// A 16-bit stage that is right in f32 has the right function.
    fn kind_in_f32(&self, source: &dyn Rerun, judged: &Judged<'_>) -> Result<Option<BreachKind>> {
        let Some(pair) = judged.expectations.in_f32()? else { return Ok(None) };
        Ok(match judge_against(&source.in_f32()?, pair, judged.expected, Some(DType::F32)).report.status {
            Status::Pass => Some(BreachKind::Precision),
            Status::Fail => Some(BreachKind::Function),
            Status::NotRun => None,
        })
    }
}

fn first_wrong_part(
    source: &dyn Rerun,
    inquiry: &dyn Inquiry,
    outline: &Outline,
    stage: &Expected,
    breach: &mut Breach,
) -> Result<()> {
    let parts = source.parts()?;
    if parts.is_empty() {
        return Ok(());
    }
    let mut expected = inquiry.parts()?;
    for (name, actual) in parts {
        let Some(pair) = expected.remove(&name) else { continue };
        let truth = pair.truth.clone();
        let assessment = judge_against(&actual, pair, stage, stage.dtype);
        if assessment.breach.is_some() {
            let heads = outline.heads.filter(|_| ["q", "attention"].contains(&name.as_str()));
            breach.pattern.extend(heads.and_then(|heads| pattern::heads(&assessment, &truth, heads)));
            breach.part = Some(name);
            break;
        }
    }
    Ok(())
}
