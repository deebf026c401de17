//! LLaVA: one CLIP or SigLIP tile, a projector, and a Llama or Qwen2 decoder. No anyres.

use serde_json::json;

use super::{Family, text};
use crate::checkpoint::{Checkpoint, Section};
use crate::error::Result;
use crate::ports::iree::Vision;
use crate::ports::iree::blocks::{Activation, Mlp, Norm, NormKind};
use crate::ports::iree::media::{
    CLIP_MEAN, CLIP_STD, Filter, Layout, Packing, Processor, Size, Sizing, Ties, Views,
};
use crate::ports::iree::vision::{ClassToken, Geometry, Merger, Projection, Regroup, Tower};

const TOWER: &str = "vision_tower.vision_model.";
const PROJECTOR: (&str, &str) = ("multi_modal_projector.", "model.multi_modal_projector.");

pub const LLAVA: Family = Family {
    read_vision: Some(|checkpoint, _| vision(checkpoint)),
    layouts: &[
        &[("model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")],
        &[
            ("model.", "language_model.model."),
            ("lm_head.", "language_model.lm_head."),
            (TOWER, "vision_tower."),
        ],
        &[("model.", "model.language_model."), PROJECTOR, (TOWER, "model.vision_tower.vision_model.")],
        &[("model.", "model.language_model."), PROJECTOR, (TOWER, "model.vision_tower.")],
    ],
    ..Family::text_only("llava", text::nested)
};

/// The tower and projector, which `llava_next` shares.
pub fn tower(checkpoint: &Checkpoint) -> Result<Tower> {
    let root = checkpoint
        .config
        .clone()
        .with_defaults(json!({"projector_hidden_act": "gelu", "vision_feature_layer": -2}));
    root.require::<serde_json::Value>("vision_config")?;
    let base = json!({"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224});
    let config = root.section("vision_config")?.with_class_defaults(base);
    let is_clip = match config.or("model_type", "clip_vision_model".to_owned())?.as_str() {
        "clip_vision_model" => true,
        "siglip_vision_model" => false,
        _ => {
            return Err(config.invalid(
                "model_type",
                "the port's towers here are clip_vision_model and siglip_vision_model",
            ));
        }
    };
    let config = config.with_defaults(match is_clip {
        true => json!({"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}),
        false => json!({"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}),
    });

    let mut tower = Tower::over_tiles(
        &config,
        TOWER,
        merger(
            &root,
            &config,
            checkpoint.text_config()?.with_defaults(json!({"hidden_size": 4096})).size("hidden_size")?,
        )?,
    )?;
    // The features are hidden states, which the tower's last norm never touches.
    tower.norm = None;
    if let (true, Geometry::Tiles(tiles)) = (is_clip, &mut tower.geometry) {
        tower.patch_embedding.bias = false;
        tiles.class_token =
            Some(ClassToken { name: format!("{TOWER}embeddings.class_embedding"), first: true });
        tiles.norm =
            Some(Norm::new(format!("{TOWER}pre_layrnorm"), NormKind::Layer, tower.block.norm1.epsilon));
    }
    root.check(tower.unit_tokens() > 0, "vision_feature_select_strategy", "it leaves no feature")?;
    Ok(tower)
}

/// The tower's last norm, which a checkpoint holds although LLaVA does not use it.
pub fn unused_norm(tower: &Tower) -> Norm {
    Norm::new(format!("{TOWER}post_layernorm"), NormKind::Layer, tower.block.norm1.epsilon)
}

fn merger(root: &Section, vision: &Section, output_width: usize) -> Result<Merger> {
    let (key, states) = ("vision_feature_layer", vision.size("num_hidden_layers")? as i64 + 1);
    let layers =
        root.require::<i64>(key).map(|layer| vec![layer]).or_else(|_| root.require::<Vec<i64>>(key))?;
    let in_range = !layers.is_empty() && layers.iter().all(|layer| (-states..states).contains(layer));
    root.check(in_range, key, format_args!("the tower has {states} hidden states"))?;
    let regroup = match root.or("vision_feature_select_strategy", "default".to_owned())?.as_str() {
        "default" => Regroup::DropFirst,
        "full" => Regroup::Keep,
        _ => return Err(root.invalid("vision_feature_select_strategy", "it must be default or full")),
    };
    let mlp = Mlp::plain(
        ["multi_modal_projector.linear_1", "multi_modal_projector.linear_2"],
        [vision.size("hidden_size")? * layers.len(), output_width, output_width],
        root.or("multimodal_projector_bias", true)?,
        Activation::read(root, "projector_hidden_act")?,
    );
    let sources = layers.iter().map(|layer| layer.rem_euclid(states) as usize).collect();
    Ok(Merger { sources, norm: None, regroup, projection: Projection::Mlp(mlp) })
}

fn vision(checkpoint: &Checkpoint) -> Result<Vision> {
    let (tower, settings) = (tower(checkpoint)?, checkpoint.image_processor()?);
    let is_siglip = settings.or("image_processor_type", String::new())?.starts_with("Siglip");
    settings.check(!settings.or("do_pad", false)?, "do_pad", "the port does not pad pictures to a square")?;
    let default_size = if is_siglip { json!({"height": 224, "width": 224}) } else { json!(224) };
    let settings = settings.with_defaults(json!({"size": default_size, "crop_size": 224}));
    let size_at = |key| match settings.get::<usize>(key) {
        Ok(_) => settings.size(key).map(Size::square),
        Err(_) => settings
            .section(key)
            .and_then(|size| Ok(Size { height: size.size("height")?, width: size.size("width")? })),
    };
    let resize = match settings.section("size") {
        Ok(size) if size.has("shortest_edge") => Resize::ShortestEdge(size.size("shortest_edge")?),
        Err(_) if !is_siglip => Resize::ShortestEdge(settings.size("size")?),
        _ => Resize::To(size_at("size")?),
    };
    let crop = settings.or("do_center_crop", !is_siglip)?.then(|| size_at("crop_size")).transpose()?;
    let sizing = OneTile { resize, crop };

    let Geometry::Tiles(tiles) = &tower.geometry else { unreachable!("LLaVA's towers take tiles") };
    let narrow = sizing.layout(Size { height: 1, width: 2 }, Ties::ToEven)?;
    let covers = narrow.resized().height.min(narrow.resized().width) >= tiles.edge;
    let problem = format_args!("the resize and crop must give the tower's {0}x{0} pixels", tiles.edge);
    settings.check(covers && narrow.view_sizes().1 == Size::square(tiles.edge), "size", problem)?;

    let constants = if is_siglip { ([0.5; 3], [0.5; 3]) } else { (CLIP_MEAN, CLIP_STD) };
    let images = Processor::read(&settings, Filter::Bicubic, constants, sizing, Packing::Planes)?;
    let token = checkpoint.config.or("image_token_index", checkpoint.config.or("image_token_id", 32000)?)?;
    Ok(Vision::new(images, tower, token))
}

#[derive(Clone, Copy, Debug)]
enum Resize {
    ShortestEdge(usize),
    To(Size),
}

#[derive(Debug)]
struct OneTile {
    resize: Resize,
    crop: Option<Size>,
}

impl OneTile {
    fn layout_of(&self, Size { height, width }: Size) -> Layout {
        let size = match self.resize {
            Resize::To(size) => size,
            Resize::ShortestEdge(edge) => {
                Size { height: edge * height / height.min(width), width: edge * width / height.min(width) }
            }
        };
        Layout { resizes: vec![size], views: self.crop.map_or(Views::Whole, Views::Centre) }
    }
}

impl Sizing for OneTile {
    fn layout(&self, picture: Size, _: Ties) -> Result<Layout> {
        Ok(self.layout_of(picture))
    }

    fn largest(&self) -> Layout {
        self.layout_of(Size::square(1))
    }
}
