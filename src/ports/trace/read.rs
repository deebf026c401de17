//! Reads a trace, applies its map, and finds what the port computes in.

use std::collections::BTreeMap;
use std::path::Path;

use super::map::{Adapted, Map, without_step};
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
    /// What the dump calls the tensors that the map has named anew.
    pub dump_names: BTreeMap<String, String>,
    pub digest: String,
    pub notes: Vec<String>,
}

fn is_cache(name: &str) -> bool {
    without_step(name).starts_with("kv.")
}

impl Trace {
    pub fn read(path: &Path, map: Option<&Path>) -> Result<Self> {
        let map = map.map(Map::read).transpose()?.unwrap_or_default();
        if let Some((tensors, notes)) = super::sglang::read(path)? {
            return Self::adapted(tensors, map, notes);
        }
        let dump = Dump::open(path)?;
        let tensors = dump.tensors_ignoring(|name| map.ignores(name))?;
        Self::adapted(tensors, map, dump.notes())
    }

    /// For tensors that an adapter has laid out itself.
    pub fn of(tensors: Named, map: Option<&Path>) -> Result<Self> {
        Self::adapted(tensors, map.map(Map::read).transpose()?.unwrap_or_default(), Vec::new())
    }

    pub(super) fn adapted(tensors: Named, map: Map, mut notes: Vec<String>) -> Result<Self> {
        let digest = dump::digest_of(&tensors);
        let Adapted { tensors, dump_names } = map.apply(tensors, &mut notes)?;
        let (inputs, stages) =
            tensors.into_iter().partition(|(name, _)| without_step(name).starts_with("input."));
        Ok(Self { inputs, stages, map, dump_names, digest, notes })
    }

    pub fn has_outputs(&self) -> bool {
        self.stages.iter().any(|(_, tensor)| tensor.len() > 0)
    }

    /// Unless the dump has the names of a trace, any tensor may be an input, which only the model can tell.
    pub fn may_have_inputs(&self) -> bool {
        let may_be_ids = |(name, tensor): &(String, Tensor)| name != "tokens" && !tensor.dtype().is_float();
        let floats = self.stages.iter().filter(|(_, tensor)| tensor.dtype().is_float()).count();
        let has_own_names = floats > 1 && !self.stages.iter().any(|(name, _)| is_result(name));
        !self.inputs.is_empty() || has_own_names || self.stages.iter().any(may_be_ids)
    }

    /// Without `dtype`, the tensors must show it.
    pub fn into_case(self, name: &str, dtype: Option<DType>, request: Option<Request>) -> Result<TracedCase> {
        let names = |tensors: &Named, is_chosen: fn(&Map, &str) -> bool| {
            tensors.iter().map(|(name, _)| name.clone()).filter(|name| is_chosen(&self.map, name)).collect()
        };
        crate::plan::context_length::check_trace(&self.inputs)?;
        let is_dtype_stated = dtype.is_some();
        let dtype = dtype.map_or_else(|| self.dtype(), Ok)?;
        Ok(TracedCase {
            name: name.to_owned(),
            dtype,
            is_dtype_stated,
            trusted: names(&self.inputs, Map::trusts),
            last_rows: names(&self.stages, Map::has_last_rows),
            cache_dtype: self.cache_dtype(dtype),
            module_dtypes: self.map.dtypes.modules,
            roundings: self.map.dtypes.roundings,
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
        self.map.dtypes.cache.or_else(|| own().filter(|&own| compute.coarser(own) != compute))
    }

    /// The port's compute type, where the tensors leave no doubt.
    pub fn dtype(&self) -> Result<DType> {
        let unstated = self.floats().filter(|(name, _)| {
            !(self.map.states_dtype(name) || is_cache(name) && self.map.dtypes.cache.is_some())
        });
        // What the model returns has the dtype of its last module, which a map may have stated.
        let has_others = self.floats().any(|(name, _)| !is_returned(name) && !is_cache(name));
        let unstated = unstated.filter(|(name, _)| !has_others || !is_returned(name));
        let has_modules = unstated.clone().any(|(name, _)| !is_cache(name));
        let tensors: Vec<_> = unstated.filter(|(name, _)| !has_modules || !is_cache(name)).collect();
        let (narrow, wide): (Vec<_>, Vec<_>) =
            tensors.into_iter().partition(|(_, tensor)| tensor.dtype().size() == 2);
        let Some(own) = narrow.iter().map(|(_, tensor)| tensor.dtype()).reduce(DType::coarser) else {
            return stated_by_values(&wide);
        };
        // A 16-bit port often widens what it hands back. A whole block in f32 is another matter.
        let computed_wide: Vec<&String> = wide
            .iter()
            .filter(|(name, tensor)| !is_result(name) && !fits(tensor, own))
            .map(|(name, _)| name)
            .collect();
        let is_narrow =
            narrow.len() >= computed_wide.len() && !computed_wide.iter().any(|name| is_block(name));
        Ok(if is_narrow { own } else { DType::F32 })
    }
}

fn is_returned(name: &str) -> bool {
    without_step(name).starts_with("output.")
}

fn is_result(name: &str) -> bool {
    is_returned(name) || name.ends_with("lm_head")
}

fn is_block(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok())
}

fn fits(tensor: &Tensor, narrow: DType) -> bool {
    tensor.cast(narrow).cast(tensor.dtype()) == *tensor
}

/// f32, unless every value could have come from a 16-bit port.
fn stated_by_values(wide: &[&(String, Tensor)]) -> Result<DType> {
    let all_fit = |narrow: &DType| !wide.is_empty() && wide.iter().all(|(_, tensor)| fits(tensor, *narrow));
    match [DType::Bf16, DType::F16].into_iter().find(all_fit) {
        Some(narrow) => refuse!(
            "the trace is stored as {}, yet every value in it fits {narrow}. Say what the port computes in: --dtype {narrow} or --dtype f32.",
            wide[0].1.dtype()
        ),
        None => Ok(DType::F32),
    }
}
