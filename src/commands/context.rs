//! How a judging command is used, apart from what its flags say, and how its report begins and ends.

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::gate::gate_run::GateRun;
use crate::error::Result;
use crate::files::text::shell_word;
use crate::files::watch;
use crate::host;
use crate::judge::{self, contract};
use crate::plan::Report;
use crate::plan::provenance::Provenance;
use crate::references::oracle::KeptModel;
use crate::report::{self, Reporter};

#[derive(Clone, Default)]
pub struct Context {
    /// The words after `parity`, to repeat the run with.
    pub words: Vec<String>,
    pub is_quiet: bool,
    /// For the selftest: finish the first failing case, and count the misses of the usual gate.
    pub is_scored: bool,
    pub gate: Option<Arc<GateRun>>,
    pub kept_model: Option<Rc<KeptModel>>,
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

    /// Opens a report in `out` or in a new folder named for `subject`, lets `work` fill it, and
    /// gives it its verdict.
    pub fn report(
        &self,
        out: Option<&Path>,
        subject: &str,
        header: Report,
        work: impl FnOnce(&Reporter) -> Result<()>,
    ) -> Result<Report> {
        let provenance = [
            Provenance::Parity(env!("CARGO_PKG_VERSION")),
            Provenance::Build(host::BUILD),
            Provenance::Contract(contract::VERSION),
            Provenance::Started(jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()),
            Provenance::Cpu(host::cpu().summary()),
            Provenance::Threads(host::threads()),
        ];
        let folder = out.map_or_else(|| report::new_folder(subject), ToOwned::to_owned);
        let standing = self.gate.as_ref().map(|gate| gate.standing.clone());
        let header = Report { command: self.command(), standing, ..header };
        let reporter = Reporter::start(folder, header, provenance, self.is_quiet)?;
        let ended = work(&reporter);
        // A breach proves nothing either, if an input changed under the run.
        let unchanged = watch::check_all();
        let ended = unchanged.clone().and(ended);
        let error = ended.as_ref().err().cloned();
        reporter.finish(ended, |report| {
            report.interrupted |= unchanged.is_err();
            report.verdict = judge::outcome(report, &[]).verdict();
            if let Some(gate) = &self.gate {
                gate.review(report, error.as_ref());
            }
        })
    }
}
