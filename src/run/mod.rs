//! `parity run`: puts a system under test, a reference and the judge together.

pub mod builtin;
pub mod compare;
mod options;
pub mod pin;
pub mod qualification;
pub mod selftest;
mod trace;

pub use options::{MediaArgs, ModelArgs, PortArgs, RunArgs, VerdictArgs, positive_number};
use serde_json::{Map, Value, json};

use crate::checkpoint::Checkpoint;
use crate::diagnosis::shell_word;
use crate::error::Result;
use crate::fixture;
use crate::host;
use crate::judge::contract;
use crate::oracle::Interpreter;
use crate::report::{self, Event, Events, Report, Reporter};

/// How a run is used, apart from what its flags say.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// The words after `parity`, to repeat the run with.
    pub words: Vec<String>,
    pub is_quiet: bool,
    /// For the selftest: finish the first failing case, and count the misses of the usual gate.
    pub is_scored: bool,
}

impl Context {
    /// Without `--out`, which must name a new folder each time.
    fn command(&self) -> String {
        let is_out = |at: usize| {
            self.words[at] == "--out"
                || self.words[at].starts_with("--out=")
                || at > 0 && self.words[at - 1] == "--out"
        };
        let kept = (0..self.words.len()).filter(|&at| !is_out(at)).map(|at| shell_word(&self.words[at]));
        ["parity".to_owned()].into_iter().chain(kept).collect::<Vec<_>>().join(" ")
    }

    fn start_report(&self, out: Option<&std::path::Path>, subject: &str, header: Report) -> Result<Reporter> {
        let provenance = Map::from_iter([
            ("parity".to_owned(), json!(env!("CARGO_PKG_VERSION"))),
            ("contract".to_owned(), json!(contract::VERSION)),
            ("started".to_owned(), json!(jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string())),
            ("cpu".to_owned(), json!(host::cpu().summary())),
            ("threads".to_owned(), json!(host::threads())),
        ]);
        let folder = out.map_or_else(|| report::new_folder(subject), ToOwned::to_owned);
        Reporter::start(folder, Report { command: self.command(), provenance, ..header }, self.is_quiet)
    }
}

pub fn run(args: &RunArgs, context: &Context) -> Result<Report> {
    args.verdict.out.as_deref().map(crate::files::folders::refuse_occupied).transpose()?;
    args.python.as_deref().map(Interpreter::choose).transpose()?;
    match &args.trace {
        Some(path) => trace::run(path, args, context),
        None => builtin::run(args, context),
    }
}

fn describe_checkpoint(checkpoint: &Checkpoint, events: &dyn Events) -> Result<()> {
    events.send(Event::Activity("hashing the checkpoint".into()));
    let description = json!({
        "model": checkpoint.label,
        "revision": checkpoint.revision,
        "weights": fixture::weights_kind(checkpoint),
        "sha256": checkpoint.file_hashes()?,
    });
    events.send(Event::Provenance("checkpoint", description));
    checkpoint.shards()?.warnings.iter().for_each(|warning| warn(warning, events));
    Ok(())
}

/// Shown at once, and kept in the report.
fn warn(warning: &str, events: &dyn Events) {
    report::tell(format!("warning: {warning}"));
    events.send(Event::Note(warning.to_owned()));
}

fn describe_oracle(origin: &str, versions: Value, events: &dyn Events) {
    events.send(Event::Provenance(
        "oracle",
        json!({"origin": origin, "attention": "eager", "versions": versions}),
    ));
    if origin == "assembled" {
        let note = "this oracle is assembled from transformers' parts, and has not been run against the published checkpoint's own code";
        events.send(Event::Note(note.into()));
    }
}
