//! The vision tower that every family configures: patch embedding, blocks, and a merger.

mod graphs;
pub mod plan;

use super::blocks::{Activation, Frequencies, Linear, Mlp, Norm, NormKind, Rope};
use crate::checkpoint::Section;
use crate::error::Result;
use crate::limits;

/// Which patches attend to each other in a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reach {
    Window,
    /// One picture, tile or video frame.
    Frame,
    /// All the frames of a video.
    Clip,
    Request,
}

#[derive(Clone, Debug)]
pub enum Qkv {
    Fused(Linear),
    Separate([Linear; 3]),
}

#[derive(Clone, Debug)]
pub struct Block {
    pub norm1: Norm,
    pub qkv: Qkv,
    pub heads: usize,
    pub scale: f64,
    pub projection: Linear,
    pub norm2: Norm,
    pub mlp: Mlp,
}

#[derive(Clone, Debug)]
pub struct ClassToken {
    pub name: String,
    pub first: bool,
}

/// A tower that takes square tiles of one size, with a learned embedding for each position.
#[derive(Clone, Debug)]
pub struct Tiles {
    pub edge: usize,
    pub positions: String,
    pub class_token: Option<ClassToken>,
    pub norm: Option<Norm>,
}

/// A tower that takes the patches of pictures of any size, packed into one sequence.
#[derive(Clone, Debug)]
pub struct Packed {
    /// The edge of a merge group, in patches.
    pub merge: usize,
    /// The edge of a window, in merge groups.
    pub window: Option<usize>,
    pub rope: Rope,
}

#[derive(Clone, Debug)]
pub enum Geometry {
    Tiles(Tiles),
    Packed(Packed),
}

/// How the tower's rows become the decoder's tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Regroup {
    Keep,
    /// Drops each tile's first row.
    DropFirst,
    /// Joins each merge group's rows.
    Groups,
    /// Joins each square of this many patches a side (pixel shuffle).
    Squares(usize),
}

#[derive(Clone, Debug)]
pub enum Projection {
    Linear(Linear),
    Mlp(Mlp),
}

#[derive(Clone, Debug)]
pub struct Merger {
    /// The hidden states that it joins: 0 is the embedding, N the Nth block's output. Empty for
    /// the tower's final output.
    pub sources: Vec<usize>,
    pub norm: Option<Norm>,
    pub regroup: Regroup,
    pub projection: Projection,
}

#[derive(Clone, Debug)]
pub struct Tower {
    pub patch: usize,
    pub patch_embedding: Linear,
    pub geometry: Geometry,
    /// Block N's weights are under this, then `N.`.
    pub block_prefix: String,
    pub block: Block,
    /// One for each block.
    pub reaches: Vec<Reach>,
    pub norm: Option<Norm>,
    pub merger: Merger,
}

impl Tower {
    pub fn width(&self) -> usize {
        self.patch_embedding.outputs()
    }

    pub fn output_width(&self) -> usize {
        match &self.merger.projection {
            Projection::Linear(linear) => linear.outputs(),
            Projection::Mlp(mlp) => mlp.down.outputs(),
        }
    }

    pub fn has_windows(&self) -> bool {
        matches!(self.geometry, Geometry::Packed(Packed { window: Some(_), .. }))
    }

    /// The rows of one tile, or of one merge group: the tower's rows come in units of this.
    pub fn unit_rows(&self) -> usize {
        match &self.geometry {
            Geometry::Tiles(tiles) => {
                (tiles.edge / self.patch).pow(2) + usize::from(tiles.class_token.is_some())
            }
            Geometry::Packed(packed) => packed.merge.pow(2),
        }
    }

    /// The decoder's tokens for each unit.
    pub fn unit_tokens(&self) -> usize {
        match self.merger.regroup {
            Regroup::Keep => self.unit_rows(),
            Regroup::DropFirst => self.unit_rows() - 1,
            Regroup::Groups => 1,
            Regroup::Squares(side) => self.unit_rows() / (side * side),
        }
    }

    /// A CLIP or SigLIP tower over tiles, with its weights under `prefix`.
    pub fn over_tiles(config: &Section, prefix: &str, merger: Merger) -> Result<Self> {
        let (width, patch, edge) = (
            config.size("hidden_size")?,
            config.size_up_to("patch_size", 1024)?,
            config.size_up_to("image_size", 8192)?,
        );
        config.check(
            patch <= edge,
            "patch_size",
            format_args!("it cannot be above the image size, {edge}"),
        )?;
        config.check(
            config.or("num_channels", 3)? == 3,
            "num_channels",
            "the port takes RGB pictures only",
        )?;
        let name = format!("{prefix}embeddings.patch_embedding");
        let positions = format!("{prefix}embeddings.position_embedding.weight");
        Ok(Self {
            patch,
            patch_embedding: Linear { name, shape: vec![width, 3, patch, patch], bias: true },
            geometry: Geometry::Tiles(Tiles { edge, positions, class_token: None, norm: None }),
            block_prefix: format!("{prefix}encoder.layers."),
            block: Block::encoder_layer(config)?,
            reaches: vec![Reach::Frame; config.size_up_to("num_hidden_layers", limits::LAYERS)?],
            norm: Some(Norm::new(
                format!("{prefix}post_layernorm"),
                NormKind::Layer,
                config.positive("layer_norm_eps")?,
            )),
            merger,
        })
    }
}

/// The number of heads under `key`, which must divide `width`.
pub fn head_count(config: &Section, key: &str, width: usize) -> Result<usize> {
    let heads = config.size(key)?;
    config.check(width.is_multiple_of(heads), key, format_args!("it must divide the width, {width}"))?;
    Ok(heads)
}

impl Block {
    /// The encoder layer that CLIP, SigLIP and SigLIP2 share.
    pub fn encoder_layer(config: &Section) -> Result<Self> {
        let (width, epsilon) = (config.size("hidden_size")?, config.positive("layer_norm_eps")?);
        let heads = head_count(config, "num_attention_heads", width)?;
        let linear = |name| Linear::new(format!("self_attn.{name}_proj"), width, width, true);
        let sizes = [width, config.size("intermediate_size")?, width];
        Ok(Self {
            norm1: Norm::new("layer_norm1", NormKind::Layer, epsilon),
            qkv: Qkv::Separate(["q", "k", "v"].map(linear)),
            heads,
            scale: ((width / heads) as f64).powf(-0.5),
            projection: linear("out"),
            norm2: Norm::new("layer_norm2", NormKind::Layer, epsilon),
            mlp: Mlp::plain(["mlp.fc1", "mlp.fc2"], sizes, true, Activation::read(config, "hidden_act")?),
        })
    }
}

impl Packed {
    /// Without windows. Half of each head turns with a patch's row, and half with its column.
    pub fn read(config: &Section, heads_key: &str, width: usize) -> Result<Self> {
        let head = width / head_count(config, heads_key, width)?;
        config.check(
            head.is_multiple_of(4),
            heads_key,
            format_args!("2D RoPE needs a head width that 4 divides, not {head}"),
        )?;
        let settings =
            config.rope()?.with_defaults(serde_json::json!({"rope_theta": 1e4, "rope_type": "axial"}));
        let is_axial = ["axial", "default"].contains(&settings.require::<String>("rope_type")?.as_str());
        settings.check(is_axial, "rope_type", "the tower's port has axial RoPE only")?;
        let rope = Rope {
            sharing: Frequencies::Restarted,
            ..Rope::new(settings.positive("rope_theta")?, vec![head / 4; 2])
        };
        Ok(Self { merge: config.size_up_to("spatial_merge_size", 16)?, window: None, rope })
    }

    /// Reads `window_size`, and gives each block's reach from `fullatt_block_indexes`.
    pub fn read_windows(&mut self, config: &Section, patch: usize, depth: usize) -> Result<Vec<Reach>> {
        let (pixels, group) = (config.size("window_size")?, patch * self.merge);
        let fits = pixels.is_multiple_of(group) && (pixels / patch).pow(2) <= limits::PATCHES_PER_REQUEST;
        config.check(
            fits,
            "window_size",
            format_args!("it must be a multiple of the merge group's {group} pixels, up to 256 patches"),
        )?;
        self.window = Some(pixels / group);

        let key = "fullatt_block_indexes";
        let mut reaches = vec![Reach::Window; depth];
        for index in config.require::<Vec<usize>>(key)? {
            config.check(
                index < depth,
                key,
                format_args!("there are only {depth} blocks, counted from 0"),
            )?;
            config.check(
                reaches[index] == Reach::Window,
                key,
                format_args!("block {index} is listed twice"),
            )?;
            reaches[index] = Reach::Frame;
        }
        Ok(reaches)
    }
}

impl Merger {
    /// Qwen's merger: a norm, the rows of a merge group joined, and an MLP with exact GELU.
    pub fn over_groups(prefix: &str, kind: NormKind, group_width: usize, output_width: usize) -> Self {
        let names = [0, 2].map(|index| format!("{prefix}mlp.{index}"));
        let mlp = Mlp::plain(
            [&names[0], &names[1]],
            [group_width, group_width, output_width],
            true,
            Activation::Gelu,
        );
        let norm = Some(Norm::new(format!("{prefix}ln_q"), kind, 1e-6));
        Self { sources: Vec::new(), norm, regroup: Regroup::Groups, projection: Projection::Mlp(mlp) }
    }
}
