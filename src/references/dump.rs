//! A dump that is taken as right. It has no noise floor, so a fixed tolerance judges.

use crate::error::Result;
use crate::formats::dump::{Dump, Entry};
use crate::plan::{
    Expectations, Expected, Holds, Noise, Plan, PlannedStage, Reference, RequestId, RequestPlan, Role,
    StageId,
};

fn stage(entry: &Entry) -> StageId {
    Holds::named(Role::Unknown, &entry.name).in_prompt()
}

impl Reference for Dump {
    fn plans(&self) -> Result<Vec<Plan>> {
        let plans = self.cases.iter().enumerate().map(|(index, case)| {
            let stages = case.entries.iter().map(|entry| PlannedStage::alone(stage(entry))).collect();
            let name = case.name.as_deref().unwrap_or("compare");
            Plan::single(index, name, RequestPlan { stages, ..RequestPlan::default() })
        });
        Ok(plans.collect())
    }

    fn open(&self, plan: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        Ok(Box::new(Entries { dump: self, rest: self.cases[plan.case].entries.iter() }))
    }
}

struct Entries<'d> {
    dump: &'d Dump,
    rest: std::slice::Iter<'d, Entry>,
}

impl Expectations for Entries<'_> {
    fn next(&mut self) -> Result<Option<Expected>> {
        let Some(entry) = self.rest.next() else { return Ok(None) };
        let truth = self.dump.load(entry)?;
        Ok(Some(Expected {
            chained: Some(truth.clone()),
            reload: Some(entry.load.clone()),
            ..Expected::new(stage(entry), truth, Noise::Unknown)
        }))
    }
}
