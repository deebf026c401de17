//! `parity compare`: two dumps, by a fixed tolerance, without loading torch.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{Context, VerdictArgs, warn};
use crate::diagnosis::pattern;
use crate::error::Result;
use crate::formats::dump::{Dump, DumpCase, Entry};
use crate::judge::contract::{CONTRACT, coarser};
use crate::judge::{Expected, Gate, Keeper, Noise, assess};
use crate::report::{Breach, CaseReport, Event, Events, Report, Reporter, StageReport, Status};

/// Beyond this many tensors, only those that fail are drawn.
const DRAWN_STAGES: usize = 2000;

#[derive(Args, Debug)]
pub struct CompareArgs {
    /// The dump that is taken as right; its order is the order of comparison
    reference: PathBuf,
    /// The dump under test
    candidate: PathBuf,
    #[command(flatten)]
    verdict: VerdictArgs,
}

struct Comparison<'a> {
    args: &'a VerdictArgs,
    reference: Dump,
    candidate: Dump,
    /// Each is told once.
    notes: BTreeSet<String>,
}

fn case_name(case: &DumpCase) -> &str {
    case.name.as_deref().unwrap_or("compare")
}

pub fn run(args: &CompareArgs, context: &Context) -> Result<Report> {
    let (reference, candidate) = (Dump::open(&args.reference)?, Dump::open(&args.candidate)?);
    let title = format!("{} against {}", args.candidate.display(), args.reference.display());
    let reporter = context.start_report(
        args.verdict.out.as_deref(),
        "compare",
        Report { title, ..Report::default() },
    )?;
    let mut comparison = Comparison { args: &args.verdict, reference, candidate, notes: BTreeSet::new() };
    let outcome = comparison.judge(&reporter);
    reporter.finish(outcome)
}

impl Comparison<'_> {
    fn judge(&mut self, reporter: &Reporter) -> Result<()> {
        let paths = [&self.reference, &self.candidate].map(|dump| dump.path.display().to_string());
        reporter.send(Event::Provenance("inputs", json!({"reference": paths[0], "candidate": paths[1], "gate": self.args.gate().map(|gate| gate.tolerance)})));
        for case in &self.reference.cases {
            reporter.send(Event::Planned(CaseReport::planned(
                case_name(case),
                case.entries.iter().map(|entry| entry.name.clone()),
            )));
        }
        for at in 0..self.reference.cases.len() {
            if self.judge_case(at, reporter)? && !self.args.keep_going {
                break;
            }
        }
        Ok(())
    }

    /// Whether the case had a breach.
    fn judge_case(&mut self, at: usize, reporter: &Reporter) -> Result<bool> {
        let Self { args, reference, candidate, notes } = self;
        let (case, name) = (&reference.cases[at], case_name(&reference.cases[at]));
        let is_lone_pair = reference.cases.len() == 1 && candidate.cases.len() == 1;
        let other = candidate.cases.iter().find(|other| {
            other.name == case.name || is_lone_pair && (other.name.is_none() || case.name.is_none())
        });
        let mut unmatched: HashMap<&str, &Entry> =
            other.iter().flat_map(|other| &other.entries).map(|entry| (entry.name.as_str(), entry)).collect();
        let pairs: Vec<(&Entry, Option<&Entry>)> =
            case.entries.iter().map(|entry| (entry, unmatched.remove(entry.name.as_str()))).collect();
        if let Some(first) = unmatched.keys().min() {
            warn(
                &format!(
                    "{} of the candidate's tensors, such as {first}, are not in the reference and were not compared",
                    unmatched.len()
                ),
                reporter,
            );
        }

        let (keeper, mut kept, mut stopped) = (Keeper::new(&reporter.folder, name), 0, None);
        for (index, &(entry, own)) in pairs.iter().enumerate() {
            reporter.send(Event::Activity(entry.name.clone()));
            let (report, breach) = match own {
                None => missing(&entry.name),
                Some(own) => {
                    let (truth, actual) = (reference.load(entry)?, candidate.load(own)?);
                    let dtype = coarser(truth.dtype(), actual.dtype());
                    let gate = args
                        .gate()
                        .unwrap_or(Gate { tolerance: CONTRACT.fixed_tolerance(dtype), enforced: true });
                    let default = (args.gate().is_none() && truth.dtype().is_float())
                        .then(|| format!("there is no noise floor here, so {dtype} tensors get the default atol = rtol = {:e}", gate.tolerance.atol));
                    let new = [reference.note_for(&truth), candidate.note_for(&actual), default]
                        .into_iter()
                        .flatten();
                    new.filter(|note| notes.insert(note.clone()))
                        .for_each(|note| reporter.send(Event::Note(note)));

                    let expected = Expected {
                        chained: Some(truth.clone()),
                        ..Expected::new(entry.name.clone(), truth, Noise::Unknown)
                    };
                    let mut assessment = assess(&actual, &expected, Some(gate));
                    assessment.report.detail = (assessment.breach.is_some() || index < DRAWN_STAGES)
                        .then(|| assessment.detail(&expected.truth));
                    let breach = assessment.breach.clone();
                    let breach = breach.map(|breach| Breach {
                        pattern: pattern::describe(&assessment, &expected.truth, &HashMap::new()),
                        ..breach
                    });
                    (assessment.report, breach)
                }
            };
            reporter.send(Event::Stage { case: name.to_owned(), report: Box::new(report) });
            // Read again and not held, so that memory stays flat however large the dumps are.
            if breach.is_some() || args.keep_tensors {
                for (entry, own) in pairs[std::mem::replace(&mut kept, index + 1)..=index]
                    .iter()
                    .filter_map(|&(entry, own)| Some((entry, own?)))
                {
                    keeper.write_now(&entry.name, &candidate.load(own)?, &reference.load(entry)?)?;
                }
            }
            if let Some(breach) = breach {
                reporter.send(Event::Breach(Box::new(breach.placed(name, &entry.name))));
                stopped = Some(format!("the run stopped at {}", entry.name));
                if !args.keep_going {
                    break;
                }
            }
        }
        let has_breach = stopped.is_some();
        reporter.send(Event::CaseEnded { case: name.to_owned(), reason: stopped });
        Ok(has_breach)
    }
}

fn missing(name: &str) -> (StageReport, Option<Breach>) {
    let message = "is in the reference, and missing from the candidate.".to_owned();
    (
        StageReport { status: Status::Fail, reason: Some(message.clone()), ..StageReport::not_run(name) },
        Some(Breach::new(name, message)),
    )
}
