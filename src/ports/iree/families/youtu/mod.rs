//! Youtu-VL: a SigLIP2 tower with Qwen2.5-VL's windows and merger, before the `youtu` MLA decoder.

use std::sync::Arc;

use serde_json::json;

use super::{Family, text};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::limits;
use crate::ports::iree::blocks::{Linear, Norm, NormKind};
use crate::ports::iree::decoder::Decoder;
use crate::ports::iree::media::{Filter, Layout, Packing, Processor, Size, Sizing, Ties};
use crate::ports::iree::vision::{Block, Geometry, Merger, Packed, Tower};
use crate::ports::iree::{Spec, SpecOptions, Vision};

pub const YOUTU: Family = Family { tied_by_default: true, ..Family::text_only("youtu", decoder) };
pub const YOUTU_VL: Family = Family {
    name: "youtu_vl",
    model_type: "youtu_vl",
    read_vision: Some(vision),
    stored_head_wins: false,
    has_native_oracle: false,
    ..YOUTU
};

/// The default of the processor's call, which overrides the 256 in `preprocessor_config.json`.
const DEFAULT_PATCH_CAP: usize = 36864;

fn decoder(checkpoint: &Checkpoint) -> Result<Spec> {
    let mut config = checkpoint.text_config()?.with_defaults(json!({"rms_norm_eps": 1e-6}));
    // Youtu-VL's config class is its own code, so only the text model's defaults are known.
    if checkpoint.model_type()? == YOUTU.model_type {
        config = config.with_class_defaults(json!({
            "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 32,
            "num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64, "v_head_dim": 128,
        }));
    }
    // A null rank means no compression; an absent one means the class's default.
    if !config.values().contains_key("q_lora_rank") {
        config = config.with_defaults(json!({"q_lora_rank": 1536}));
    }
    config.check(
        !config.has("n_routed_experts"),
        "n_routed_experts",
        "the port has the dense decoder only",
    )?;
    text::sequential(Decoder::latent(&config))
}

fn vision(checkpoint: &Checkpoint, options: SpecOptions) -> Result<Vision> {
    let defaults =
        json!({"spatial_merge_size": 2, "layer_norm_eps": 1e-6, "hidden_act": "gelu_pytorch_tanh"});
    let config = checkpoint.config.section("vision_config")?.with_defaults(defaults);
    config.check(config.or("num_channels", 3)? == 3, "num_channels", "the port takes RGB pictures only")?;
    let (width, patch, prefix) =
        (config.size("hidden_size")?, config.size_up_to("patch_size", 1024)?, "siglip2.vision_model.");
    let mut packed = Packed::read(&config, "num_attention_heads", width)?;
    let group = packed.merge;
    let tower = Tower {
        patch,
        patch_embedding: Linear::new(
            format!("{prefix}embeddings.patch_embedding"),
            3 * patch * patch,
            width,
            true,
        ),
        block_prefix: format!("{prefix}encoder.layers."),
        block: Block::encoder_layer(&config)?,
        reaches: packed.read_windows(
            &config,
            patch,
            config.size_up_to("num_hidden_layers", limits::LAYERS)?,
        )?,
        norm: Some(Norm::new(
            format!("{prefix}post_layernorm"),
            NormKind::Layer,
            config.positive("layer_norm_eps")?,
        )),
        merger: Merger::over_groups(
            "merger.",
            NormKind::Rms,
            width * group * group,
            config.size("out_hidden_size")?,
        ),
        geometry: Geometry::Packed(packed),
    };

    let cap = options.max_patches.unwrap_or(DEFAULT_PATCH_CAP);
    if !(group * group..=limits::PATCHES_PER_REQUEST).contains(&cap) {
        refuse!(
            "--max-patches is {cap}; it must be from {} to {}.",
            group * group,
            limits::PATCHES_PER_REQUEST
        );
    }
    let settings = checkpoint.image_processor()?;
    settings.check(
        settings.or("patch_size", 16)? == patch,
        "patch_size",
        format_args!("config.json says {patch}. Make them agree"),
    )?;
    let packing = Packing::Rows { patch, group, frames: 1, channel_last: true };
    let images = Processor::read(
        &settings,
        Filter::Bilinear,
        ([0.5; 3], [0.5; 3]),
        PatchCap { patch, group, cap },
        packing,
    )?;
    let fallback_token = Some(checkpoint.config.or("video_token_id", 128265)?);
    Ok(Vision {
        fallback_token,
        ..Vision::new(images, tower, checkpoint.config.or("image_token_id", 128264)?)
    })
}

/// Rounds each edge up to whole merge groups, shrinking in steps until the patches fit the cap.
#[derive(Debug)]
pub struct PatchCap {
    pub patch: usize,
    pub group: usize,
    pub cap: usize,
}

impl Sizing for PatchCap {
    fn layout(&self, picture: Size, _: Ties) -> Result<Layout> {
        let factor = self.patch * self.group;
        // A running subtraction, not 1 - 0.02 * n: the two round differently. At a scale of 0 the
        // picture is one group, which every cap allows, so this ends.
        let mut scale = 1.0;
        loop {
            let edge = |edge: usize| ((edge as f64 * scale / factor as f64).ceil() as usize).max(1) * factor;
            let size = Size { height: edge(picture.height), width: edge(picture.width) };
            if (size.height / self.patch)
                .checked_mul(size.width / self.patch)
                .is_some_and(|patches| patches <= self.cap)
            {
                return Ok(Layout::whole(size));
            }
            scale -= 0.02;
        }
    }

    fn capped(&self, cap: usize) -> Option<Arc<dyn Sizing>> {
        Some(Arc::new(Self { cap: cap.max(self.group.pow(2)), ..*self }))
    }

    fn largest(&self) -> Layout {
        let factor = self.patch * self.group;
        Layout::whole(Size { height: factor, width: self.cap / self.group.pow(2) * factor })
    }
}
