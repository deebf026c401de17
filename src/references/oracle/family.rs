//! The oracle of a built-in family, which knows that family's stages.

use std::rc::Rc;

use super::Interpreter;
use super::loaded::Loaded;
use super::lockstep::Lockstep;
use super::messages::{Edges, LoadFamily, Notes, OpenRequest, Passes, PlanRequest};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::plan::{Expectations, FamilyCases, ModelEdges, Plan, Reference, RequestId};

pub struct FamilyOracle<'c> {
    loaded: Rc<Loaded>,
    asked: FamilyCases<'c>,
    passes: Passes,
}

impl<'c> FamilyOracle<'c> {
    pub fn load(
        checkpoint: &Checkpoint,
        asked: FamilyCases<'c>,
        passes: Passes,
        trust_remote_code: bool,
    ) -> Result<Self> {
        // A checkpoint's own code may need an older transformers than any built-in oracle can use.
        if !(trust_remote_code && checkpoint.has_own_code()) {
            Interpreter::get()?.require_current()?;
        }
        let message = |source| LoadFamily { name: asked.family, source, max_patches: asked.max_patches };
        let loaded = Loaded::new(checkpoint, trust_remote_code, message)?;
        if loaded.origin != "remote code" {
            Interpreter::get()?.require_current()?;
        }
        Ok(Self { loaded: Rc::new(loaded), asked, passes })
    }

    /// The same model, for other cases.
    pub fn asked_for<'o>(&self, asked: FamilyCases<'o>, passes: Passes) -> FamilyOracle<'o> {
        FamilyOracle { loaded: self.loaded.clone(), asked, passes }
    }

    pub fn edges(&self) -> Result<ModelEdges> {
        self.loaded.endpoint.ask(&Edges {})
    }

    /// `native`, `assembled` or `remote code`.
    pub fn origin(&self) -> &str {
        &self.loaded.origin
    }
}

impl Reference for FamilyOracle<'_> {
    fn plans(&self) -> Result<Vec<Plan>> {
        self.asked.plans(|request| self.loaded.endpoint.ask(&PlanRequest { request: request.into() }))
    }

    fn notes(&self) -> Result<Vec<String>> {
        self.loaded.endpoint.ask(&Notes {})
    }

    fn open(&self, plan: &Plan, request: RequestId) -> Result<Box<dyn Expectations + '_>> {
        let request = (&self.asked.cases[plan.case].requests[request].request).into();
        let message = OpenRequest { request, dtype: self.asked.dtype, passes: self.passes };
        Ok(Box::new(Lockstep(self.loaded.endpoint.open(&message)?)))
    }
}
