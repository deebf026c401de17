//! The decoder that every family configures: grouped-query attention or MLA, with a KV cache.

mod graphs;
pub mod positions;

pub use graphs::{CACHED, CacheShape, write_prompt};
use serde_json::json;

use super::blocks::{Activation, Linear, Mlp, Norm, NormKind, Pairing, Rope, RopeScaling};
use crate::checkpoint::Section;
use crate::error::Result;
use crate::limits;

/// Which query heads share a KV head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    /// Neighbours: 0, 0, 1, 1.
    Repeated,
    /// 0, 1, 0, 1.
    Tiled,
}

#[derive(Clone, Debug)]
pub struct Grouped {
    pub kv_heads: usize,
    pub sharing: Sharing,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    /// On each head of the query and of the key, before they turn.
    pub head_norms: Option<[Norm; 2]>,
}

/// DeepSeek-style MLA. The cache holds one latent and one rotated key for all heads.
#[derive(Clone, Debug)]
pub struct Latent {
    pub query_compression: Option<(Linear, Norm)>,
    pub query: Linear,
    pub compression: Linear,
    pub norm: Norm,
    pub expansion: Linear,
    /// Of each head: the key channels that do not turn, those that do, and the value's.
    pub plain_width: usize,
    pub rope_width: usize,
    pub value_width: usize,
}

#[derive(Clone, Debug)]
pub enum Mixer {
    Grouped(Grouped),
    Latent(Latent),
}

#[derive(Clone, Debug)]
pub struct Decoder {
    pub width: usize,
    pub vocabulary: usize,
    pub depth: usize,
    pub heads: usize,
    pub norm1: Norm,
    pub mixer: Mixer,
    pub scale: f64,
    pub rope: Rope,
    pub projection: Linear,
    pub norm2: Norm,
    pub mlp: Mlp,
    pub final_norm: Norm,
    pub head: Linear,
}

/// The decoder's weights have these names within the port, whatever a family stores them under.
pub const EMBEDDING: &str = "model.embed_tokens";
pub const LAYER_PREFIX: &str = "model.layers.";
pub const HEAD: &str = "lm_head";

fn read_rope(config: &Section, default_theta: f64, width: usize) -> Result<Rope> {
    let settings = config.rope()?.with_defaults(json!({"rope_theta": default_theta, "rope_type": "default"}));
    config.check(
        width.is_multiple_of(2),
        "num_attention_heads",
        format_args!("RoPE needs an even head width, not {width}"),
    )?;
    for section in [config, &settings] {
        section.check(
            section.or("partial_rotary_factor", 1.0)? == 1.0,
            "partial_rotary_factor",
            "the port turns whole heads only",
        )?;
    }
    let number = |key| settings.positive(key).map(|number| number as f32);
    let scaling = match settings.require::<String>("rope_type")?.as_str() {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: number("factor")? },
        "llama3" => RopeScaling::Llama3 {
            factor: number("factor")?,
            low: number("low_freq_factor")?,
            high: number("high_freq_factor")?,
            trained_context: number("original_max_position_embeddings")?,
        },
        _ => {
            return Err(settings.invalid(
                "rope_type",
                "the port has default, mrope, linear and llama3. Judge another port's trace with --trace",
            ));
        }
    };
    Ok(Rope { scaling, ..Rope::new(settings.positive("rope_theta")?, vec![width / 2]) })
}

impl Decoder {
    fn around(
        config: &Section,
        mixer: Mixer,
        rope: Rope,
        key_width: usize,
        projection: Linear,
        mlp_bias: bool,
    ) -> Result<Self> {
        let (width, vocabulary, epsilon) =
            (config.size("hidden_size")?, config.size("vocab_size")?, config.positive("rms_norm_eps")?);
        let norm = |name| Norm::new(name, NormKind::Rms, epsilon);
        let activation =
            if config.has("hidden_act") { Activation::read(config, "hidden_act")? } else { Activation::Silu };
        Ok(Self {
            width,
            vocabulary,
            depth: config.size_up_to("num_hidden_layers", limits::LAYERS)?,
            heads: config.size("num_attention_heads")?,
            norm1: norm("input_layernorm"),
            mixer,
            scale: (key_width as f64).powf(-0.5),
            rope,
            projection,
            norm2: norm("post_attention_layernorm"),
            mlp: Mlp::gated(width, config.size("intermediate_size")?, mlp_bias, activation),
            final_norm: norm("model.norm"),
            head: Linear::new(HEAD, width, vocabulary, false),
        })
    }

    /// `biases` says whether q, k and v, the output projection, and the MLP have them.
    pub fn grouped(config: &Section, default_theta: f64, biases: [bool; 3]) -> Result<Self> {
        let (width, heads) = (config.size("hidden_size")?, config.size_up_to("num_attention_heads", 1024)?);
        let head = match config.has("head_dim") {
            true => config.size_up_to("head_dim", 4096)?,
            false => width / super::vision::head_count(config, "num_attention_heads", width)?,
        };
        let kv_heads =
            if config.has("num_key_value_heads") { config.size("num_key_value_heads")? } else { heads };
        config.check(
            heads.is_multiple_of(kv_heads),
            "num_key_value_heads",
            format_args!("it must divide the {heads} attention heads"),
        )?;
        let linear =
            |name, heads| Linear::new(format!("self_attn.{name}_proj"), width, heads * head, biases[0]);
        let mixer = Grouped {
            kv_heads,
            sharing: Sharing::Repeated,
            query: linear("q", heads),
            key: linear("k", kv_heads),
            value: linear("v", kv_heads),
            head_norms: None,
        };
        let projection = Linear::new("self_attn.o_proj", heads * head, width, biases[1]);
        Self::around(
            config,
            Mixer::Grouped(mixer),
            read_rope(config, default_theta, head)?,
            head,
            projection,
            biases[2],
        )
    }

    pub fn latent(config: &Section) -> Result<Self> {
        let (width, heads, rank) = (
            config.size("hidden_size")?,
            config.size_up_to("num_attention_heads", 1024)?,
            config.size("kv_lora_rank")?,
        );
        config.check(
            config.or("num_key_value_heads", heads)? == heads,
            "num_key_value_heads",
            "MLA needs one for each attention head",
        )?;
        let head_part = |key| config.size_up_to(key, 4096);
        let (plain_width, rope_width, value_width) =
            (head_part("qk_nope_head_dim")?, head_part("qk_rope_head_dim")?, head_part("v_head_dim")?);
        let (bias, key_width) = (config.or("attention_bias", false)?, plain_width + rope_width);
        let linear =
            |name, inputs, outputs, bias| Linear::new(format!("self_attn.{name}"), inputs, outputs, bias);
        // These two norms do not read `rms_norm_eps`.
        let norm = |name| Norm::new(format!("self_attn.{name}_a_layernorm"), NormKind::Rms, 1e-6);
        let (query_compression, query) =
            match config.has("q_lora_rank").then(|| config.size("q_lora_rank")).transpose()? {
                Some(rank) => (
                    Some((linear("q_a_proj", width, rank, bias), norm("q"))),
                    linear("q_b_proj", rank, heads * key_width, false),
                ),
                None => (None, linear("q_proj", width, heads * key_width, false)),
            };
        let mixer = Latent {
            query_compression,
            query,
            compression: linear("kv_a_proj_with_mqa", width, rank + rope_width, bias),
            norm: norm("kv"),
            expansion: linear("kv_b_proj", rank, heads * (plain_width + value_width), false),
            plain_width,
            rope_width,
            value_width,
        };
        let mut rope = read_rope(config, 1e4, rope_width)?;
        if config.or("rope_interleave", true)? {
            rope.pairing = Pairing::Interleaved;
        }
        Self::around(
            config,
            Mixer::Latent(mixer),
            rope,
            key_width,
            linear("o_proj", heads * value_width, width, bias),
            false,
        )
    }
}
