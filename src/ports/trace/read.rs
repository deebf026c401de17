//! Reads a trace, applies its map, and finds what the port computes in.

use std::path::Path;

use super::map::{Map, without_step};
use crate::error::{Result, refuse};
use crate::formats::dump::{self, Dump};
use crate::plan::TracedCase;
use crate::plan::request::Request;
use crate::tensor::{DType, Tensor};

type Named = Vec<(String, Tensor)>;

pub struct Trace {
    /// The arguments of the model's forward calls.
    pub inputs: Named,
    pub stages: Named,
    pub map: Map,
    pub digest: String,
    pub notes: Vec<String>,
}

fn is_cache(name: &str) -> bool {
    without_step(name).starts_with("kv.")
}

impl Trace {
    pub fn read(path: &Path, map: Option<&Path>) -> Result<Self> {
        let (dump, map) = (Dump::open(path)?, map.map(Map::read).transpose()?.unwrap_or_default());
        let tensors = dump.tensors_ignoring(|name| map.ignores(name))?;
        let (digest, mut notes) = (dump::digest_of(&tensors), dump.notes());
        let (inputs, stages) = map
            .apply(tensors, &mut notes)?
            .into_iter()
            .partition(|(name, _)| without_step(name).starts_with("input."));
        Ok(Self { inputs, stages, map, digest, notes })
    }

    pub fn has_outputs(&self) -> bool {
        self.stages.iter().any(|(_, tensor)| tensor.len() > 0)
    }

    /// Without `dtype`, the tensors must show it.
    pub fn into_case(self, name: &str, dtype: Option<DType>, request: Option<Request>) -> Result<TracedCase> {
        let dtype = dtype.map_or_else(|| self.dtype(), Ok)?;
        Ok(TracedCase {
            name: name.to_owned(),
            dtype,
            cache_dtype: self.cache_dtype(dtype),
            module_dtypes: self.map.module_dtypes,
            tensors: [self.inputs, self.stages].concat(),
            request,
        })
    }

    fn floats(&self) -> impl Iterator<Item = &(String, Tensor)> + Clone {
        self.stages.iter().filter(|(_, tensor)| tensor.dtype().is_float())
    }

    /// What the map says, or else the dtype of the cache's own tensors where that is narrower.
    pub fn cache_dtype(&self, compute: DType) -> Option<DType> {
        let own = || {
            self.floats()
                .filter(|(name, _)| is_cache(name))
                .map(|(_, tensor)| tensor.dtype())
                .reduce(DType::coarser)
        };
        self.map.cache_dtype.or_else(|| own().filter(|&own| compute.coarser(own) != compute))
    }

    /// The port's compute type, where the tensors leave no doubt.
    pub fn dtype(&self) -> Result<DType> {
        let unstated = self.floats().filter(|(name, _)| {
            !(self.map.states_dtype(name) || is_cache(name) && self.map.cache_dtype.is_some())
        });
        let has_modules = unstated.clone().any(|(name, _)| !is_cache(name));
        let tensors = unstated.filter(|(name, _)| !has_modules || !is_cache(name)).map(|(_, tensor)| tensor);
        let Some(own) = tensors.clone().map(Tensor::dtype).reduce(DType::coarser) else {
            return Ok(DType::F32);
        };
        if own.size() == 2 {
            return Ok(own);
        }
        let fits = |narrow: &DType| {
            tensors.clone().all(|tensor| tensor.cast(*narrow).cast(tensor.dtype()) == *tensor)
        };
        match [DType::Bf16, DType::F16].into_iter().find(fits) {
            Some(narrow) => refuse!(
                "the trace is stored as {own}, yet every value in it fits {narrow}. Say what the port computes in: --dtype {narrow} or --dtype f32."
            ),
            None => Ok(DType::F32),
        }
    }
}
