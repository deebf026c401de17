//! A map's `[dtype]` table: where a port departs from its own compute type.

use std::collections::BTreeMap;

use super::map::specificity;
use crate::error::{Error, Result};
use crate::plan::Roundings;
use crate::tensor::DType;

#[derive(Default)]
pub struct Dtypes {
    /// By module pattern, the most specific first.
    pub modules: Vec<(String, DType)>,
    pub cache: Option<DType>,
    pub roundings: Roundings,
}

impl Dtypes {
    pub fn parse(table: &BTreeMap<String, String>) -> Result<Self> {
        let mut dtypes = Self::default();
        let mut rules: Vec<_> = table.iter().map(|(pattern, name)| (pattern.trim(), name.trim())).collect();
        rules.sort_by_key(|(pattern, _)| std::cmp::Reverse(specificity(pattern)));
        for (pattern, name) in rules {
            let refusal = |choices| {
                Error::Input(format!("[dtype] `{pattern}` is `{name}`; the choices are {choices}."))
            };
            dtypes.add(pattern, name).map_err(refusal)?;
        }
        Ok(dtypes)
    }

    fn add(&mut self, pattern: &str, name: &str) -> Result<(), String> {
        let with_floats = |others: String| format!("f32, bf16 and f16, or {others}");
        let roundings = &mut self.roundings;
        match (pattern, DType::parse_compute(name).ok()) {
            ("attention", _) => roundings.attention = Some(Roundings::for_attention(name)?),
            ("weights", _) => roundings.weights = Some(Roundings::for_weights(name)?),
            ("queries", _) => roundings.queries = Some(Roundings::for_cache(name)?),
            ("sums", _) => roundings.sums = Some(Roundings::for_sums(name)?),
            ("kv_scale", _) => {
                let scale = name.parse().ok().filter(|scale: &f64| scale.is_normal() && *scale > 0.0);
                roundings.cache_scale = Some(scale.ok_or("numbers above 0, such as \"0.03\"")?);
            }
            ("kv" | "kv.*", Some(dtype)) => self.cache = Some(dtype),
            ("kv" | "kv.*", None) => roundings.cache = Some(Roundings::for_cache(name).map_err(with_floats)?),
            (modules, Some(dtype)) => {
                self.modules.push((modules.to_owned(), dtype));
                roundings.inputs.push((modules.to_owned(), None));
            }
            (modules, None) => {
                let rounding = Roundings::for_inputs(name).map_err(with_floats)?;
                roundings.inputs.push((modules.to_owned(), Some(rounding)));
            }
        }
        Ok(())
    }
}
