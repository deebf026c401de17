//! One module, open in the child. `parity_stablehlo/session.py` is the other half.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::link::{Link, Message, Tensors};
use crate::error::{Error, Result};
use crate::host::{self, python::Versions};
use crate::judge::contract::{CONTRACT, OperationLimits};
use crate::judge::{RowErrors, assess, metrics::row_sums};
use crate::plan::{Event, Events, Expected, Holds, Noise, Num, Role, StageId, Status};
use crate::ports::iree::runtime::Compiler;
use crate::ports::stablehlo::Module;
use crate::tensor::{DType, Tensor};

#[derive(Serialize)]
struct Job<'a> {
    path: &'a str,
    entry: Option<&'a str>,
    compiled: Option<String>,
    compiler: &'a str,
    flags: &'a [String],
    own_flags: &'a [String],
    device: &'a str,
    threads: usize,
    allowances: OperationLimits,
}

#[derive(Deserialize)]
pub struct Facts {
    /// The coarsest float type that the module computes in.
    pub dtype: DType,
    pub versions: Versions,
}

/// A checkpoint's tensors, which may stand in for a module's arguments.
pub type Checkpointed = Tensors;

/// How two tensors are to be compared.
#[derive(Deserialize)]
struct Measured {
    /// Whose limits hold.
    dtype: DType,
    may_cancel: bool,
}

#[derive(Serialize)]
struct Assessed {
    status: Status,
    /// The whole tensor's error, in floors.
    ratio: Option<Num>,
}

pub struct Session {
    link: RefCell<Link>,
    pub facts: Facts,
}

pub(super) fn stage_named(name: &str) -> StageId {
    Holds::named(Role::Unknown, name).in_prompt()
}

/// The device's tensor and the reference's side. With no `noise`, the two must be equal.
pub(super) fn both_sides(stage: StageId, message: &Message) -> Result<(Tensor, Expected)> {
    let Measured { dtype, may_cancel } = message.body()?;
    let Some((actual, truth)) = message.tensor("actual").zip(message.tensor("truth")) else {
        return Err(Error::Environment(format!("a `{}` message lacks its tensors", message.kind)));
    };
    let noise = message.tensor("noise").map(|noise| {
        let rows = row_sums(&noise, &noise, RowErrors::row_width(&truth));
        Noise::Recorded { squared_row_errors: rows.iter().map(|row| row.energy).collect(), max_absolute: 0.0 }
    });
    let is_exact = noise.is_none();
    let expected = Expected::new(stage, truth, noise.unwrap_or(Noise::Unknown));
    Ok((actual, Expected { dtype: Some(dtype), is_exact, may_cancel, ..expected }))
}

impl Session {
    /// Parses the module and checks its inputs. Nothing runs yet.
    pub fn open(module: &Module, weights: &Checkpointed) -> Result<Self> {
        let mut link = Link::start()?;
        let compiler = Compiler::locate()?.join("iree-compile");
        let job = Job {
            path: &module.path.to_string_lossy(),
            entry: module.entry.as_deref(),
            compiled: module.compiled.as_ref().map(|(path, _)| path.display().to_string()),
            compiler: &compiler.to_string_lossy(),
            flags: &module.flags,
            own_flags: &module.own_flags,
            device: module.device,
            threads: host::threads(),
            allowances: CONTRACT.operations,
        };
        let mut tensors = vec![("module".to_owned(), module.contents.clone())];
        tensors.extend(module.compiled.iter().map(|(_, bytes)| ("compiled".to_owned(), bytes.clone())));
        for (prefix, group) in [("input", &module.inputs), ("weight", weights)] {
            tensors.extend(group.iter().map(|(name, tensor)| (format!("{prefix}.{name}"), tensor.clone())));
        }
        link.send("open", job, &tensors);
        let facts = link.receive()?.body()?;
        Ok(Self { link: RefCell::new(link), facts })
    }

    /// Sends a request, and serves the child until it answers.
    pub(super) fn ask(&self, kind: &str, body: impl Serialize, events: &dyn Events) -> Result<Message> {
        let mut link = self.link.borrow_mut();
        link.send(kind, body, &[]);
        loop {
            let message = link.receive()?;
            match message.kind.as_str() {
                "activity" => events.send(Event::Activity(message.body()?)),
                "note" => events.send(Event::Note(message.body()?)),
                "assess" => {
                    let (actual, expected) = both_sides(stage_named("trial"), &message)?;
                    let report = assess(&actual, &expected, None).report;
                    let ratio = report.statistics.first().map(|whole| whole.ratio);
                    link.send("assessed", Assessed { status: report.status, ratio }, &[]);
                }
                _ => return Ok(message),
            }
        }
    }

    /// One of the module's results, with every float widened to f64. `None` if XLA cannot give it.
    pub fn exact_result(&self, index: usize, events: &dyn Events) -> Result<Option<Tensor>> {
        Ok(self.ask("evaluate", index, events)?.tensor("result"))
    }

    /// Writes the module's exact evaluation as a trace. `parameters` has the model's own name for each
    /// of the checkpoint's tensors.
    pub fn write_trace(
        &self,
        parameters: &BTreeMap<String, String>,
        path: &Path,
        events: &dyn Events,
    ) -> Result<()> {
        crate::formats::safetensors::write(path, &self.ask("trace", parameters, events)?.tensors)
    }
}
