//! Whether a built-in port's failing stage is the compiler's doing, and in which operation.

use std::cell::RefCell;
use std::path::Path;

use super::{Search, Session};
use crate::error::Result;
use crate::judge::{Judged, Settings, assess};
use crate::plan::{Breach, Event, Events, ProgramListing, Status};
use crate::ports::stablehlo::Module;

/// Where the stage's own reproducer has its text.
const STAGE: &str = "reproducer/stage.mlir";
const REPRODUCER: &str = "reproducer/operation";

/// Keeps the first breach of a run that has no report of its own.
struct FirstBreach<'a> {
    found: RefCell<Option<Breach>>,
    events: &'a dyn Events,
}

impl Events for FirstBreach<'_> {
    fn send(&self, event: Event) {
        match event {
            Event::Breach(breach) => drop(self.found.replace(Some(*breach))),
            Event::Activity(_) => self.events.send(event),
            _ => {}
        }
    }
}

/// Adds to a breach that has been diagnosed, if no cause was confirmed.
pub fn name_operation(
    judged: &Judged<'_>,
    report: &Path,
    seconds: Option<u32>,
    events: &dyn Events,
    breach: &mut Breach,
) {
    let is_open = breach.reproducer.is_some() && !breach.cause.as_ref().is_some_and(|cause| cause.confirmed);
    let Some(stage) = judged.output.source.filter(|_| is_open && judged.assessment.fits) else { return };
    let search = Search { report, reproducer: REPRODUCER, seconds };
    if let Err(error) = stage.program().and_then(|listing| inquire(&listing, judged, search, events, breach))
    {
        breach.pattern.push(format!("The stage's operations were not judged: {error}"));
    }
}

/// A stage that is right under XLA has the right graph, so its operations are judged one by one.
fn inquire(
    listing: &ProgramListing,
    judged: &Judged<'_>,
    search: Search<'_>,
    events: &dyn Events,
    breach: &mut Breach,
) -> Result<()> {
    let session = Session::open(&Module::of_stage(listing, Path::new(STAGE)), &Vec::new())?;
    let listener = FirstBreach { found: RefCell::default(), events };
    let output = listing.outputs.iter().position(|output| *output == listing.output).unwrap_or(0);
    let Some(exact) = session.exact_result(output, &listener)? else { return Ok(()) };
    match assess(&exact.slice(0, listing.rows.clone()), judged.expected, None).report.status {
        Status::Pass => {}
        Status::Fail => {
            let remark =
                "The stage's graph is as wrong under XLA, so the graph is at fault and not the compiler.";
            breach.pattern.push(remark.into());
            return Ok(());
        }
        Status::NotRun => return Ok(()),
    }
    session.judge(0, Settings::plain(&listener), Some(search))?;
    let Some(found) = listener.found.take() else {
        let remark = "The stage's graph is right in f64, and the device computes each of its operations as \
                      written. So the graph rounds too much.";
        breach.pattern.push(remark.into());
        return Ok(());
    };
    breach.message +=
        &format!(" Its graph is right under XLA, and on this device {} {}", found.stage, found.message);
    breach.pattern.extend(found.pattern);
    (breach.operation, breach.source) = (found.operation, found.source);
    if found.cause.as_ref().is_some_and(|cause| cause.confirmed) {
        (breach.cause, breach.evidence) = (found.cause, found.evidence);
    }
    breach.pattern.extend(found.reproducer.map(|folder| format!("{folder}/ has that operation alone.")));
    Ok(())
}
