//! A port's own tensors as the reference of others that must equal them.

use crate::error::Result;
use crate::plan::{
    Expectations, Expected, Identity, Noise, Plan, PlannedStage, Reference, RequestId, RequestPlan,
};

pub struct Identities<'a> {
    pub identities: &'a [Identity],
    pub case: &'a str,
}

impl Reference for Identities<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        let stages = self.identities.iter().map(|identity| PlannedStage::alone(identity.stage())).collect();
        Ok(vec![Plan::single(0, self.case, RequestPlan { stages, ..RequestPlan::default() })])
    }

    fn open(&self, _: &Plan, _: RequestId) -> Result<Box<dyn Expectations + '_>> {
        Ok(Box::new(self.identities.iter()))
    }
}

impl Expectations for std::slice::Iter<'_, Identity> {
    fn next(&mut self) -> Result<Option<Expected>> {
        let expect = |identity: &Identity| Expected {
            chained: Some(identity.expected.clone()),
            ..Expected::new(identity.stage(), identity.expected.clone(), Noise::Unknown)
        };
        Ok(Iterator::next(self).map(expect))
    }
}
