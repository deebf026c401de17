//! A stage that has just run, with its arguments under the names that a reproducer needs.

use super::Model;
use super::executor::Rows;
use super::hlo::Source;
use super::stages::Stage;
use crate::error::Result;
use crate::plan::{INPUT_PREFIX, ProgramListing, Rerun};
use crate::tensor::Tensor;

pub(super) struct StageRun<'a> {
    pub model: &'a Model,
    pub stage: Stage,
    pub rows: &'a Rows<'a>,
}

impl Rerun for StageRun<'_> {
    fn in_f32(&self) -> Result<Tensor> {
        self.rows.in_f32()
    }

    fn parts(&self) -> Result<Vec<(String, Tensor)>> {
        self.rows.parts()
    }

    fn program(&self) -> Result<ProgramListing> {
        let Self { model, stage, rows } = *self;
        let (mut listing, prefix) = (rows.program()?, stage.weight_prefix(&model.spec));
        let graph = stage.graph(&model.spec, model.dtype, &|_| model.dtype, Default::default(), false)?;
        for (name, _) in &mut listing.arguments {
            let is_input = graph
                .arguments
                .iter()
                .any(|argument| argument.source == Source::Input && argument.name == *name);
            *name = match is_input {
                true => format!("{INPUT_PREFIX}{name}"),
                false => model.weights.stored_name(&format!("{prefix}{name}")),
            };
        }
        Ok(listing)
    }
}
