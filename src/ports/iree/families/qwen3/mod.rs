//! Qwen3, and Qwen3-VL: a tower whose inner layers also feed the decoder's first layers.

pub mod deepstack;
pub mod position_table;
mod video;

use deepstack::{AddFeature, DeepstackMerger};
use position_table::PositionedEmbedding;
use serde_json::json;

use super::{Family, qwen, text};
use crate::checkpoint::{Checkpoint, Section};
use crate::error::Result;
use crate::plan::Holds;
use crate::ports::iree::blocks::{Activation, Mlp, Norm, NormKind};
use crate::ports::iree::decoder::positions::Routing;
use crate::ports::iree::decoder::{Decoder, Mixer};
use crate::ports::iree::forward::Forward;
use crate::ports::iree::vision::{Merger, Projection, Regroup};
use crate::ports::iree::{Spec, Vision};

pub const QWEN3: Family = Family::text_only("qwen3", |checkpoint| {
    let config = &checkpoint.config;
    config.check(
        !config.or("use_sliding_window", false)?,
        "use_sliding_window",
        "the port has no sliding window",
    )?;
    text::sequential(decoder(config, 1e4))
});
pub const QWEN3_VL: Family = Family {
    read_vision: Some(|checkpoint, _| vision(checkpoint)),
    forward,
    layouts: &[&[("visual.", "model.visual."), ("model.", "model.language_model.")]],
    ..Family::text_only("qwen3_vl", multimodal_decoder)
};

/// The hidden states that the tower hands to the decoder on the side, and where each joins it.
fn forward(checkpoint: &Checkpoint, spec: &Spec) -> Result<Forward> {
    let config = vision_config(checkpoint)?;
    let tapped_layers: Vec<usize> = config.require("deepstack_visual_indexes")?;
    let tower = &spec.vision.as_ref().expect("this family reads a tower").tower;
    let mut forward = Forward::default();

    let mut features = Vec::new();
    let mut hidden = forward.patch_embedding(tower, PositionedEmbedding::read(&config)?);
    for layer in 0..tower.reaches.len() {
        hidden = forward.vision_layer(layer, &hidden);
        // Mergers are numbered in the list's order, and features in the layers'.
        if let Some(number) = tapped_layers.iter().position(|&tapped| tapped == layer) {
            let holds = Holds::DeepstackFeature { index: features.len() };
            features.push(forward.in_tower(holds, DeepstackMerger(number), &[("hidden", &hidden)]));
        }
    }
    forward.merger(&[&hidden]);

    let mut hidden = forward.embeddings();
    for index in 0..spec.decoder.depth {
        hidden = forward.decoder_layer(index, &hidden);
        if let Some(feature) = features.get(index) {
            let reads = [("hidden", &hidden), ("features", feature)];
            hidden = forward.in_decoder(Holds::DeepstackSum { index }, AddFeature, &reads);
        }
    }
    Ok(forward)
}

fn decoder(config: &Section, default_theta: f64) -> Result<Decoder> {
    let config = config.clone().with_class_defaults(json!({
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128, "rms_norm_eps": 1e-6,
    }));
    let bias = config.or("attention_bias", false)?;
    let mut decoder = Decoder::grouped(&config, default_theta, [bias, bias, false])?;
    if let Mixer::Grouped(grouped) = &mut decoder.mixer {
        let norm = |name| Norm::new(format!("self_attn.{name}_norm"), NormKind::Rms, decoder.norm1.epsilon);
        grouped.head_norms = Some(["q", "k"].map(norm));
    }
    Ok(decoder)
}

fn multimodal_decoder(checkpoint: &Checkpoint) -> Result<Spec> {
    let config = checkpoint.config.section("text_config")?;
    let mut decoder = decoder(&config, 5e5)?;
    // transformers interleaves whatever `mrope_interleaved` says, and time takes what the others leave.
    let [_, rows, columns]: [u16; 3] = config.rope()?.or("mrope_section", [24, 20, 20])?;
    decoder.rope.interleave(rows.into(), columns.into());
    Ok(Spec::new(decoder, Routing::Spatial))
}

fn vision_config(checkpoint: &Checkpoint) -> Result<Section> {
    let config = checkpoint.config.section("vision_config")?.with_class_defaults(json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 3584,
        "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
        "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24],
    }));
    config.check(config.or("in_channels", 3)? == 3, "in_channels", "the port takes RGB pictures only")?;
    Ok(config)
}

/// The MLP that ends each merger. Its weights are under `prefix`.
fn merger_mlp(prefix: &str, group_width: usize, output_width: usize) -> Mlp {
    let [up, down] = [1, 2].map(|number| format!("{prefix}linear_fc{number}"));
    Mlp::plain([&up, &down], [group_width, group_width, output_width], true, Activation::Gelu)
}

fn vision(checkpoint: &Checkpoint) -> Result<Vision> {
    let config = vision_config(checkpoint)?;
    let (width, output_width) = (config.size("hidden_size")?, config.size("out_hidden_size")?);
    let mlp = Mlp::plain(
        ["mlp.linear_fc1", "mlp.linear_fc2"],
        [width, config.size("intermediate_size")?, width],
        true,
        Activation::read(&config, "hidden_act")?,
    );
    let mut tower = qwen::tower(&config, NormKind::Layer, mlp, output_width)?;
    tower.patch_embedding.bias = true;
    tower.merger = Merger {
        sources: Vec::new(),
        norm: Some(Norm::new("visual.merger.norm", NormKind::Layer, 1e-6)),
        regroup: Regroup::Groups,
        projection: Projection::Mlp(merger_mlp("visual.merger.", width * tower.unit_rows(), output_width)),
    };
    // A video processor that does not fit the tower rules out video, not pictures.
    let video = video::read(checkpoint, &config).ok();
    Ok(Vision { video, ..qwen::vision(checkpoint, &config, tower, None)? })
}
