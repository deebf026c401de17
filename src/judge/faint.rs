//! Faults below the floor. A stage that passes is asked for the share of its error that lies along
//! each likely fault; `docs/contract.md` has the method.

use super::assess::Assessment;
use super::contract::CONTRACT;
use crate::error::Result;
use crate::host::stopwatch::Work;
use crate::plan::{BreachKind, Event, Events, Expectations, Expected, Status};

/// Fails a stage that has passed if a fault shows in it all the same. True if a glance could not tell.
pub fn test(
    assessment: &mut Assessment,
    expected: &Expected,
    expectations: &dyn Expectations,
    events: &dyn Events,
) -> Result<bool> {
    let has_error = assessment.report.own_error.is_some_and(|error| error.0 > 0.0);
    if assessment.report.status != Status::Pass || assessment.rows.is_none() || !has_error {
        return Ok(false);
    }
    let _timing = Work::BelowFloor.start();
    let Some(inquiry) = expectations.inquire(&assessment.actual)? else { return Ok(false) };
    let shares = inquiry.shares(CONTRACT.shares)?;
    shares.notes.into_iter().for_each(|note| events.send(Event::Note(note)));
    events.send(Event::BelowFloor(shares.tested));
    if let Some(found) = shares.found {
        let problem = format!(
            "is within its noise floor, but its error lies along a fault by {:.0} standard errors.",
            found.share / found.standard_error
        );
        assessment.fail_below_floor(problem, &expected.truth);
        if let Some(breach) = &mut assessment.breach {
            (breach.kind, breach.cause) = (Some(BreachKind::Function), Some(found.cause));
        }
    }
    Ok(shares.is_in_doubt)
}
