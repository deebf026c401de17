//! Where a port rounds, other than by computing in a narrower dtype. The baseline then does the same.

use serde::Serialize;

/// What a matrix product or a cache may quantise to. `parity_oracle/rounding.py` defines them.
const QUANTISERS: [&str; 15] = [
    "q8_0", "q8_1", "q8_k", "q5_0", "q4_0", "uint8", "int8_row", "int8_16", "int8_32", "int8_64", "int8_128",
    "int8_256", "fp8", "fp8_row", "fp8_128",
];
const HALF_INPUTS: [&str; 2] = ["f16_inputs", "bf16_inputs"];
const ATTENTION: [&str; 3] = ["f16", "bf16", "flash_f16"];
const WEIGHTS: [&str; 2] = ["f16", "bf16"];

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Roundings {
    /// What matrix products round their activations to, by module pattern, the most specific first.
    pub inputs: Vec<(String, Option<&'static str>)>,
    pub cache: Option<&'static str>,
    pub attention: Option<&'static str>,
    pub weights: Option<&'static str>,
}

fn choose(name: &str, choices: &[&'static str]) -> Result<&'static str, String> {
    let found = choices.iter().find(|choice| choice.eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| choices.join(", "))
}

impl Roundings {
    /// Each of these gives the list of choices if `name` is not among them.
    pub fn for_inputs(name: &str) -> Result<&'static str, String> {
        choose(name, &[&HALF_INPUTS[..], &QUANTISERS].concat())
    }

    pub fn for_cache(name: &str) -> Result<&'static str, String> {
        choose(name, &QUANTISERS)
    }

    pub fn for_attention(name: &str) -> Result<&'static str, String> {
        choose(name, &ATTENTION)
    }

    pub fn for_weights(name: &str) -> Result<&'static str, String> {
        choose(name, &WEIGHTS)
    }

    pub fn quantises(&self) -> bool {
        let mut names = self.inputs.iter().filter_map(|(_, name)| *name).chain(self.cache);
        names.any(|name| QUANTISERS.contains(&name))
    }
}
