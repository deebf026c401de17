//! Where a port rounds, other than by computing in a narrower dtype. The baseline then does the same.

use serde::Serialize;

/// What a matrix product or a cache may quantise to. `parity_oracle/engine/rounding.py` defines all these names.
const QUANTISERS: &[&str] = &[
    "q8_0",
    "q8_1",
    "q8_k",
    "q5_0",
    "q4_0",
    "uint8",
    "uint8_row",
    "int8_row",
    "int8_16",
    "int8_32",
    "int8_64",
    "int8_128",
    "int8_256",
    "fp8",
    "fp8_row",
    "fp8_128",
    "fp8_fixed",
    "fp8_e5m2",
];
const HALF_INPUTS: &[&str] =
    &["f16_inputs", "bf16_inputs", "f16_rz_inputs", "bf16_rz_inputs", "tf32", "tf32_rz"];
const ATTENTION: &[&str] = &["f16", "bf16", "f16_rz", "bf16_rz", "flash_f16"];
const WEIGHTS: &[&str] = &["f16", "bf16"];
/// The number is how many terms are added exactly between two roundings of the running sum.
pub const SUMS: &[&str] = &[
    "f16_sums_1",
    "f16_sums_8",
    "f16_sums_16",
    "f16_sums_32",
    "f16_sums_64",
    "f16_sums_128",
    "bf16_sums_1",
    "bf16_sums_8",
    "bf16_sums_16",
    "bf16_sums_32",
    "bf16_sums_64",
    "bf16_sums_128",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Roundings {
    /// What matrix products round their activations to, by module pattern, the most specific first.
    pub inputs: Vec<(String, Option<&'static str>)>,
    pub cache: Option<&'static str>,
    pub attention: Option<&'static str>,
    pub weights: Option<&'static str>,
    pub queries: Option<&'static str>,
    pub sums: Option<&'static str>,
    /// For `fp8_fixed` in the cache.
    pub cache_scale: Option<f64>,
}

fn choose(name: &str, choices: &[&'static str]) -> Result<&'static str, String> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| choices.join(", "))
}

impl Roundings {
    /// Each of these gives the list of choices if `name` is not among them.
    pub fn for_inputs(name: &str) -> Result<&'static str, String> {
        choose(name, &[HALF_INPUTS, QUANTISERS].concat())
    }

    pub fn for_cache(name: &str) -> Result<&'static str, String> {
        choose(name, QUANTISERS)
    }

    pub fn for_attention(name: &str) -> Result<&'static str, String> {
        choose(name, ATTENTION)
    }

    pub fn for_weights(name: &str) -> Result<&'static str, String> {
        choose(name, WEIGHTS)
    }

    pub fn for_sums(name: &str) -> Result<&'static str, String> {
        choose(name, SUMS)
    }

    pub fn quantises(&self) -> bool {
        let mut names =
            self.inputs.iter().filter_map(|(_, name)| *name).chain(self.cache).chain(self.queries);
        names.any(|name| QUANTISERS.contains(&name))
    }
}
