//! What a run's plans and its input leave open, taken together.

use std::collections::{BTreeMap, HashSet};

use crate::plan::{Coverage, ExpertUse, Gaps, Plan};

/// What an input turned out to reach.
#[derive(Default)]
pub struct Exercised {
    pub has_decoded: bool,
    /// By router.
    experts: BTreeMap<String, Vec<bool>>,
}

impl Exercised {
    pub fn add_experts(&mut self, uses: impl IntoIterator<Item = ExpertUse>) {
        for ExpertUse { router, is_used } in uses {
            let known = self.experts.entry(router).or_insert_with(|| is_used.clone());
            known.iter_mut().zip(is_used).for_each(|(known, is_used)| *known |= is_used);
        }
    }

    pub fn add(&mut self, more: Self) {
        self.has_decoded |= more.has_decoded;
        self.add_experts(more.experts.into_iter().map(|(router, is_used)| ExpertUse { router, is_used }));
    }

    fn unused_experts(&self) -> Option<String> {
        let unused = |experts: &Vec<bool>| experts.iter().filter(|is_used| !**is_used).count();
        let (router, experts) = self.experts.iter().find(|(_, experts)| unused(experts) > 0)?;
        let first = experts.iter().position(|is_used| !is_used)?;
        let count: usize = self.experts.values().map(unused).sum();
        let all: usize = self.experts.values().map(Vec::len).sum();
        Some(format!("{count} of {all} experts (given no token), such as expert {first} of {router}"))
    }
}

/// A gap in one request is a gap in the run, but one request is enough to exercise something.
/// `exercised` is `None` until every case has run.
pub fn of(plans: &[Plan], exercised: Option<&Exercised>) -> Coverage {
    let requests = || plans.iter().flat_map(|plan| &plan.requests);
    let in_any = |list: fn(&Gaps) -> &Vec<String>| {
        let mut seen = HashSet::new();
        let names = requests().flat_map(|request| list(&request.gaps));
        names.filter(|name| seen.insert(*name)).cloned().collect::<Vec<_>>()
    };
    let in_all = |list: fn(&Gaps) -> &Vec<String>| {
        let is_everywhere = |name: &String| requests().all(|request| list(&request.gaps).contains(name));
        in_any(list).into_iter().filter(is_everywhere).collect::<Vec<_>>()
    };
    let mut unexercised_config = in_all(|gaps| &gaps.unexercised_config);
    unexercised_config.extend(exercised.and_then(Exercised::unused_experts));
    let mut unexercised = [unexercised_config.clone(), in_all(|gaps| &gaps.unexercised)].concat();
    let decodes = plans.iter().flat_map(Plan::stages).any(|stage| stage.id.step > 0)
        || exercised
            .map_or_else(|| requests().any(|request| request.least_tokens > 1), |run| run.has_decoded);
    if !decodes && requests().any(|request| request.gaps.can_decode) {
        unexercised.push("the cache (no decode step)".into());
    }
    Coverage {
        coarse: requests().any(|request| request.gaps.coarse),
        uncovered: in_any(|gaps| &gaps.uncovered),
        missing_outputs: in_any(|gaps| &gaps.missing_outputs),
        trusted: in_any(|gaps| &gaps.trusted),
        unexercised,
        unexercised_config,
    }
}
