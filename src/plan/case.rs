//! A case, which is what is asked, and its plan: every stage that must be judged for it to pass.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::request::Request;
use super::{Holds, Part, RequestId, RowLabels, StageId};
use crate::files::digest;

pub struct Case {
    pub name: &'static str,
    pub requests: Vec<CaseRequest>,
    /// How an engine interleaves the requests.
    pub actions: Vec<Action>,
}

pub struct CaseRequest {
    /// Empty where the case has one request.
    pub label: &'static str,
    pub request: Request,
    pub repeats: Option<RequestId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Steps first, if that is what it takes to free a slot.
    Admit(RequestId),
    Step,
    Cancel(RequestId),
    /// Steps until every request has ended.
    Drain,
    Reset,
}

impl Case {
    pub fn single(name: &'static str, request: Request) -> Self {
        Self {
            name,
            requests: vec![CaseRequest { label: "", request, repeats: None }],
            actions: vec![Action::Admit(0), Action::Drain],
        }
    }

    /// The hash of each case's inputs, by its name.
    pub fn hashes<'c>(cases: impl IntoIterator<Item = &'c Self>) -> BTreeMap<String, String> {
        let hash = |case: &Self| {
            digest::of(case.requests.iter().map(|part| part.request.digest()).collect::<String>())
        };
        cases.into_iter().map(|case| (case.name.to_owned(), hash(case))).collect()
    }
}

impl CaseRequest {
    /// Follows the names of the request's stages.
    pub fn suffix(&self) -> String {
        if self.label.is_empty() { String::new() } else { format!("@{}", self.label) }
    }
}

/// Made before any stage runs, so that one that never arrives cannot count as passed.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The case's place in the list that the port and the reference were both given.
    pub case: usize,
    pub name: String,
    pub prompt: String,
    pub requests: Vec<RequestPlan>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct RequestPlan {
    /// In the order computed. A request that generates lists its prompt's stages, and then `tokens`.
    pub stages: Vec<PlannedStage>,
    pub gaps: Gaps,
    /// Where only the reference knows it.
    pub row_labels: Option<RowLabels>,
    /// Follows the names of the request's stages.
    #[serde(skip)]
    pub suffix: String,
    /// The fewest tokens that it may end with, short of an end token.
    #[serde(skip)]
    pub least_tokens: usize,
    /// An earlier request that it must match bit for bit.
    #[serde(skip)]
    pub repeats: Option<RequestId>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct PlannedStage {
    pub id: StageId,
    /// The stages that the reference keeps its own of, so that a wrong one is inherited here.
    pub depends: Vec<StageId>,
    /// The model's modules whose output reaches this stage before it reaches any other.
    pub modules: Vec<String>,
    /// Set where it is only some rows of a trace's tensor.
    pub part: Option<Part>,
    /// The trace's tensor that must be added to the one of the stage's name.
    pub addend: Option<String>,
}

/// What a request leaves open even if every one of its stages passes.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Gaps {
    /// Whether 16-bit stages span several blocks each.
    pub coarse: bool,
    /// Modules whose output reaches no stage, in some step.
    pub uncovered: Vec<String>,
    /// Inputs that nothing checks.
    pub trusted: Vec<String>,
    /// The model's outputs that some step does not reach, as a trace would name them.
    pub missing_outputs: Vec<String>,
    /// What the config has that this input is too short for, such as a window.
    pub unexercised_config: Vec<String>,
    /// What else the model can do that this input is too small for.
    pub unexercised: Vec<String>,
    /// Whether the model keeps a cache, so that a run with no later step has not tried it.
    pub can_decode: bool,
}

/// Where a tower's rows lie on the pictures, for the report's page to draw.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PictureLayout {
    #[serde(default)]
    pub request: RequestId,
    /// Frames, height and width of each picture, in patches.
    pub grids: Vec<[usize; 3]>,
    pub frames_per_patch: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merge: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_index: Option<Vec<usize>>,
}

impl PlannedStage {
    /// A stage that inherits nothing and answers for no module.
    pub fn alone(id: StageId) -> Self {
        Self { id, depends: Vec::new(), modules: Vec::new(), part: None, addend: None }
    }
}

impl Plan {
    /// A case of one request that generates nothing.
    pub fn single(case: usize, name: &str, request: RequestPlan) -> Self {
        Self { case, name: name.to_owned(), prompt: String::new(), requests: vec![request] }
    }

    /// The plan of a case whose requests generate. `prompt_plan` gives one request's stages up to
    /// its first logits.
    pub fn generating<E>(
        index: usize,
        case: &Case,
        prompt_plan: impl Fn(&Request) -> Result<RequestPlan, E>,
    ) -> Result<Self, E> {
        const SHOWN_PROMPT: usize = 2000;
        let mut requests = Vec::new();
        for (id, part) in case.requests.iter().enumerate() {
            let mut plan = prompt_plan(&part.request)?;
            plan.stages.push(PlannedStage::alone(Holds::Tokens.in_prompt()));
            for stage in &mut plan.stages {
                stage.depends.iter_mut().chain([&mut stage.id]).for_each(|stage| stage.request = id);
            }
            let is_cancelled = case.actions.contains(&Action::Cancel(id));
            let least_tokens = if is_cancelled { 1 } else { part.request.max_new_tokens };
            requests.push(RequestPlan { suffix: part.suffix(), least_tokens, repeats: part.repeats, ..plan });
        }
        let prompt = match &case.requests[..] {
            [only] => only.request.text().chars().take(SHOWN_PROMPT).collect(),
            _ => String::new(),
        };
        Ok(Self { case: index, name: case.name.to_owned(), prompt, requests })
    }

    pub fn stages(&self) -> impl Iterator<Item = &PlannedStage> {
        self.requests.iter().flat_map(|request| &request.stages)
    }

    /// The stage's name in reports.
    pub fn name_of(&self, stage: &StageId) -> String {
        format!("{stage}{}", self.requests[stage.request].suffix)
    }
}

impl RequestPlan {
    /// The stages of one decode step. They cannot all be listed ahead, since any token may be the last.
    pub fn decode_step(&self, step: usize) -> impl Iterator<Item = PlannedStage> {
        let repeated = self.stages.iter().filter(|stage| stage.id.holds.repeats_in_decode());
        repeated.map(move |stage| PlannedStage { id: StageId { step, ..stage.id.clone() }, ..stage.clone() })
    }
}
