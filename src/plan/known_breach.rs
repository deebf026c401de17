//! A gate's entries for breaches that are accepted for now, and how far each one reaches.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Deserializer, Serialize};
use unicode_normalization::UnicodeNormalization;

use super::{Breach, Num, Report, StageReport, Status};
use crate::files::text;

/// A waiver from `parity.toml`. In its patterns, `*` stands for any text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownBreach {
    pub run: String,
    pub case: Option<String>,
    pub stage: String,
    pub reason: String,
    /// The largest [`BreachSize`] that it excuses.
    #[serde(default, deserialize_with = "read_bound", skip_serializing_if = "Option::is_none")]
    pub at_most: Option<Num>,
    /// The name or the detail of the cause that must be confirmed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// TOML has `inf`, and a report has the text `Infinity` for it.
fn read_bound<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Num>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`at_most` must be a number")]
    enum Written {
        Number(f64),
        Text(Num),
    }
    let (Written::Number(bound) | Written::Text(Num(bound))) = Written::deserialize(deserializer)?;
    if bound > 0.0 {
        Ok(Some(Num(bound)))
    } else {
        Err(serde::de::Error::custom("`at_most` must be above 0"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BreachSize {
    Floors(f64),
    /// For a stage that must be exact, and so has no floor.
    WrongElements(usize),
    /// A wrong shape, a missing tensor, or values that are not finite.
    Unmeasured,
}

impl BreachSize {
    /// The figure of the breach's own message, unless another statistic is further out. A statistic with a
    /// wider limit is scaled to the whole tensor's, since it is as much larger in an honest port.
    fn of(stage: &StageReport, breach: Option<&Breach>) -> Self {
        let (statistics, mismatches) = (&stage.statistics, breach.and_then(|breach| breach.mismatches));
        let largest_error = breach.and_then(|breach| breach.max_absolute);
        let mut figures = statistics.iter().map(|statistic| statistic.ratio).chain(largest_error);
        if figures.any(|figure| !figure.0.is_finite()) {
            return Self::Unmeasured;
        }
        let Some(whole) = statistics.first() else {
            return mismatches.map_or(Self::Unmeasured, Self::WrongElements);
        };
        let quoted = statistics.iter().find(|statistic| statistic.ratio.0 > statistic.limit).unwrap_or(whole);
        let scaled =
            statistics.iter().map(|other| other.ratio.0.abs() * (whole.limit / other.limit).min(1.0));
        Self::Floors(scaled.fold(quoted.ratio.0, f64::max))
    }

    pub fn figure(self) -> f64 {
        match self {
            Self::Floors(floors) => floors,
            Self::WrongElements(count) => count as f64,
            Self::Unmeasured => f64::INFINITY,
        }
    }
}

/// A breach at a stage that an entry names.
pub struct ListedBreach<'r> {
    pub case: &'r str,
    pub stage: &'r str,
    pub breach: Option<&'r Breach>,
    pub size: BreachSize,
    /// Of the entries that name it, the most specific.
    pub entry: &'r KnownBreach,
}

impl ListedBreach<'_> {
    pub fn has_grown(&self) -> bool {
        self.entry.at_most.is_some_and(|bound| self.size.figure() > bound.0)
    }

    /// Whether its cause is the entry's. `None` if the entry states none, or none was looked for.
    pub fn has_its_cause(&self) -> Option<bool> {
        let (stated, breach) = (self.entry.cause.as_ref()?, self.breach?);
        match breach.cause.as_ref().filter(|cause| cause.confirmed) {
            Some(cause) => Some(fits(stated, &cause.name) || fits(stated, &cause.detail)),
            None => (breach.hypotheses_tried > 0).then_some(false),
        }
    }

    /// Whether it is not the breach that was accepted.
    pub fn is_another(&self) -> bool {
        self.has_grown() || self.has_its_cause() == Some(false)
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    let composed = |text: &str| text.nfc().collect::<String>();
    text::wildcard_matches(&composed(pattern.trim()), &composed(name)).is_some()
}

impl KnownBreach {
    pub fn is_of_run(&self, run: &str) -> bool {
        fits(&self.run, run)
    }

    pub fn names(&self, case: &str, stage: &str) -> bool {
        fits(&self.stage, stage) && self.case.as_ref().is_none_or(|pattern| fits(pattern, case))
    }

    fn most_specific<'k>(entries: &'k [Self], case: &str, stage: &str) -> Option<&'k Self> {
        let spelled = |pattern: &str| pattern.trim().chars().filter(|&letter| letter != '*').count();
        let naming = entries.iter().rev().filter(|entry| entry.names(case, stage));
        naming
            .max_by_key(|entry| [&entry.stage, entry.case.as_deref().unwrap_or(""), &entry.run].map(spelled))
    }
}

impl Report {
    pub fn listed_breaches<'r>(&'r self, entries: &'r [KnownBreach]) -> Vec<ListedBreach<'r>> {
        let breaches: HashMap<_, _> =
            self.breaches().map(|breach| ((&breach.case, &breach.stage), breach)).collect();
        let stages = self.cases.iter().flat_map(|case| case.stages.iter().map(move |stage| (case, stage)));
        let failed = stages.filter(|(_, stage)| stage.status == Status::Fail);
        failed
            .filter_map(|(case, stage)| {
                let entry = KnownBreach::most_specific(entries, &case.name, &stage.name)?;
                let breach = breaches.get(&(&case.name, &stage.name)).copied();
                let size = BreachSize::of(stage, breach);
                Some(ListedBreach { case: &case.name, stage: &stage.name, breach, size, entry })
            })
            .collect()
    }

    /// The case and the stage of each breach that an entry names and does not excuse.
    pub fn outgrown(&self, entries: &[KnownBreach]) -> HashSet<(String, String)> {
        let outgrown = self.listed_breaches(entries).into_iter().filter(ListedBreach::is_another);
        outgrown.map(|listed| (listed.case.to_owned(), listed.stage.to_owned())).collect()
    }

    /// Gives each stage that a known breach excuses its reason. Only a case with a breach has any.
    pub fn mark_known(&mut self) {
        let Some(standing) = &self.standing else { return };
        let outgrown = self.outgrown(&standing.known_breaches);
        for case in &mut self.cases {
            let has_breach = case.stages.iter().any(|stage| stage.status == Status::Fail);
            for stage in case.stages.iter_mut().filter(|stage| has_breach && stage.status != Status::Pass) {
                let entry = KnownBreach::most_specific(&standing.known_breaches, &case.name, &stage.name);
                let is_outgrown = outgrown.contains(&(case.name.clone(), stage.name.clone()));
                stage.known = entry.filter(|_| !is_outgrown).map(|entry| entry.reason.clone());
            }
        }
    }
}
