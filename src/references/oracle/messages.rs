//! All that Rust says to the oracle, and what it answers. `protocol/messages.py` has the same
//! names and fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::endpoint::{Message, Opening, Wire};
use crate::host::python::Versions;
use crate::plan::request::{Picture, Request};
use crate::plan::{
    ChoiceLimits, Choices, Conclusion, ExpertUse, Outline, Pair, Pairing, RequestPlan, Roundings, Searched,
    ShareLimits, Shares, StageId, TokenMargin,
};
use crate::tensor::{DType, Tensor};

macro_rules! answered_by {
    ($($message:ident => $reply:ty;)*) => {
        $(impl Message for $message {
            const NAME: &'static str = stringify!($message);
            type Reply = $reply;
        })*
    };
}
pub(super) use answered_by;

answered_by! {
    Start => Versions;
    UseDevice => ();
    JoinCluster => usize;
    LeaveCluster => ();
    Origin => String;
    EndRun => bool;
    Notes => Vec<String>;
    PlanRequest => RequestPlan;
    LayOver => ();
    Parameters => BTreeMap<String, String>;
    Inputs => Vec<(String, Wire)>;
    PairByValue => Option<Pairing>;
    PlanSuite => (Vec<SuiteCase>, Vec<String>);
    Edges => crate::plan::ModelEdges;
    ReuseSurveys => ();
    SuiteInputs => Vec<(String, Wire)>;
    CaptureCase => Vec<(String, Wire)>;
    Capture => Vec<(String, Wire)>;
    Survey => Surveyed;
    Advance => Option<Arrival>;
    ChooseAs => Chosen;
    AskTotals => Totals;
    Supply => ();
    Token => ();
    InF32 => WirePair;
    Close => ();
    AskOutline => Outline;
    Search => Searched;
    Evaluate => Option<WirePair>;
    Conclude => Conclusion;
    AskShares => Shares;
    BaselineUnder => Wire;
    Materials => Vec<(String, Wire)>;
    Parts => BTreeMap<String, WirePair>;
}

macro_rules! opens_endpoint {
    ($($message:ident;)*) => {
        $(impl Opening for $message {
            const NAME: &'static str = stringify!($message);
        })*
    };
}
pub(super) use opens_endpoint;

opens_endpoint! {
    LoadFamily;
    LoadModel;
    LoadModule;
    OpenRequest;
    ReadTrace;
    OpenTrace;
    Inquire;
}

// To the root.

#[derive(Serialize)]
pub struct Start {
    pub threads: usize,
    pub keeps_products: bool,
}

#[derive(Serialize)]
pub struct UseDevice {
    pub name: String,
}

#[derive(Serialize)]
pub struct JoinCluster {
    pub address: String,
    pub threads: usize,
}

#[derive(Serialize)]
pub struct LeaveCluster {}

#[derive(Serialize)]
pub struct Source {
    pub folder: String,
    /// What the weights are stored in.
    pub dtype: DType,
    pub trust_remote_code: bool,
}

#[derive(Serialize)]
pub struct LoadFamily {
    pub name: &'static str,
    pub source: Source,
    pub max_patches: Option<usize>,
}

#[derive(Serialize)]
pub struct LoadModel {
    pub source: Source,
}

#[derive(Serialize)]
pub struct LoadModule {
    pub file: String,
    pub function: String,
}

// To a loaded model.

#[derive(Serialize)]
pub struct Origin {}

#[derive(Serialize)]
pub struct EndRun {}

#[derive(Serialize)]
pub struct Notes {}

/// A [`Request`], with each picture as its file's bytes.
#[derive(Serialize)]
pub struct Asked {
    conversation: serde_json::Value,
    plain_conversation: serde_json::Value,
    pictures: Vec<Wire>,
    video: Vec<Wire>,
    fps: f64,
    patch_cap: Option<usize>,
    audio: Option<Wire>,
}

impl From<&Request> for Asked {
    fn from(request: &Request) -> Self {
        let bytes = |file: &Picture| Wire(Tensor::new(&[file.bytes.len()], file.bytes.to_vec()));
        Self {
            conversation: request.conversation(true),
            plain_conversation: request.conversation(false),
            pictures: request.pictures.iter().map(bytes).collect(),
            video: request.video.iter().flat_map(|video| &video.files).map(bytes).collect(),
            fps: request.video.as_ref().map_or(0.0, |video| video.fps),
            patch_cap: request.patch_cap,
            audio: request.audio.as_ref().map(bytes),
        }
    }
}

/// Which passes run besides the truth and the baseline.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Passes {
    pub chained: bool,
    /// The chained run in the truth's precision, to show whether a fixed gate can be met at all.
    pub chained_truth: bool,
    /// The chained run on the checkpoint's own weights, where the port's lie over them.
    pub unquantised: bool,
    /// Whether those three run only as far as a stage whose totals are asked for.
    pub on_demand: bool,
    /// Whether the chained runs may use fused attention, since they gate nothing.
    pub fused: bool,
    /// Whether one f32 run is all that there is, as both the truth and the baseline.
    pub fast_path: bool,
}

#[derive(Serialize)]
pub struct PlanRequest {
    pub request: Asked,
}

#[derive(Serialize)]
pub struct OpenRequest {
    pub request: Asked,
    pub dtype: DType,
    pub passes: Passes,
}

#[derive(Serialize)]
pub struct Parameters {
    /// The checkpoint's tensors. A head that it does not store has no shape.
    pub shapes: Vec<(String, Option<Vec<usize>>)>,
}

#[derive(Serialize)]
pub struct Inputs {
    pub request: Asked,
}

#[derive(Serialize)]
pub struct LayOver {
    pub name: String,
    pub weight: Wire,
}

#[derive(Serialize)]
pub struct PlanSuite {
    pub most_tokens: usize,
    pub request: Option<Asked>,
}

#[derive(Deserialize)]
pub struct SuiteCase {
    pub name: String,
    pub purpose: String,
}

#[derive(Serialize)]
pub struct Edges {}

#[derive(Serialize)]
pub struct ReuseSurveys {
    pub is_on: bool,
}

#[derive(Serialize)]
pub struct SuiteInputs {
    pub index: usize,
}

#[derive(Serialize)]
pub struct CaptureCase {
    pub index: usize,
    pub dtype: DType,
}

#[derive(Serialize)]
pub struct Capture {
    pub request: Asked,
    pub dtype: DType,
    pub new_tokens: usize,
}

#[derive(Serialize)]
pub struct PairByValue {
    pub tensors: Vec<(String, Wire)>,
    pub request: Option<Asked>,
    pub dtype: DType,
}

#[derive(Serialize)]
pub struct ReadTrace {
    pub tensors: Vec<(String, Wire)>,
    pub trusted: Vec<String>,
    pub last_rows: Vec<String>,
    pub request: Option<Asked>,
    pub dtype: DType,
    pub is_dtype_stated: bool,
    /// By module pattern, the most specific first.
    pub module_dtypes: Vec<(String, DType)>,
    pub cache_dtype: Option<DType>,
    pub roundings: Roundings,
}

// To a trace.

#[derive(Serialize)]
pub struct Survey {}

#[derive(Deserialize)]
pub struct Surveyed {
    pub plan: RequestPlan,
    pub notes: Vec<String>,
    pub proposed_map: Option<String>,
    /// The library whose resize the trace's pixels match.
    pub backend: Option<String>,
    pub is_all_f32: bool,
}

#[derive(Serialize)]
pub struct OpenTrace {
    pub passes: Passes,
}

// To a session.

#[derive(Serialize)]
pub struct Advance {}

/// The oracle's side of a stage. [`crate::plan::Expected`] explains the fields.
#[derive(Deserialize)]
pub struct Arrival {
    pub stage: StageId,
    pub truth: Wire,
    pub baseline: Wire,
    pub chained: Option<Wire>,
    pub chained_truth: Option<Wire>,
    pub unquantised: Option<Wire>,
    pub masked_rows: Option<Wire>,
    pub span: Vec<String>,
    pub dtype: DType,
    pub longest_sum: usize,
    pub has_choices: bool,
    pub experts: Vec<ExpertUse>,
    pub margins: Vec<TokenMargin>,
    pub is_quantised: bool,
}

#[derive(Serialize)]
pub struct AskTotals {}

#[derive(Deserialize)]
pub struct Totals {
    pub chained: Option<Wire>,
    pub unquantised: Option<Wire>,
}

#[derive(Serialize)]
pub struct ChooseAs {
    pub port: Wire,
    pub limits: ChoiceLimits,
}

#[derive(Deserialize)]
pub struct Chosen {
    pub choices: Choices,
    pub settled: Option<WirePair>,
}

#[derive(Serialize)]
pub struct Supply {
    pub port: Wire,
}

#[derive(Serialize)]
pub struct Token {
    pub token: u32,
}

#[derive(Serialize)]
pub struct InF32 {}

#[derive(Serialize)]
pub struct Inquire {
    pub port: Wire,
}

#[derive(Serialize)]
pub struct Close {}

#[derive(Deserialize)]
pub struct WirePair {
    truth: Wire,
    baseline: Wire,
}

impl From<WirePair> for Pair {
    fn from(pair: WirePair) -> Self {
        Self { truth: pair.truth.0, baseline: pair.baseline.0 }
    }
}

// To an inquiry.

#[derive(Serialize)]
pub struct AskOutline {}

#[derive(Serialize)]
pub struct Search {
    pub seconds: f64,
    pub limits: ShareLimits,
}

#[derive(Serialize)]
pub struct Conclude {
    pub passing: Vec<usize>,
    pub too_noisy: Vec<usize>,
}

#[derive(Serialize)]
pub struct AskShares {
    pub limits: ShareLimits,
    pub modules: Vec<String>,
}

#[derive(Serialize)]
pub struct Evaluate {
    pub index: usize,
}

#[derive(Serialize)]
pub struct BaselineUnder {
    pub module_dtypes: Vec<(String, DType)>,
    pub cache_dtype: Option<DType>,
    pub roundings: Roundings,
}

#[derive(Serialize)]
pub struct Materials {}

#[derive(Serialize)]
pub struct Parts {}
