//! Qwen2.5-VL and Qwen2-VL: one processor and one M-RoPE decoder, with two towers.

mod resize;

pub use resize::SmartResize;
use serde_json::json;

use super::{Family, NameLayout, text};
use crate::checkpoint::{Checkpoint, Section};
use crate::error::Result;
use crate::limits;
use crate::ports::iree::blocks::{Activation, Linear, Mlp, Norm, NormKind};
use crate::ports::iree::decoder::positions::Routing;
use crate::ports::iree::media::{CLIP_MEAN, CLIP_STD, Filter, Packing, Processor};
use crate::ports::iree::spec::VideoInput;
use crate::ports::iree::vision::{Block, Geometry, Merger, Packed, Qkv, Reach, Tower};
use crate::ports::iree::{Spec, Vision};

const LAYOUTS: &[NameLayout] = &[&[], &[("visual.", "model.visual."), ("model.", "model.language_model.")]];

pub const QWEN2_5_VL: Family = Family {
    read_vision: Some(|checkpoint, _| qwen2_5_vision(checkpoint)),
    layouts: LAYOUTS,
    ..Family::text_only("qwen2_5_vl", decoder)
};
pub const QWEN2_VL: Family = Family {
    read_vision: Some(|checkpoint, _| qwen2_vision(checkpoint)),
    layouts: LAYOUTS,
    ..Family::text_only("qwen2_vl", decoder)
};

fn decoder(checkpoint: &Checkpoint) -> Result<Spec> {
    let config = checkpoint.text_config()?.with_class_defaults(json!({
        "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8,
    }));
    let mut decoder = text::qwen2(&config, 1e6, 1e-5)?;
    let (settings, frequencies) = (config.rope()?, decoder.rope.frequency_count());
    let sections: [u16; 3] = settings.or("mrope_section", [16, 24, 24])?;
    decoder.rope.sections = sections.map(usize::from).to_vec();
    let fits = decoder.rope.frequency_count() == frequencies && !sections.contains(&0);
    settings.check(
        fits,
        "mrope_section",
        format_args!("it needs three positive counts that add up to half a head, {frequencies}"),
    )?;
    Ok(Spec::new(decoder, Routing::Spatial))
}

fn vision_config(checkpoint: &Checkpoint) -> Result<Section> {
    let defaults = json!({
        "depth": 32, "hidden_size": 3584, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    });
    let config = checkpoint.config.section("vision_config")?.with_class_defaults(defaults);
    for key in ["in_channels", "in_chans"] {
        config.check(config.or(key, 3)? == 3, key, "the port takes RGB pictures only")?;
    }
    Ok(config)
}

fn qwen2_5_vision(checkpoint: &Checkpoint) -> Result<Vision> {
    let config =
        vision_config(checkpoint)?.with_defaults(json!({"hidden_act": "silu", "tokens_per_second": 4}));
    let depth = config.size("depth")?;
    let full_blocks: Vec<usize> = [7, 15, 23, 31].into_iter().filter(|&block| block < depth).collect();
    let config = config.with_class_defaults(json!({
        "intermediate_size": 3420, "out_hidden_size": 3584, "window_size": 112, "fullatt_block_indexes": full_blocks,
    }));
    let width = config.size("hidden_size")?;
    let mlp =
        Mlp::gated(width, config.size("intermediate_size")?, true, Activation::read(&config, "hidden_act")?);
    let mut tower = tower(&config, NormKind::Rms, mlp, config.size("out_hidden_size")?)?;
    if let Geometry::Packed(packed) = &mut tower.geometry {
        tower.reaches = packed.read_windows(&config, tower.patch, tower.reaches.len())?;
    }
    vision(checkpoint, &config, tower, Some(config.positive("tokens_per_second")? as f32))
}

fn qwen2_vision(checkpoint: &Checkpoint) -> Result<Vision> {
    let config =
        vision_config(checkpoint)?.with_defaults(json!({"hidden_act": "quick_gelu", "mlp_ratio": 4}));
    let config = config.with_class_defaults(json!({"embed_dim": 1280}));
    let width = config.size("embed_dim")?;
    let inner = (width as f64 * config.positive("mlp_ratio")?) as usize;
    config.check(
        (1..=limits::CONFIG_SIZE).contains(&inner),
        "mlp_ratio",
        "the MLP's width is out of range",
    )?;
    let mlp = Mlp::plain(
        ["mlp.fc1", "mlp.fc2"],
        [width, inner, width],
        true,
        Activation::read(&config, "hidden_act")?,
    );
    vision(checkpoint, &config, tower(&config, NormKind::Layer, mlp, config.size("hidden_size")?)?, None)
}

/// With full attention in every block.
pub(super) fn tower(config: &Section, norm: NormKind, mlp: Mlp, output_width: usize) -> Result<Tower> {
    let (width, patch, heads) =
        (mlp.up.inputs(), config.size_up_to("patch_size", 1024)?, config.size("num_heads")?);
    let packed = Packed::read(config, "num_heads", width)?;
    let shape = vec![width, 3, config.size_up_to("temporal_patch_size", 16)?, patch, patch];
    Ok(Tower {
        patch,
        patch_embedding: Linear { name: "visual.patch_embed.proj".into(), shape, bias: false },
        block_prefix: "visual.blocks.".into(),
        block: Block {
            norm1: Norm::new("norm1", norm, 1e-6),
            qkv: Qkv::Fused(Linear::new("attn.qkv", width, 3 * width, true)),
            heads,
            scale: ((width / heads) as f64).powf(-0.5),
            projection: Linear::new("attn.proj", width, width, true),
            norm2: Norm::new("norm2", norm, 1e-6),
            mlp,
        },
        reaches: vec![Reach::Frame; config.size_up_to("depth", limits::LAYERS)?],
        norm: None,
        merger: Merger::over_groups("visual.merger.", norm, width * packed.merge.pow(2), output_width),
        geometry: Geometry::Packed(packed),
    })
}

/// Checks that a processor cuts the patches that the tower takes.
pub(super) fn packing(settings: &Section, default_patch: usize, tower: &Section) -> Result<Packing> {
    let (patch, group, frames) =
        (tower.size("patch_size")?, tower.size("spatial_merge_size")?, tower.size("temporal_patch_size")?);
    for (key, default, size) in
        [("patch_size", default_patch, patch), ("merge_size", 2, group), ("temporal_patch_size", 2, frames)]
    {
        settings.check(
            settings.or(key, default)? == size,
            key,
            format_args!("config.json says {size}. Make them agree"),
        )?;
    }
    Ok(Packing::Rows { patch, group, frames, channel_last: false })
}

pub(super) fn vision(
    checkpoint: &Checkpoint,
    config: &Section,
    tower: Tower,
    positions_per_second: Option<f32>,
) -> Result<Vision> {
    let (patch, group, frames) =
        (tower.patch, config.size("spatial_merge_size")?, config.size("temporal_patch_size")?);
    let processor = |settings: Section, default_tokens: [usize; 2]| {
        let packing = packing(&settings, 14, config)?;
        let sizing =
            SmartResize::read(&settings, patch * group, default_tokens.map(|tokens| tokens * 28 * 28))?;
        Processor::read(&settings, Filter::Bicubic, (CLIP_MEAN, CLIP_STD), sizing, packing)
    };
    let images = processor(checkpoint.image_processor()?, [4, 1280])?;
    let token = checkpoint.config.or("video_token_id", 151656)?;
    // A video processor that does not fit the tower rules out video, not pictures.
    let video = processor(checkpoint.video_processor()?, [128, 768]).ok();
    let video = video.map(|processor| VideoInput {
        processor,
        token,
        frames_per_patch: frames,
        positions_per_second,
        captions: None,
    });
    Ok(Vision { video, ..Vision::new(images, tower, checkpoint.config.or("image_token_id", 151655)?) })
}
