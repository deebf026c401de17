//! The oracle as the reference of a server. It chooses the questions, and reads each reply's tokens.
//! `rpc/served.py` is the other half.

use serde::{Deserialize, Serialize};

use super::ModelOracle;
use super::endpoint::{Endpoint, Message, Opening, Wire};
use super::lockstep::Lockstep;
use super::messages::{Asked, WirePair, answered_by, opens_endpoint};
use crate::error::Result;
use crate::limits;
use crate::plan::request::Request;
use crate::plan::served::{Abilities, Arithmetic, Prompt, Question, Reply, ServerLimits};
use crate::plan::{BelowFloor, Cause, Expectations, Pair, PlannedStage, ShareLimits};
use crate::tensor::Tensor;

answered_by! {
    TrialPrompts => Vec<Prompt>;
    PlanServer => ();
    NextCase => Option<ServedCase>;
    AskStanding => Standing;
    AskGiven => Given;
    UnderArithmetic => WirePair;
    RecogniseWeights => Option<WeightFormat>;
    ExplainPrompt => Option<Cause>;
    Locate => Located;
}

opens_endpoint! {
    OpenServer;
    ReadReplies;
    ReadChosen;
    OpenReplies;
}

#[derive(Serialize)]
struct OpenServer {
    limits: ShareLimits,
    server_limits: ServerLimits,
}

#[derive(Serialize)]
struct TrialPrompts {}

#[derive(Serialize)]
struct PlanServer {
    abilities: Abilities,
    request: Option<Asked>,
    new_tokens: Option<usize>,
    most_tokens: usize,
    budget: usize,
}

#[derive(Serialize)]
struct NextCase {
    may_sample_on: bool,
}

#[derive(Serialize)]
struct ReadReplies {
    replies: Vec<Reply>,
}

#[derive(Serialize)]
struct ReadChosen {
    questions: Vec<Question>,
    replies: Vec<Reply>,
}

#[derive(Serialize)]
struct AskStanding {}

#[derive(Serialize)]
struct AskGiven {}

#[derive(Serialize)]
struct UnderArithmetic {
    arithmetic: Arithmetic,
}

#[derive(Serialize)]
struct RecogniseWeights {
    adopts: bool,
}

#[derive(Serialize)]
struct OpenReplies {
    arithmetic: Arithmetic,
}

#[derive(Serialize)]
struct ExplainPrompt {}

#[derive(Serialize)]
struct Locate {}

/// Why a server may refuse a case and still be right.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Demand {
    Nothing,
    LongContext,
    Pictures,
}

#[derive(Deserialize)]
pub struct ServedCase {
    pub name: String,
    /// As in "eight short prompts, sent at once".
    pub purpose: String,
    pub questions: Vec<Question>,
    pub is_together: bool,
    pub demand: Demand,
}

/// What all cases so far have shown.
#[derive(Deserialize)]
pub struct Standing {
    pub tested: BelowFloor,
    /// Why that is too little for a pass.
    pub shortfall: Option<String>,
    /// What the model has that no case reaches.
    pub unexercised: Vec<String>,
    pub tokens: usize,
    pub scored_tokens: usize,
}

#[derive(Deserialize)]
struct Given {
    stages: Vec<(PlannedStage, Wire)>,
}

/// A way of quantising that the server's error lies along.
#[derive(Clone, Deserialize)]
pub struct WeightFormat {
    pub title: String,
    pub bits: u32,
}

/// Where a case's logprobs are wrong.
#[derive(Deserialize)]
pub struct Located {
    pub sentences: Vec<String>,
    /// What sets the case apart from those that passed.
    pub suspect: Option<Cause>,
}

pub struct ServerOracle {
    endpoint: Endpoint,
    pub model: ModelOracle,
}

impl ServerOracle {
    pub fn new(model: ModelOracle, limits: ShareLimits, server_limits: ServerLimits) -> Result<Self> {
        Ok(Self { endpoint: model.0.endpoint.open(&OpenServer { limits, server_limits })?, model })
    }

    /// One prompt of each form that the checkpoint can make.
    pub fn trial_prompts(&self) -> Result<Vec<Prompt>> {
        self.endpoint.ask(&TrialPrompts {})
    }

    /// `new_tokens` is for the user's own `request`.
    pub fn plan(
        &self,
        abilities: &Abilities,
        request: Option<&Request>,
        new_tokens: Option<usize>,
        budget: usize,
    ) -> Result<()> {
        let (request, most_tokens) = (request.map(Into::into), limits::CONTEXT_TOKENS);
        self.endpoint.ask(&PlanServer {
            abilities: abilities.clone(),
            request,
            new_tokens,
            most_tokens,
            budget,
        })
    }

    /// The planned cases, and then more for as long as they can rule something out.
    pub fn next_case(&self, may_sample_on: bool) -> Result<Option<ServedCase>> {
        self.endpoint.ask(&NextCase { may_sample_on })
    }

    /// The replies to the latest case.
    pub fn read(&self, replies: Vec<Reply>) -> Result<Replies> {
        self.endpoint.open(&ReadReplies { replies }).map(Replies)
    }

    /// The replies to prompts of ids that the caller has chosen. They add nothing to the evidence by share.
    pub fn read_chosen(&self, questions: &[Question], replies: Vec<Reply>) -> Result<Replies> {
        self.endpoint.open(&ReadChosen { questions: questions.to_vec(), replies }).map(Replies)
    }

    pub fn standing(&self) -> Result<Standing> {
        self.endpoint.ask(&AskStanding {})
    }
}

/// One case's replies, lined up with the model's tokens.
pub struct Replies(Endpoint);

impl Replies {
    /// The server's side of each stage that the replies hold.
    pub fn given(&self) -> Result<Vec<(PlannedStage, Tensor)>> {
        Ok(self.0.ask(&AskGiven {})?.stages.into_iter().map(|(stage, tensor)| (stage, tensor.0)).collect())
    }

    /// The reference's side of the logprobs, for a server that computes so.
    pub fn under(&self, arithmetic: Arithmetic) -> Result<Pair> {
        self.0.ask(&UnderArithmetic { arithmetic }).map(Pair::from)
    }

    /// With `adopts`, the reference has its weights in that format from then on.
    pub fn recognise_weights(&self, adopts: bool) -> Result<Option<WeightFormat>> {
        self.0.ask(&RecogniseWeights { adopts })
    }

    pub fn open(&self, arithmetic: Arithmetic) -> Result<Box<dyn Expectations>> {
        Ok(Box::new(Lockstep(self.0.open(&OpenReplies { arithmetic })?)))
    }

    /// Why the server's prompt is not the checkpoint's.
    pub fn explain_prompt(&self) -> Result<Option<Cause>> {
        self.0.ask(&ExplainPrompt {})
    }

    pub fn locate(&self) -> Result<Located> {
        self.0.ask(&Locate {})
    }
}
