//! Llama and Qwen2, alone and as the decoders of other families.

use serde_json::json;

use super::Family;
use crate::checkpoint::{Checkpoint, Section};
use crate::error::Result;
use crate::ports::iree::Spec;
use crate::ports::iree::decoder::Decoder;
use crate::ports::iree::decoder::positions::Routing;

pub const QWEN2: Family =
    Family::text_only("qwen2", |checkpoint| sequential(plain_qwen2(&checkpoint.config)));
pub const LLAMA: Family = Family {
    checked_on: Some("HuggingFaceTB/SmolLM2-135M-Instruct"),
    ..Family::text_only("llama", |checkpoint| sequential(llama(&checkpoint.config)))
};

pub fn sequential(decoder: Result<Decoder>) -> Result<Spec> {
    Ok(Spec::new(decoder?, Routing::Sequential))
}

pub fn qwen2(config: &Section, default_theta: f64, default_epsilon: f64) -> Result<Decoder> {
    let config = config.clone().with_defaults(json!({"rms_norm_eps": default_epsilon}));
    config.check(
        !config.or("use_sliding_window", false)?,
        "use_sliding_window",
        "the port has no sliding window",
    )?;
    Decoder::grouped(&config, default_theta, [true, false, false])
}

fn plain_qwen2(config: &Section) -> Result<Decoder> {
    let sizes = json!({
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32,
    });
    qwen2(&config.clone().with_class_defaults(sizes), 1e4, 1e-6)
}

fn llama(config: &Section) -> Result<Decoder> {
    let sizes = json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32,
    });
    let config = config.clone().with_class_defaults(sizes).with_defaults(json!({"rms_norm_eps": 1e-6}));
    let attention_bias = config.or("attention_bias", false)?;
    Decoder::grouped(&config, 1e4, [attention_bias, attention_bias, config.or("mlp_bias", false)?])
}

/// The decoder under `text_config`, where published configs leave out the class's defaults.
pub fn nested(checkpoint: &Checkpoint) -> Result<Spec> {
    checkpoint.config.require::<serde_json::Value>("text_config")?;
    let config = checkpoint.text_config()?;
    sequential(match config.or("model_type", "llama".to_owned())?.as_str() {
        "llama" => llama(&config),
        "qwen2" => plain_qwen2(&config),
        _ => Err(config.invalid("model_type", "the port's decoders here are llama and qwen2")),
    })
}
