//! `parity compare`: two dumps, by a fixed tolerance, without loading torch.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;

use super::Context;
use super::options::VerdictArgs;
use crate::diagnosis::Diagnosis;
use crate::error::{Result, refuse};
use crate::files::text;
use crate::formats::dump::Dump;
use crate::judge::contract::CONTRACT;
use crate::judge::{self, Judged, Settings};
use crate::plan::provenance::{Inputs, Provenance};
use crate::plan::{Breach, Event, Events, Report};
use crate::ports::dump::DumpPort;
use crate::tensor::DType;

#[derive(Args, Debug)]
pub struct CompareArgs {
    /// The dump that is taken as right; its order is the order of comparison
    reference: PathBuf,
    /// The dump under test
    candidate: PathBuf,
    /// Leave out the tensors of this name, in which `*` stands for anything. It may be repeated
    #[arg(long, value_name = "NAME")]
    ignore: Vec<String>,
    #[command(flatten)]
    verdict: VerdictArgs,
}

pub fn run(args: &CompareArgs, context: &Context) -> Result<Report> {
    let (mut reference, mut candidate) =
        (Dump::open_whole(&args.reference)?, Dump::open_whole(&args.candidate)?);
    let ignored = leave_out(&args.ignore, [&mut reference, &mut candidate]);
    let title = format!("{} against {}", args.candidate.display(), args.reference.display());
    context.report(
        args.verdict.out.as_deref(),
        "compare",
        Report { title, ..Report::default() },
        |reporter| {
            reporter.send(Event::Provenance(Provenance::Inputs(Inputs::Dumps {
                reference: args.reference.display().to_string(),
                candidate: args.candidate.display().to_string(),
                gate: args.verdict.tolerance(),
            })));
            let diagnosis = Diagnosis { folder: &reporter.folder, events: reporter, seconds: None };
            let explain = |judged: &Judged<'_>, breach: &mut Breach| diagnosis.explain(judged, breach);
            let cases = reference.cases.iter().map(|case| case.name.clone()).collect();
            let mut port = DumpPort { dump: &candidate, cases, events: reporter };
            let settings = Settings { explain: Some(&explain), ..args.verdict.settings(reporter) };
            let judged = judge::judge(&mut port, &reference, settings);

            let dumps = [&reference, &candidate];
            let defaults = args.verdict.tolerance().is_none().then(|| default_note(dumps)).flatten();
            let notes: BTreeSet<String> =
                dumps.into_iter().flat_map(Dump::notes).chain(ignored).chain(defaults).collect();
            notes.into_iter().for_each(|note| reporter.send(Event::Note(note)));
            judged?;
            if !reference.dtypes_read().is_empty() && dumps.into_iter().all(Dump::is_all_empty) {
                refuse!("every tensor is empty, so there is nothing to compare. Check what wrote the dumps.");
            }
            Ok(())
        },
    )
}

/// Gives the notes that say what was left out.
fn leave_out(patterns: &[String], mut dumps: [&mut Dump; 2]) -> Vec<String> {
    let mut notes = Vec::new();
    for pattern in patterns {
        let matches = |name: &str| text::wildcard_matches(pattern, name).is_some();
        let names: BTreeSet<String> = dumps.iter_mut().flat_map(|dump| dump.leave_out(matches)).collect();
        notes.push(match Vec::from_iter(names).as_slice() {
            [] => format!("--ignore {pattern} matches no tensor"),
            names => format!("--ignore {pattern} left out {}", text::some_of(names)),
        });
    }
    notes
}

fn default_note(dumps: [&Dump; 2]) -> Option<String> {
    let floats: BTreeSet<DType> =
        dumps.into_iter().flat_map(Dump::dtypes_read).filter(|dtype| dtype.is_float()).collect();
    let shares: Vec<String> =
        floats.iter().map(|&dtype| format!("{:e} for {dtype}", CONTRACT.fixed_share(dtype))).collect();
    (!shares.is_empty()).then(|| {
        format!(
            "there is no noise floor here, so the default rtol is {}. Each tensor's atol is in its stage's report: it is \
             that share of the median element, or less where the sizes are far apart, as under a mask",
            shares.join(" and ")
        )
    })
}
