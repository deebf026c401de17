//! Answers a port's questions about the model, from the oracle that will then judge it.

use std::collections::BTreeMap;

use super::Run;
use crate::error::Result;
use crate::files;
use crate::plan::request::Request;
use crate::plan::{Event, Events, Pairing, TracedCase};
use crate::ports::Guide;
use crate::references::oracle::ModelOracle;
use crate::tensor::Tensor;

impl Run<'_> {
    /// The model that is loaded already, if a port has asked about it.
    pub(super) fn take_model(&self) -> Result<ModelOracle> {
        self.start_python()?;
        let (checkpoint, trust) = (self.candidate.checkpoint(), self.args.oracle.trust_remote_code);
        match (self.model.take(), &self.context.kept_model) {
            (Some(model), _) => Ok(model),
            (None, Some(kept)) => kept.or_load(checkpoint, trust),
            (None, None) => ModelOracle::load(checkpoint, trust),
        }
    }

    fn ask<T>(&self, question: impl FnOnce(&ModelOracle) -> Result<T>) -> Result<T> {
        let model = self.take_model()?;
        let answer = question(&model);
        self.model.set(Some(model));
        answer
    }
}

impl Guide for Run<'_> {
    fn parameters(&self, shapes: Vec<(String, Option<Vec<usize>>)>) -> Result<BTreeMap<String, String>> {
        self.ask(|model| model.parameters(shapes))
    }

    fn inputs(&self, request: &Request) -> Result<Vec<(String, Tensor)>> {
        self.ask(|model| model.inputs(request))
    }

    fn pair_by_value(&self, case: &TracedCase) -> Result<Option<Pairing>> {
        // Ray's workers repeat what the model is told from its loading on, and that comes later.
        if self.args.ray.is_some() { Ok(None) } else { self.ask(|model| model.pair_by_value(case)) }
    }

    fn keep_pairing(&self, pairing: &Pairing, case: &str, file: &str) -> Result<()> {
        files::write(&self.reporter.folder.join(file), &pairing.map)?;
        let written = format!("{file} in the report's folder has the pairs of {case}, and --map takes it");
        pairing.notes.iter().chain([&written]).for_each(|note| self.reporter.send(Event::Note(note.clone())));
        Ok(())
    }
}
