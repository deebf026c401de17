//! Families whose decoder settings may sit at the config's root, under `text_config`, or in both.

use serde_json::{Map, Value};

use super::Section;
use crate::error::Result;

const EITHER_PLACE: [&str; 3] = ["qwen2_vl", "qwen2_5_vl", "youtu_vl"];

const TEXT_KEYS: [&str; 24] = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "use_sliding_window",
    "sliding_window",
    "max_window_layers",
    "layer_types",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "attention_bias",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "rope_interleave",
];

/// Fills the gaps of `nested` from `flat`. Two different values for one key are refused.
fn fill<'a>(
    nested: &Section,
    flat: &Section,
    keys: impl Iterator<Item = &'a str>,
) -> Result<Map<String, Value>> {
    let mut merged = nested.values().clone();
    for key in keys.filter(|key| flat.has(key)) {
        let value = &flat.values()[key];
        if nested.has(key) {
            let other = &merged[key];
            let same = other == value || other.as_f64().is_some_and(|number| Some(number) == value.as_f64());
            nested.check(same, key, format_args!("the config's root says {value}. Remove the wrong one"))?;
        }
        merged.insert(key.to_owned(), value.clone());
    }
    Ok(merged)
}

/// The config with one complete `text_config`, or `None` if its settings are all in one place.
pub fn merged(root: &Section) -> Result<Option<Value>> {
    let model_type: String = root.or("model_type", String::new())?;
    let split = root.has("text_config")
        && TEXT_KEYS
            .iter()
            .chain(&["rope_theta", "rope_scaling", "rope_parameters"])
            .any(|key| root.has(key));
    if !split || !EITHER_PLACE.contains(&model_type.as_str()) {
        return Ok(None);
    }
    let nested = root.section("text_config")?;
    let mut text = fill(&nested, root, TEXT_KEYS.into_iter())?;
    let flat_rope = root.rope()?;
    let mut rope = fill(&nested.rope()?, &flat_rope, flat_rope.values().keys().map(String::as_str))?;
    rope.retain(|_, value| !value.is_null());
    text.insert("rope_parameters".into(), rope.into());

    let is_rope = |key: &str| ["rope_theta", "rope_scaling"].contains(&key);
    // A null `q_lora_rank` is a setting; any other null means "not given here".
    text.retain(|key, value| !is_rope(key) && (!value.is_null() || key == "q_lora_rank"));
    let mut config = root.values().clone();
    config.retain(|key, _| !is_rope(key) && key != "rope_parameters" && !TEXT_KEYS.contains(&key.as_str()));
    config.insert("text_config".into(), text.into());
    Ok(Some(config.into()))
}
