//! From picture files to the numbers that a vision tower takes. All of it runs on the host.

pub mod decode;
mod patches;
pub mod resize;

use std::fmt::Debug;
use std::sync::Arc;

pub use patches::{Packing, grouped_order};
pub use resize::Filter;

use crate::checkpoint::Section;
use crate::error::{Result, refuse};
use crate::limits;
use crate::tensor::Tensor;

pub const CLIP_MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
pub const CLIP_STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn square(edge: usize) -> Self {
        Self { height: edge, width: edge }
    }

    pub fn area(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    /// Of a `[.., height, width, 3]` tensor.
    pub fn of(pixels: &Tensor) -> Self {
        let shape = pixels.shape();
        Self { height: shape[shape.len() - 3], width: shape[shape.len() - 2] }
    }
}

/// What the tower sees of a resized picture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Views {
    Whole,
    Centre(Size),
    /// Square tiles in raster order, then the whole picture at the size of one.
    TilesAndOverview(usize),
}

/// What becomes of a picture of a given size. Known from its header, before any pixel is read.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The picture is resized to each in turn.
    pub resizes: Vec<Size>,
    pub views: Views,
}

impl Layout {
    pub fn whole(size: Size) -> Self {
        Self { resizes: vec![size], views: Views::Whole }
    }

    pub fn resized(&self) -> Size {
        self.resizes[self.resizes.len() - 1]
    }

    /// How many views there are, and the size of each.
    pub fn view_sizes(&self) -> (usize, Size) {
        match self.views {
            Views::Whole => (1, self.resized()),
            Views::Centre(size) => (1, size),
            Views::TilesAndOverview(edge) => (self.resized().area() / (edge * edge) + 1, Size::square(edge)),
        }
    }
}

/// How a length that falls midway between two multiples is rounded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ties {
    ToEven,
    Up,
}

/// A family's rule for the size of a picture.
pub trait Sizing: Debug + Send + Sync {
    fn layout(&self, picture: Size, ties: Ties) -> Result<Layout>;

    /// The same rule with another cap on patches, where it has such a cap.
    fn capped(&self, _cap: usize) -> Option<Arc<dyn Sizing>> {
        None
    }

    /// The rule for a video of this many frames, where that matters.
    fn for_frames(&self, _frames: usize) -> Option<Arc<dyn Sizing>> {
        None
    }

    /// Whether it rounds to the nearest size, so that [`Ties`] matters.
    fn rounds_to_nearest(&self) -> bool {
        false
    }

    /// The layout with the most patches that any picture can get.
    fn largest(&self) -> Layout;

    /// The text that replaces a placeholder. `view` gives each view's run of placeholders.
    fn expansion(&self, _layout: &Layout, view: &dyn Fn(usize) -> String) -> String {
        view(0)
    }

    /// The tokens in [`Self::expansion`] that are not placeholders.
    fn marker_tokens(&self, _layout: &Layout) -> usize {
        0
    }
}

#[derive(Clone, Debug)]
pub struct Processor {
    pub sizing: Arc<dyn Sizing>,
    pub ties: Ties,
    pub apply_exif: bool,
    /// Whether a picture's one transparent colour becomes white.
    pub on_white: bool,
    pub filter: Filter,
    pub rescale: f64,
    pub mean: [f64; 3],
    pub std: [f64; 3],
    /// The mean and std of the processor's class, which the checkpoint may override.
    pub class_defaults: ([f64; 3], [f64; 3]),
    pub packing: Packing,
}

impl Processor {
    pub fn read(
        config: &Section,
        filter: Filter,
        class_defaults: ([f64; 3], [f64; 3]),
        sizing: impl Sizing + 'static,
        packing: Packing,
    ) -> Result<Self> {
        config.check(
            config.or("do_resize", true)?,
            "do_resize",
            "the port always resizes. Set it to true",
        )?;
        let channels = |key: &str, default: [f64; 3]| match config.get::<f64>(key) {
            Ok(Some(all)) => Ok([all; 3]),
            _ => config.or(key, default),
        };
        let (mean, std) = match config.or("do_normalize", true)? {
            true => (channels("image_mean", class_defaults.0)?, channels("image_std", class_defaults.1)?),
            false => ([0.0; 3], [1.0; 3]),
        };
        config.check(std.iter().all(|&std| std > 0.0), "image_std", "each value must be positive")?;
        let rescale =
            if config.or("do_rescale", true)? { config.or("rescale_factor", 1.0 / 255.0)? } else { 1.0 };
        config.check(rescale > 0.0, "rescale_factor", "it must be positive")?;
        let filter = Filter::read(config, filter)?;
        Ok(Self {
            sizing: Arc::new(sizing),
            ties: Ties::ToEven,
            apply_exif: true,
            on_white: config.or("do_convert_rgb", true)?,
            filter,
            rescale,
            mean,
            std,
            class_defaults,
            packing,
        })
    }

    pub fn layout(&self, picture: Size) -> Result<Layout> {
        let layout = self.sizing.layout(picture, self.ties)?;
        if let Some(Size { height, width }) =
            layout.resizes.iter().find(|size| !(1..=limits::PICTURE_PIXELS).contains(&size.area()))
        {
            refuse!(
                "it would be resized to {height}x{width}, outside 1 to {} pixels. Crop it, or lower the processor's size.",
                limits::PICTURE_PIXELS
            );
        }
        Ok(layout)
    }

    /// `[views, height, width, 3]` from `[height, width, 3]`.
    pub fn views(&self, picture: &Tensor, layout: &Layout) -> Result<Tensor> {
        let resized = layout
            .resizes
            .iter()
            .try_fold(picture.clone(), |pixels, &size| resize::resize(&pixels, size, self.filter))?;
        let whole = layout.resized();
        let crop = |top: usize, left: usize, size: Size| {
            resized.slice(0, top..top + size.height).slice(1, left..left + size.width)
        };
        let views = match layout.views {
            Views::Whole => vec![resized.clone()],
            Views::Centre(size) => {
                vec![crop((whole.height - size.height) / 2, (whole.width - size.width) / 2, size)]
            }
            Views::TilesAndOverview(edge) => {
                let corners = (0..whole.height)
                    .step_by(edge)
                    .flat_map(|top| (0..whole.width).step_by(edge).map(move |left| (top, left)));
                let overview = resize::resize(&resized, Size::square(edge), self.filter)?;
                corners.map(|(top, left)| crop(top, left, Size::square(edge))).chain([overview]).collect()
            }
        };
        let (count, size) = layout.view_sizes();
        Ok(Tensor::concat(&views).reshape(&[count, size.height, size.width, 3]))
    }

    /// Normalised f32 patches of one picture's views, or of one video's frames.
    pub fn patches(&self, views: &Tensor) -> Tensor {
        let level = |channel: usize, level: usize| {
            // Scaling the constants, not the pixels, rounds as the reference does.
            let [mean, std] =
                [self.mean, self.std].map(|values| values[channel] as f32 * self.rescale.recip() as f32);
            (level as f32 - mean) / std
        };
        self.packing
            .pack(views, &std::array::from_fn(|channel| std::array::from_fn(|value| level(channel, value))))
    }
}
