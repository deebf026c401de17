//! Context floors: the most tokens that one picture can become. Reads config files only.

use serde::Serialize;
use serde_json::json;

use super::SpecOptions;
use super::families::{Family, llava};
use super::media::{Size, decode};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, refuse};
use crate::plan::request::Picture;

#[derive(Serialize)]
pub struct Floor {
    pub floor: usize,
    pub model_type: String,
    pub note: Option<&'static str>,
    pub images: Vec<PictureTokens>,
}

#[derive(Serialize)]
pub struct PictureTokens {
    pub file: String,
    pub tokens: usize,
}

impl Floor {
    pub fn of(checkpoint: &Checkpoint, options: SpecOptions, pictures: &[Picture]) -> Result<Self> {
        let (model_type, mut note) = (checkpoint.model_type()?, None);
        let stated: Option<usize> = checkpoint.config.get("mm_tokens_per_image")?;
        let (floor, count): (usize, Box<dyn Fn(Size) -> Result<usize>>) = match model_type.as_str() {
            "molmo2" => {
                let crops = Molmo2::read(checkpoint)?;
                (crops.floor(), Box::new(move |size| Ok(crops.tokens(crops.tiling_for(size)))))
            }
            "llava" | "llava_next" => {
                note = (model_type == "llava_next")
                    .then_some("this is for one tile; anyres splits a picture into several, and needs more");
                let tokens =
                    stated.map_or_else(|| llava::tower(checkpoint).map(|tower| tower.unit_tokens()), Ok)?;
                (tokens, Box::new(move |_| Ok(tokens)))
            }
            _ => {
                let Some(vision) = Family::of(checkpoint)?.vision(checkpoint, options)? else {
                    refuse!(
                        "{} is a text-only model ({model_type}), so it has no image floor.",
                        checkpoint.label
                    );
                };
                (
                    vision.expanded_tokens(&vision.images.sizing.largest()),
                    Box::new(move |size| Ok(vision.expanded_tokens(&vision.images.layout(size)?))),
                )
            }
        };
        let measure = |picture: &Picture| {
            let tokens =
                count(decode::header(picture, true)?.size).map_err(|error| error.about(&picture.name))?;
            Ok(PictureTokens { file: picture.name.clone(), tokens })
        };
        Ok(Self { floor, model_type, note, images: pictures.iter().map(measure).collect::<Result<_>>()? })
    }
}

/// Molmo2 has no port. It cuts a picture into overlapping crops, pools them, and adds an overview.
#[derive(Clone, Copy)]
struct Molmo2 {
    patch: usize,
    crop_patches: usize,
    /// The patches that neighbouring crops share.
    overlap: usize,
    pooling: [usize; 2],
    max_crops: usize,
    /// Whether a token closes each pooled row of the crops, and of the overview.
    row_ends: [bool; 2],
}

impl Molmo2 {
    fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let defaults = json!({"patch_size": 14, "size": {"height": 378}, "max_crops": 8});
        let (images, processor) = (
            checkpoint.image_processor()?.with_defaults(defaults),
            checkpoint.settings("processor_config.json")?,
        );
        let patch = images.size("patch_size")?;
        let crop_patches = images.section("size")?.size_up_to("height", 8192)? / patch;
        let overlap = images.or("overlap_margins", [4_u16, 4])?.map(usize::from).iter().sum();
        images.check(
            overlap < crop_patches,
            "overlap_margins",
            format_args!("a crop has only {crop_patches} patches across"),
        )?;
        let pooling = images.or("pooling_size", [2, 2])?;
        images.check(!pooling.contains(&0), "pooling_size", "it must be positive")?;
        let crop_row_ends = processor.or("image_use_col_tokens", true)?;
        let row_ends = [crop_row_ends, processor.or("use_single_crop_col_tokens", crop_row_ends)?];
        Ok(Self {
            patch,
            crop_patches,
            overlap,
            pooling,
            max_crops: images.size_up_to("max_crops", 1024)?,
            row_ends,
        })
    }

    /// Rows and columns of crops, the smallest first.
    fn tilings(self) -> Vec<(usize, usize)> {
        let mut tilings: Vec<_> = (1..=self.max_crops)
            .flat_map(|rows| (1..=self.max_crops / rows).map(move |columns| (rows, columns)))
            .collect();
        tilings.sort_by_key(|&(rows, columns)| (rows * columns, rows));
        tilings
    }

    /// The tiling that enlarges the picture least or, if all shrink it, shrinks it least.
    fn tiling_for(self, picture: Size) -> (usize, usize) {
        let (stride, margin) =
            ((self.crop_patches - self.overlap) * self.patch, (self.overlap * self.patch) as f32);
        let scale = |&(rows, columns): &(usize, usize)| {
            ((rows * stride) as f32 / (picture.height as f32 - margin))
                .min((columns * stride) as f32 / (picture.width as f32 - margin))
        };
        let tilings = self.tilings();
        let enlarging =
            tilings.iter().filter(|tiling| scale(tiling) >= 1.0).min_by(|a, b| scale(a).total_cmp(&scale(b)));
        *enlarging.or_else(|| tilings.iter().min_by(|a, b| scale(b).total_cmp(&scale(a)))).unwrap_or(&(1, 1))
    }

    fn tokens(self, tiling: (usize, usize)) -> usize {
        let view = |(rows, columns): (usize, usize), row_ends: bool| {
            let pooled = |crops: usize, pooling| {
                (crops * (self.crop_patches - self.overlap) + self.overlap).div_ceil(pooling)
            };
            // A start and an end marker go round each view.
            pooled(rows, self.pooling[0]) * (pooled(columns, self.pooling[1]) + usize::from(row_ends)) + 2
        };
        view(tiling, self.row_ends[0]) + view((1, 1), self.row_ends[1])
    }

    fn floor(self) -> usize {
        self.tilings().into_iter().map(|tiling| self.tokens(tiling)).max().unwrap_or(0)
    }
}
