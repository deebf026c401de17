//! SmolVLM (`idefics3`): a picture split into SigLIP tiles, pixel shuffle, and a Llama decoder.
//! SmolVLM2 (`smolvlm`) is the same model, with a processor that also takes video.

mod video;

use std::fmt::Write;

use serde_json::json;

use super::{Family, text};
use crate::checkpoint::{Checkpoint, Section};
use crate::error::Result;
use crate::ports::iree::Vision;
use crate::ports::iree::blocks::Linear;
use crate::ports::iree::media::{Filter, Layout, Packing, Processor, Size, Sizing, Ties, Views};
use crate::ports::iree::vision::{Merger, Projection, Regroup, Tower};

/// The processor never goes past this edge, whatever its config says.
const LONGEST_EDGE: usize = 4096;
const WITH_VIDEO: &str = "smolvlm";
const BOUNDARY: &str = "<fake_token_around_image>";

pub const SMOLVLM: Family = Family {
    model_type: "idefics3",
    later_types: &[WITH_VIDEO],
    read_vision: Some(|checkpoint, _| vision(checkpoint)),
    layouts: &[&[
        ("model.", "model.text_model."),
        ("vision_model.", "model.vision_model."),
        ("connector.", "model.connector."),
    ]],
    checked_on: Some("HuggingFaceTB/SmolVLM-256M-Instruct"),
    ..Family::text_only("smolvlm", text::nested)
};

fn vision(checkpoint: &Checkpoint) -> Result<Vision> {
    let root = checkpoint.config.clone().with_defaults(json!({"scale_factor": 2}));
    root.require::<serde_json::Value>("vision_config")?;
    let config = root.section("vision_config")?.with_class_defaults(json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
        "image_size": 224, "patch_size": 32,
    }));
    let config = config.with_defaults(json!({"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}));
    let (side, tile) = (root.size_up_to("scale_factor", 64)?, config.size("image_size")?);
    let text_width =
        checkpoint.text_config()?.with_defaults(json!({"hidden_size": 4096})).size("hidden_size")?;
    let linear = Linear::new(
        "connector.modality_projection.proj",
        config.size("hidden_size")? * side * side,
        text_width,
        false,
    );
    let merger = Merger {
        sources: Vec::new(),
        norm: None,
        regroup: Regroup::Squares(side),
        projection: Projection::Linear(linear),
    };
    let tower = Tower::over_tiles(&config, "vision_model.", merger)?;
    let across = tile / tower.patch;
    root.check(
        across.is_multiple_of(side),
        "scale_factor",
        format_args!("it must divide the {across} patches across a tile"),
    )?;

    let defaults = json!({"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}});
    let settings = checkpoint.image_processor()?.with_defaults(defaults);
    check_tile(&settings, tile)?;
    let (processor, tokens) = (checkpoint.settings("processor_config.json")?, tower.unit_tokens());
    processor.check(
        processor.or("image_seq_len", 169)? == tokens,
        "image_seq_len",
        format_args!("a tile gives {tokens} tokens. Make them agree"),
    )?;

    let sizing = Splitting {
        longest_edge: settings.section("size")?.size("longest_edge")?,
        tile,
        split: settings.or("do_image_splitting", true)?,
    };
    let images = Processor::read(&settings, Filter::Lanczos, ([0.5; 3], [0.5; 3]), sizing, Packing::Planes)?;
    let token = root.or("image_token_id", 128257)?;
    // A video processor that does not fit the tower rules out video, not pictures.
    let video = video::read(checkpoint, tile, token).ok();
    let has_video = checkpoint.model_type()? == WITH_VIDEO;
    Ok(Vision { video: video.filter(|_| has_video), ..Vision::new(images, tower, token) })
}

fn check_tile(settings: &Section, tile: usize) -> Result<()> {
    let is_same = settings.section("max_image_size")?.size("longest_edge")? == tile;
    settings.check(
        is_same,
        "max_image_size",
        format_args!("the tower's tiles are {tile} pixels. Make them agree"),
    )
}

#[derive(Debug)]
struct Splitting {
    longest_edge: usize,
    tile: usize,
    split: bool,
}

/// Sets the longer edge, and derives the other from the aspect ratio in f64, as the reference does.
fn with_longer_edge(size: Size, edge: usize, adjust: impl Fn(usize) -> usize) -> Size {
    let aspect = size.width as f64 / size.height as f64;
    match size.width >= size.height {
        true => Size { width: edge, height: adjust((edge as f64 / aspect) as usize).max(1) },
        false => Size { height: edge, width: adjust((edge as f64 * aspect) as usize).max(1) },
    }
}

impl Splitting {
    fn layout_of(&self, picture: Size) -> Layout {
        let mut scaled = with_longer_edge(picture, self.longest_edge, |edge| edge.next_multiple_of(2));
        if self.longest_edge > LONGEST_EDGE {
            scaled = with_longer_edge(scaled, LONGEST_EDGE, |edge| edge);
        }
        let whole_tiles = |edge: usize| edge.max(1).next_multiple_of(self.tile);
        let tiled = match self.split {
            true => with_longer_edge(scaled, whole_tiles(scaled.height.max(scaled.width)), whole_tiles),
            false => Size::square(self.tile),
        };
        let views =
            if tiled == Size::square(self.tile) { Views::Whole } else { Views::TilesAndOverview(self.tile) };
        Layout { resizes: vec![scaled, tiled], views }
    }

    /// Rows and columns of tiles, besides the overview.
    fn tiles(&self, layout: &Layout) -> (usize, usize) {
        if layout.views == Views::Whole {
            (0, 0)
        } else {
            (layout.resized().height / self.tile, layout.resized().width / self.tile)
        }
    }
}

impl Sizing for Splitting {
    fn layout(&self, picture: Size, _: Ties) -> Result<Layout> {
        Ok(self.layout_of(picture))
    }

    fn largest(&self) -> Layout {
        self.layout_of(Size::square(1))
    }

    fn expansion(&self, layout: &Layout, view: &dyn Fn(usize) -> String) -> String {
        let ((rows, columns), mut text) = (self.tiles(layout), String::new());
        for row in 0..rows {
            for column in 0..columns {
                let _ = write!(
                    text,
                    "{BOUNDARY}<row_{}_col_{}>{}",
                    row + 1,
                    column + 1,
                    view(row * columns + column)
                );
            }
            text += if row + 1 == rows { "\n\n" } else { "\n" };
        }
        format!("{text}{BOUNDARY}<global-img>{}{BOUNDARY}", view(rows * columns))
    }

    /// Two for each tile, a line end for each row, and three round the overview.
    fn marker_tokens(&self, layout: &Layout) -> usize {
        let (rows, columns) = self.tiles(layout);
        2 * rows * columns + rows + 3
    }
}
