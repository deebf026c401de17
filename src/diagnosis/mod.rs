//! Says why a stage failed. It sees the failing tensors and the oracle, never the port's spec or
//! any `--fault`.

mod mixtures;
pub mod pattern;
mod reproducer;
pub mod weights;

use std::path::Path;

use crate::error::Result;
use crate::judge::contract::CONTRACT;
use crate::judge::{Assessment, Judged, assess};
use crate::plan::Rerun;
use crate::plan::{Breach, BreachKind, Event, Events, Evidence, Holds, Num, StageReport, Status};
use crate::plan::{Expected, FittedPlace, Hypothesis, Inquiry, Noise, Outline, Pair, Place};
use crate::tensor::{DType, Tensor};

const USUAL_SECONDS: u32 = 300;

pub struct Diagnosis<'a> {
    pub folder: &'a Path,
    pub events: &'a dyn Events,
    /// How long the search for a cause may take.
    pub seconds: Option<u32>,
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

/// Whether an edit brings the reference as near as its own rounding, and makes that too large to judge by.
fn is_lost_in_rounding(edited: &StageReport, stage: &StageReport) -> bool {
    const NOISIER: f64 = 2.0;
    let is_noisier =
        edited.noise_floor.zip(stage.noise_floor).is_some_and(|(own, usual)| own.0 > NOISIER * usual.0);
    let is_near = edited.statistics.first().is_some_and(|whole| whole.ratio.0 <= whole.limit);
    match edited.status {
        Status::Pass => false,
        Status::Fail => is_noisier && is_near,
        Status::NotRun => edited.own_error.is_some_and(|error| error.0.is_finite() && error.0 > 0.0),
    }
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
        self.events
            .send(Event::Notice(format!("{} {} Looking for the cause.", breach.stage, breach.message)));
        self.events.send(Event::Activity(format!("looking for the cause at {}", breach.stage)));
        // Such a breach comes with its suspect, and is of function whatever the search finds.
        let is_below_floor = breach.cause.is_some();
        breach.kind = match judged.output.source.filter(|_| is_narrow) {
            _ if is_below_floor => breach.kind,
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
        // Every hypothesis changes the function, which may just have been shown to be right.
        if breach.kind == Some(BreachKind::Precision) {
            return Ok(());
        }
        let is_traced = matches!(judged.output.id.holds, Holds::Named { .. });
        let may_be_rounding = is_traced && !is_below_floor && judged.assessment.rows.is_some();
        let mixture = may_be_rounding.then(|| mixtures::fitting(&*inquiry, judged, is_narrow)).flatten();
        if !mixture.as_ref().is_some_and(|mixture| mixture.is_certain) {
            self.find_cause(&*inquiry, judged, breach)?;
        }
        // A confirmed cause leaves only the stated rounding, so it explains more than any mixture. So does a fit.
        let is_explained = breach.cause.as_ref().is_some_and(|cause| cause.confirmed)
            || breach.place.as_ref().is_some_and(|place| !place.suspects.is_empty());
        if let Some(mixture) = mixture.filter(|_| !is_explained) {
            (breach.mixture, breach.kind) = (Some(mixture.table), Some(BreachKind::Precision));
            breach.evidence.clear();
            (breach.cause, breach.whereabouts, breach.router) = (None, None, None);
        }
        Ok(())
    }

    /// The reference searches, and the contract decides which of its finalists hold.
    pub fn find_cause(&self, inquiry: &dyn Inquiry, judged: &Judged<'_>, breach: &mut Breach) -> Result<()> {
        let finalists = loop {
            let searched = inquiry.search(self.seconds.unwrap_or(USUAL_SECONDS).into(), CONTRACT.shares)?;
            breach.hypotheses_tried = searched.tried;
            let Some(name) = searched.trying else { break searched.finalists };
            self.events.send(Event::Activity(format!("trying hypothesis {}: {name}", searched.tried)));
        };
        let (mut tried, mut passing, mut too_noisy) = (Vec::new(), Vec::new(), Vec::new());
        for (index, Hypothesis { name, detail }) in finalists.into_iter().enumerate() {
            self.events.send(Event::Activity(format!("confirming: {detail}")));
            let Some(pair) = inquiry.evaluate(index)? else { continue };
            let report =
                judge_against(&judged.assessment.actual, pair, judged.expected, judged.expected.dtype).report;
            let ratio = report.statistics.first().map(|whole| whole.ratio).or(report.own_error);
            passing.extend((report.status == Status::Pass).then_some(index));
            too_noisy.extend(is_lost_in_rounding(&report, &judged.assessment.report).then_some(index));
            tried.push((
                index,
                Evidence { name, detail, ratio: ratio.unwrap_or(Num(f64::NAN)), holds: false },
            ));
        }
        let conclusion = inquiry.conclude(&passing, &too_noisy)?;
        let settled = |(index, evidence)| Evidence { holds: conclusion.holding.contains(&index), ..evidence };
        breach.evidence = tried.into_iter().map(settled).collect();
        breach.evidence.sort_by_key(|evidence| !evidence.holds);
        breach.pattern.extend(conclusion.notes);
        (breach.failures, breach.equivalents) = (conclusion.failures, conclusion.equivalents);
        if let Some(FittedPlace { sentence, parts, suspects, profiles, router }) = conclusion.place {
            (breach.whereabouts, breach.router) = (sentence, router);
            breach.place = Some(Place { parts, suspects, profiles });
        }
        breach.cause = conclusion.cause.or(breach.cause.take());
        if breach.cause.as_ref().is_some_and(|cause| cause.confirmed) {
            breach.kind = Some(BreachKind::Function);
        }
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
