//! `report.json`. Outside scripts read it, so fields are only ever added; `docs/reports.md` lists them.

use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::error::Result;
use crate::files::text;

pub const SCHEMA: u32 = 1;
pub const FILE: &str = "report.json";

/// A number that is written as a string where it is not finite.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Num(pub f64);

impl Serialize for Num {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            number if number.is_finite() => serializer.serialize_f64(number),
            number if number.is_nan() => serializer.serialize_str("NaN"),
            number => serializer.serialize_str(if number > 0.0 { "Infinity" } else { "-Infinity" }),
        }
    }
}

impl<'de> Deserialize<'de> for Num {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number = value.as_f64().or_else(|| value.as_str()?.parse().ok());
        number.map(Self).ok_or_else(|| serde::de::Error::custom("expected a number"))
    }
}

impl Num {
    /// As in "410x its noise floor".
    pub fn multiple(self) -> String {
        match self.0 {
            ratio if ratio < 10.0 => format!("{ratio:.2}x"),
            ratio if ratio < 1e6 => format!("{ratio:.0}x"),
            ratio => format!("{ratio:.1e}x"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    #[default]
    Incomplete,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pass,
    Fail,
    #[default]
    NotRun,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub schema: u32,
    pub verdict: Verdict,
    pub family: Option<String>,
    pub dtype: Option<String>,
    /// What was judged against what, in a few words.
    pub title: String,
    /// The command that repeats the run.
    pub command: String,
    pub first_breach: Option<Breach>,
    /// Under `--keep-going`, those after the first.
    pub later_breaches: Vec<Breach>,
    /// Why the run ended without a verdict.
    pub error: Option<String>,
    /// Whether 16-bit stages span several blocks each, so that a pass rules out less.
    pub coarse: bool,
    /// The modules of a traced model that no stage covers.
    pub uncovered: Vec<String>,
    pub notes: Vec<String>,
    pub cases: Vec<CaseReport>,
    pub provenance: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CaseReport {
    pub name: String,
    pub prompt: String,
    /// The port's new tokens. With several requests, those of the first to end.
    pub tokens: Vec<u32>,
    pub answers: Vec<Answer>,
    /// By the suffix of a request's stages.
    pub layouts: Map<String, Value>,
    pub stages: Vec<StageReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StageReport {
    pub name: String,
    pub status: Status,
    pub own_error: Option<Num>,
    pub noise_floor: Option<Num>,
    pub total_error: Option<Num>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub statistics: Vec<Statistic>,
    /// With the reference's chained run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cosine: Option<Num>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<GateMisses>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantisation_loss: Option<Num>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Detail>,
}

/// In multiples of the noise floor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statistic {
    pub name: String,
    pub ratio: Num,
    pub limit: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GateMisses {
    pub misses: usize,
    /// The reference's own chained run against its truth, under the same gate.
    pub reference_misses: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BreachKind {
    Function,
    Precision,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Breach {
    pub case: String,
    pub stage: String,
    /// Follows the stage's name: "is 410x its noise floor."
    pub message: String,
    pub flat_index: Option<usize>,
    pub coordinates: Vec<usize>,
    pub actual: Option<Num>,
    pub reference: Option<Num>,
    pub max_absolute: Option<Num>,
    pub mismatches: Option<usize>,
    pub elements: Option<usize>,
    pub kind: Option<BreachKind>,
    pub cause: Option<Cause>,
    /// The first wrong value inside a block.
    pub part: Option<String>,
    pub pattern: Vec<String>,
    pub hypotheses_tried: usize,
    pub evidence: Vec<Evidence>,
    /// The modules that ran since the stage before.
    pub span: Vec<String>,
    pub dump_next: Vec<String>,
    pub reproducer: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cause {
    pub name: String,
    pub detail: String,
    pub confirmed: bool,
}

/// A hypothesis that brought the reference nearer to the port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub name: String,
    pub detail: String,
    pub ratio: Num,
    pub holds: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub stage: String,
    pub text: String,
    pub reference_text: String,
    pub steps: Vec<TokenStep>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenStep {
    pub token: u32,
    /// The truth's choice, and that of the reference's chained run, on the port's prefix.
    pub reference: u32,
    pub chained: Option<u32>,
    /// Between the truth's two best logits.
    pub margin: Num,
    pub near_tie: bool,
    pub text: String,
    pub reference_text: String,
}

/// Levels are bytes, in base64: `16 * log10(error / floor) + 32`, and 255 where not finite.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Detail {
    pub shape: Vec<usize>,
    pub dtype: String,
    pub is_sampled: bool,
    pub worst: Vec<ElementPair>,
    /// Elements in each half decade of levels, and last those that are not finite.
    pub histogram: Vec<usize>,
    pub heatmap: Option<Heatmap>,
    pub row_levels: Option<String>,
    pub pictures: Option<Pictures>,
    pub integers: Option<IntegerDiff>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ElementPair {
    pub coordinates: Vec<usize>,
    pub actual: Num,
    pub reference: Num,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heatmap {
    pub rows: usize,
    pub columns: usize,
    pub levels: String,
}

/// A JPEG in base64 for each view. The port's are left out where they equal the reference's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pictures {
    pub reference: Vec<String>,
    pub actual: Vec<String>,
    pub difference: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IntegerDiff {
    pub start: usize,
    pub actual: Vec<Num>,
    pub reference: Vec<Num>,
}

impl Report {
    pub fn read(folder: &Path) -> Result<Self> {
        text::read_versioned(&folder.join(FILE), SCHEMA)
    }

    pub fn stages(&self) -> impl Iterator<Item = &StageReport> {
        self.cases.iter().flat_map(|case| &case.stages)
    }

    pub fn count(&self, status: Status) -> usize {
        self.stages().filter(|stage| stage.status == status).count()
    }

    pub fn breaches(&self) -> impl Iterator<Item = &Breach> {
        self.first_breach.iter().chain(&self.later_breaches)
    }

    /// The outcome in a sentence or two.
    pub fn headline(&self) -> String {
        let (passed, skipped) = (self.count(Status::Pass), self.count(Status::NotRun));
        let cases =
            if self.cases.len() == 1 { "1 case".to_owned() } else { format!("{} cases", self.cases.len()) };
        let coarse = if self.coarse {
            " The trace is coarse: a 16-bit stage that spans several blocks can hide a fault."
        } else {
            ""
        };
        let first_reason = self
            .stages()
            .find(|stage| stage.status == Status::NotRun)
            .and_then(|stage| Some((&stage.name, stage.reason.as_ref()?)));
        match (&self.first_breach, self.verdict, &self.error, first_reason) {
            (Some(breach), ..) => breach.headline(),
            (None, Verdict::Pass, ..) => format!("All {passed} stages of {cases} passed.{coarse}"),
            (None, _, Some(error), _) => {
                format!("{passed} stages passed and {skipped} were not run: {error}")
            }
            (None, _, None, Some((stage, reason))) => format!(
                "{passed} stages passed and {skipped} were not judged. The first is {stage}: {reason}."
            ),
            (None, _, None, None) => format!("{passed} stages passed and {skipped} were not run."),
        }
    }
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pass => "PASS",
            Self::Fail => "FAIL",
            Self::Incomplete => "INCOMPLETE",
        }
    }
}

impl StageReport {
    pub fn not_run(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub fn skip(&mut self, reason: &str) {
        (self.status, self.reason) = (Status::NotRun, Some(reason.to_owned()));
    }

    /// The statistic that is nearest to its limit, or furthest over it.
    pub fn tightest(&self) -> Option<&Statistic> {
        self.statistics
            .iter()
            .max_by(|a, b| (a.ratio.0 / a.limit).abs().total_cmp(&(b.ratio.0 / b.limit).abs()))
    }
}

impl Breach {
    pub fn new(stage: &str, message: String) -> Self {
        Self { stage: stage.to_owned(), message, ..Self::default() }
    }

    pub fn placed(self, case: &str, stage: &str) -> Self {
        Self { case: case.to_owned(), stage: stage.to_owned(), ..self }
    }

    pub fn headline(&self) -> String {
        let cause = match (&self.cause, self.kind) {
            (Some(Cause { detail, confirmed: true, .. }), _) => format!(" Cause (confirmed): {detail}."),
            (Some(Cause { detail, .. }), _) => {
                format!(" No cause was confirmed, since several fit. The nearest: {detail}.")
            }
            (None, Some(BreachKind::Precision)) => {
                " It is a breach of precision: in f32 the same stage passes.".into()
            }
            (None, _) if self.hypotheses_tried > 0 => {
                format!(" No cause was confirmed ({} hypotheses tried).", self.hypotheses_tried)
            }
            (None, _) => String::new(),
        };
        format!("{} {}{cause}", self.stage, self.message)
    }
}
