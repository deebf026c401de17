//! Faults below the floor. A stage that passes is asked for the share of its error that lies along
//! each likely fault; `docs/contract.md` has the method.

use std::collections::{HashMap, HashSet};

use super::assess::Assessment;
use super::contract::CONTRACT;
use crate::error::Result;
use crate::host::stopwatch::Work;
use crate::plan::{
    BreachKind, Cause, Event, Events, Expectations, Expected, Hypothesis, OpenBlock, Plan, StageId, Status,
};

/// A stage that passed, with blocks that it could not vouch for.
pub struct OpenStage {
    case: usize,
    stage: StageId,
    blocks: Vec<OpenBlock>,
}

/// Fails a stage that has passed if a fault shows in it all the same. True if the fast path could not tell.
pub fn test(
    assessment: &mut Assessment,
    expected: &Expected,
    expectations: &dyn Expectations,
    plan: &Plan,
    open: &mut Vec<OpenStage>,
    events: &dyn Events,
) -> Result<bool> {
    let has_error = assessment.report.own_error.is_some_and(|error| error.0 > 0.0);
    if assessment.report.status != Status::Pass || assessment.rows.is_none() || !has_error {
        return Ok(false);
    }
    let _timing = Work::BelowFloor.start();
    let Some(inquiry) = expectations.inquire(&assessment.actual)? else { return Ok(false) };
    let planned = match plan.requests[expected.stage.request].gaps.coarse {
        true => plan.stages().find(|stage| stage.id == expected.stage),
        false => None,
    };
    let shares = inquiry.shares(CONTRACT.shares, planned.map_or(&[], |stage| &stage.modules))?;
    events.send(Event::BelowFloor(shares.tested));
    if let Some(failure) = shares.failure {
        assessment.report.skip(&format!(
            "its tests for faults below the noise floor could not be run ({failure}). \
             --no-below-floor judges by the floor alone"
        ));
    } else if let Some(found) = shares.found {
        let problem = format!(
            "is within its noise floor, but its error lies along a fault by {:.0} standard errors.",
            found.share / found.standard_error
        );
        assessment.fail_below_floor(problem, &expected.truth);
        if let Some(breach) = &mut assessment.breach {
            let Hypothesis { name, detail } = found.suspect;
            breach.kind = Some(BreachKind::Function);
            breach.cause = Some(Cause { name, detail, confirmed: false });
        }
    } else if !shares.open.is_empty() {
        open.push(OpenStage { case: plan.case, stage: expected.stage.clone(), blocks: shares.open });
    }
    Ok(shares.is_in_doubt)
}

/// Evidence adds up over a case's steps, so only the end of a run shows which blocks no stage has
/// vouched for. The first stage that spans the weakest of them then counts as not judged.
pub fn withdraw_weak_passes(plans: &[Plan], open: &[OpenStage], events: &dyn Events) {
    let open_blocks: HashMap<_, _> = open.iter().map(|one| ((one.case, &one.stage), &one.blocks)).collect();
    let mut vouched_for = HashSet::new();
    for plan in plans {
        for stage in plan.stages() {
            let blocks = open_blocks.get(&(plan.case, &stage.id)).map_or(&[][..], |blocks| blocks);
            let is_open = |module: &String| blocks.iter().any(|one| one.block == *module);
            vouched_for.extend(stage.modules.iter().filter(|module| !is_open(module)));
        }
    }
    // Each block's first stage, and its standing when it had the most rows.
    let mut left: Vec<(&OpenStage, &OpenBlock)> = Vec::new();
    for stage in open {
        for block in stage.blocks.iter().filter(|one| !vouched_for.contains(&one.block)) {
            match left.iter_mut().find(|(_, known)| known.block == block.block) {
                Some((_, known)) if block.rows > known.rows => *known = block,
                Some(_) => {}
                None => left.push((stage, block)),
            }
        }
    }
    if let Some((first, block)) = left.iter().max_by_key(|(_, one)| one.rows_needed.unwrap_or(usize::MAX)) {
        events.send(Event::Unjudged {
            case: first.case,
            stage: first.stage.clone(),
            reason: too_short(block),
        });
    }
}

fn too_short(OpenBlock { branch, rows, rows_needed, .. }: &OpenBlock) -> String {
    let longer =
        rows_needed.map(|needed| format!("Record it for about {needed} tokens, or trace every block"));
    format!(
        "it spans several blocks in 16 bits, and {rows} {} too few to rule out that the output of `{branch}` \
         is {:.0}% too large or too small. {}",
        if *rows == 1 { "token is" } else { "tokens are" },
        100.0 * CONTRACT.shares.end_to_end.gain,
        longer.as_deref().unwrap_or("No input of a usual length would do, so trace every block"),
    )
}
