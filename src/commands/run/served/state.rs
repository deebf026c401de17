//! What all of a server's cases share.

use crate::checkpoint::Checkpoint;
use crate::commands::first_stages::FirstStages;
use crate::commands::lock::Pin;
use crate::commands::run::RunArgs;
use crate::files::digest;
use crate::plan::{Plan, PlannedStage, RequestPlan};
use crate::ports::openai::Server;
use crate::references::oracle::ServedCase;
use crate::report::Reporter;

pub struct ServedRun<'a> {
    pub args: &'a RunArgs,
    pub server: &'a Server,
    pub checkpoint: &'a Checkpoint,
    pub pin: Option<&'a Pin>,
    pub reporter: &'a Reporter,
    pub events: FirstStages<'a>,
}

/// What the cases so far have left behind.
#[derive(Default)]
pub struct Progress {
    /// The hash of each case's questions, by its name. There is one for each case of the report.
    pub questions: std::collections::BTreeMap<String, String>,
    pub has_breach: bool,
    /// The latest case whose logprobs passed.
    pub last_scored: Option<usize>,
    pub unexercised: Vec<String>,
}

impl Progress {
    pub fn plan(&mut self, case: &ServedCase, stages: Vec<PlannedStage>) -> Plan {
        let plan =
            Plan::single(self.questions.len(), &case.name, RequestPlan { stages, ..Default::default() });
        self.questions.insert(case.name.clone(), digest::of(format!("{:?}", case.questions)));
        Plan { prompt: case.purpose.clone(), ..plan }
    }
}
