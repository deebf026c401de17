//! A checkpoint, read and checked, with nothing native started yet.

use super::families::Family;
use super::hlo::Module;
use super::prompt::Prompter;
use super::runtime::Target;
use super::stages::Stage;
use super::{Spec, SpecOptions, Weights};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::limits;
use crate::plan::{Case, FamilyCases, Vocabulary};
use crate::tensor::DType;

pub struct Model {
    pub family: &'static Family,
    pub spec: Spec,
    pub weights: Weights,
    pub prompter: Prompter,
    pub dtype: DType,
}

impl Model {
    pub fn read(checkpoint: &Checkpoint, dtype: DType, options: SpecOptions) -> Result<Self> {
        let family = Family::of(checkpoint)?;
        let mut spec = family.read(checkpoint, options)?;
        let shards = checkpoint.shards()?;
        family.tie_head(&mut spec, checkpoint, |name| shards.tensors.contains_key(name))?;
        Ok(Self {
            family,
            weights: Weights::find(family, &spec, checkpoint)?,
            spec,
            prompter: Prompter::read(checkpoint)?,
            dtype,
        })
    }

    /// What a reference needs to know of these cases.
    pub fn asking<'a>(&'a self, cases: &'a [Case], max_patches: Option<usize>) -> FamilyCases<'a> {
        FamilyCases {
            family: self.family.name,
            dtype: self.dtype,
            max_patches,
            cases,
            vocabulary: &self.prompter,
        }
    }

    /// What the device holds a weight in. Widening as it is read costs little and saves memory.
    /// Rounding costs more, so that is done once.
    fn held_dtype(&self, weight: &str, dtype: DType, target: &Target) -> DType {
        if dtype == DType::F32 && target.widens_weights() { self.weights.get(weight).dtype() } else { dtype }
    }

    pub(super) fn graph(
        &self,
        stage: Stage,
        dtype: DType,
        target: &Target,
        with_parts: bool,
    ) -> Result<Module> {
        stage.graph(
            &self.spec,
            dtype,
            &|name| self.held_dtype(name, dtype, target),
            target.kernels(dtype),
            with_parts,
        )
    }

    /// The artifact identity of the whole model, buckets aside: the full spec, the static limits,
    /// every graph at its smallest size, and the toolchain.
    pub fn identity(&self, target: &Target) -> Result<String> {
        let held_dtype = |name: &str| self.held_dtype(name, self.dtype, target);
        let graphs = self.spec.smallest_graphs(self.dtype, &held_dtype, target.kernels(self.dtype))?;
        let graphs: String = graphs.into_iter().map(|(_, module)| module.text).collect();
        let spec = format!(
            "{:?}",
            (env!("CARGO_PKG_VERSION"), &self.spec, limits::PATCHES_PER_REQUEST, limits::CONTEXT_TOKENS)
        );
        Ok(target.identity(&spec, &graphs))
    }
}

impl Vocabulary for Prompter {
    fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    fn spell(&self, tokens: &[u32]) -> String {
        self.decode(tokens)
    }
}
