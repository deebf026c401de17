//! What a run's plans leave open, taken together.

use std::collections::HashSet;

use crate::plan::{Coverage, Gaps, Plan};

/// A gap in one request is a gap in the run, but one request is enough to exercise something.
pub fn of(plans: &[Plan], has_decoded: bool) -> Coverage {
    let requests: Vec<&Gaps> =
        plans.iter().flat_map(|plan| &plan.requests).map(|request| &request.gaps).collect();
    let in_any = |list: fn(&Gaps) -> &Vec<String>| {
        let mut seen = HashSet::new();
        requests
            .iter()
            .flat_map(|gaps| list(gaps))
            .filter(|name| seen.insert(*name))
            .cloned()
            .collect::<Vec<_>>()
    };
    let mut unexercised = in_any(|gaps| &gaps.unexercised);
    unexercised.retain(|feature| requests.iter().all(|gaps| gaps.unexercised.contains(feature)));
    let plans_later_step = plans.iter().flat_map(Plan::stages).any(|stage| stage.id.step > 0);
    if !has_decoded && !plans_later_step && requests.iter().any(|gaps| gaps.can_decode) {
        unexercised.push("the cache (no decode step)".into());
    }
    Coverage {
        coarse: requests.iter().any(|gaps| gaps.coarse),
        uncovered: in_any(|gaps| &gaps.uncovered),
        trusted: in_any(|gaps| &gaps.trusted),
        unexercised,
    }
}
