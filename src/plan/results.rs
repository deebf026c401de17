//! What a run found: the contents of `report.json`. Outside scripts read it, so fields are only ever
//! added; `docs/reports.md` lists them.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::{EarlierStage, GateResult, PictureLayout, Plan, PlannedStage, RowLabels, StageId, Tolerance};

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
            ratio if !ratio.is_finite() => "not finite".into(),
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

/// A verdict as a command or a gate sees it. From best to worst, so that the worst of several is
/// their maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Pass,
    /// Every breach is listed as known, and so is every stage that one left unjudged.
    Known,
    Incomplete,
    /// The input was bad.
    Refused,
    /// The environment failed.
    Broken,
    /// A breach that is listed as known has stopped happening.
    Stale,
    Fail,
}

impl Outcome {
    pub fn verdict(self) -> Verdict {
        match self {
            Self::Pass | Self::Known => Verdict::Pass,
            Self::Stale | Self::Fail => Verdict::Fail,
            Self::Incomplete | Self::Refused | Self::Broken => Verdict::Incomplete,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Known => "KNOWN",
            Self::Refused => "REFUSED",
            Self::Broken => "BROKEN",
            Self::Stale => "STALE",
            Self::Pass | Self::Incomplete | Self::Fail => self.verdict().word(),
        }
    }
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standing: Option<GateResult>,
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
    pub interrupted: bool,
    /// Whether a module that no stage covers, or a part of the config that no input reaches, keeps
    /// the run from passing.
    pub require_coverage: bool,
    /// Whether it may pass without reaching the model's outputs.
    pub partial: bool,
    /// The cases whose traces `parity capture` wrote, so that no port had a part in them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub own_captures: Vec<String>,
    #[serde(flatten)]
    pub coverage: Coverage,
    pub below_floor: BelowFloor,
    pub notes: Vec<String>,
    /// A map under which a trace's tensors would fit the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proposed_map: Option<String>,
    /// What a hunt tried, beside the cases.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hunt: Option<super::Hunt>,
    pub cases: Vec<CaseReport>,
    /// Written from [`super::provenance::Provenance`], and read back whole whatever wrote it.
    pub provenance: Map<String, Value>,
}

/// The faults smaller than rounding that the passing stages were tested for. One fault may be in
/// both lists, for different stages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BelowFloor {
    pub ruled_out: Vec<TestedFault>,
    /// On this input, a port with the fault could not be told from one without.
    pub too_small: Vec<TestedFault>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestedFault {
    /// As a cause's.
    pub name: String,
    /// A phrase for a list: "epsilon 1e-5 for 1e-6".
    pub detail: String,
    /// In how many stages.
    pub stages: usize,
}

impl BelowFloor {
    pub fn add(&mut self, more: Self) {
        for (known, faults) in [(&mut self.ruled_out, more.ruled_out), (&mut self.too_small, more.too_small)]
        {
            for fault in faults {
                match known.iter_mut().find(|known| known.detail == fault.detail) {
                    Some(known) => known.stages += fault.stages,
                    None => known.push(fault),
                }
            }
        }
    }
}

/// What a verdict does not reach.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Coverage {
    /// Whether 16-bit stages span several blocks each, so that a pass rules out less.
    pub coarse: bool,
    /// The modules whose output reaches no planned stage.
    pub uncovered: Vec<String>,
    /// The inputs that nothing checks.
    pub trusted: Vec<String>,
    /// What the model can do that no case was large enough for.
    pub unexercised: Vec<String>,
    /// Those of them that the config has: a window, a RoPE switch, experts.
    pub unexercised_config: Vec<String>,
    /// The model's outputs that some step of a trace does not reach.
    pub missing_outputs: Vec<String>,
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
    pub layouts: BTreeMap<String, PictureLayout>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub backdrops: Vec<RowLabels>,
    pub stages: Vec<StageReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StageReport {
    pub name: String,
    pub id: StageId,
    pub status: Status,
    pub own_error: Option<Num>,
    pub noise_floor: Option<Num>,
    pub total_error: Option<Num>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// What the dump calls it, where a map has named it anew.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dump_name: Option<String>,
    /// The outermost modules that it answers for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules: Vec<String>,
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
    pub agreement: Option<Agreement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choices: Option<Choices>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Detail>,
    /// In a gate, the reason of the known breach that excuses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub known: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<EarlierStage>,
    /// Since the stage before. It is stored in `provenance`, so that equal runs have equal stages.
    #[serde(skip)]
    pub seconds: f64,
}

/// A stage's discrete choices, such as a router's: one for each token that each top-k serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Choices {
    pub made: usize,
    /// The near-ties that the port decided otherwise than the truth, and was judged under.
    pub flips: usize,
    /// Those that the baseline would have.
    pub baseline_flips: usize,
}

/// A trace's logits beside those of the model on its own weights. It does not gate.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agreement {
    /// The mean over the positions, in nats.
    pub kl_divergence: Num,
    pub same_top_token: usize,
    pub positions: usize,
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
    /// Absent where the misses are only counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enforced: Option<Tolerance>,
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
    /// In a flat step: whose the first wrong row is, and its position in that request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    pub flat_index: Option<usize>,
    pub coordinates: Vec<usize>,
    pub actual: Option<Num>,
    pub reference: Option<Num>,
    /// The digits of those two, where they are integers that a JSON number cannot hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exact: Option<[String; 2]>,
    pub max_absolute: Option<Num>,
    pub mismatches: Option<usize>,
    pub elements: Option<usize>,
    pub kind: Option<BreachKind>,
    /// A line for a map, which states the roundings that explain a breach of precision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mixture: Option<String>,
    pub cause: Option<Cause>,
    /// From a hunt: what an input needs to show the fault. It follows "the port".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger: Option<String>,
    /// Other edits that are the same function as the confirmed cause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub equivalents: Vec<String>,
    /// The place of the error inside the stage, if no cause is confirmed.
    #[serde(rename = "where")]
    pub whereabouts: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<super::Place>,
    /// A router whose own stage passed, if the fault is in the picks that it handed on to this one.
    #[serde(skip)]
    pub router: Option<String>,
    /// What the hypotheses that could not be run said.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<String>,
    /// The first wrong value inside a block.
    pub part: Option<String>,
    /// In a StableHLO module: the operation, such as `stablehlo.cosine`, and its `FILE:LINE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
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

/// What an element's error is measured in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scale {
    /// Its row's noise floor.
    #[default]
    Floor,
    /// `atol + rtol * |reference|`.
    Tolerance,
    /// Nothing: integers are equal or not.
    Exact,
}

/// Levels are bytes, in base64: `16 * log10(error / scale) + 32`, and 255 where not finite.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Detail {
    pub shape: Vec<usize>,
    pub dtype: String,
    pub is_sampled: bool,
    pub scale: Scale,
    /// On the scale of a tolerance, the largest error of an element.
    pub share_of_tolerance: Option<Num>,
    pub worst: Vec<ElementPair>,
    /// Elements in each half decade of levels, and last those that are not finite.
    pub histogram: Vec<usize>,
    pub heatmap: Option<Heatmap>,
    pub row_levels: Option<String>,
    /// For pixels as planes, a map of each view. They follow one another in `levels`.
    pub view_levels: Option<Heatmap>,
    pub pictures: Option<Pictures>,
    pub integers: Option<IntegerDiff>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ElementPair {
    pub coordinates: Vec<usize>,
    pub actual: Num,
    pub reference: Num,
    /// As a breach's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exact: Option<[String; 2]>,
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
    /// As a breach's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exact: Option<[Vec<String>; 2]>,
}

impl Report {
    /// Whether it speaks for less than a port, from the model's inputs to its outputs.
    pub fn is_partial(&self) -> bool {
        !self.coverage.missing_outputs.is_empty() || !self.own_captures.is_empty()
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

impl CaseReport {
    pub fn planned(plan: &Plan) -> Self {
        Self {
            name: plan.name.clone(),
            prompt: plan.prompt.clone(),
            stages: plan.stages().map(|stage| StageReport::planned(plan, stage)).collect(),
            ..Self::default()
        }
    }
}

impl StageReport {
    pub fn planned(plan: &Plan, stage: &PlannedStage) -> Self {
        Self { name: plan.name_of(&stage.id), modules: stage.modules.clone(), ..Self::not_run(&stage.id) }
    }

    pub fn not_run(id: &StageId) -> Self {
        Self { name: id.to_string(), id: id.clone(), ..Self::default() }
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
    /// Its case and stage are left for [`Self::placed`].
    pub fn new(message: String) -> Self {
        Self { message, ..Self::default() }
    }

    pub fn placed(self, case: &str, stage: &str) -> Self {
        Self { case: case.to_owned(), stage: stage.to_owned(), ..self }
    }
}
