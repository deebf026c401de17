//! Qwen's "smart resize": the nearest size in whole merge groups whose area is within bounds.

use crate::checkpoint::Section;
use crate::error::{Result, refuse};
use crate::limits;
use crate::ports::iree::media::{Layout, Size, Sizing, Ties};

const MAX_ASPECT_RATIO: usize = 200;

#[derive(Clone, Copy, Debug)]
pub struct SmartResize {
    /// The edge of a merge group, in pixels.
    pub factor: usize,
    pub min_pixels: usize,
    pub max_pixels: usize,
}

impl SmartResize {
    /// The older keys win over `size`, whose "edges" are areas here.
    pub(super) fn read(config: &Section, factor: usize, defaults: [usize; 2]) -> Result<Self> {
        let size = config.section("size")?;
        let area = |key, size_key, default| match (config.has(key), config.has("size")) {
            (true, _) => config.size_up_to(key, limits::PICTURE_PIXELS),
            (false, true) => size.size_up_to(size_key, limits::PICTURE_PIXELS),
            (false, false) => Ok(default),
        };
        let min_pixels = area("min_pixels", "shortest_edge", defaults[0])?;
        Ok(Self { factor, min_pixels, max_pixels: area("max_pixels", "longest_edge", defaults[1])? })
    }

    fn target(&self, picture: Size, frames: usize, ties: Ties) -> Size {
        let (factor, area) = (self.factor as f64, picture.area().saturating_mul(frames) as f64);
        let in_groups = |groups: &dyn Fn(f64) -> f64| {
            let [height, width] =
                [picture.height, picture.width].map(|edge| groups(edge as f64) as usize * self.factor);
            Size { height, width }
        };
        let round = if ties == Ties::ToEven { f64::round_ties_even } else { f64::round };
        let nearest = in_groups(&|edge| round(edge / factor));
        let nearest_area = nearest.area().saturating_mul(frames);
        if nearest_area > self.max_pixels {
            let shrink = (area / self.max_pixels as f64).sqrt();
            in_groups(&|edge| (edge / shrink / factor).floor().max(1.0))
        } else if nearest_area < self.min_pixels {
            let grow = (self.min_pixels as f64 / area).sqrt();
            in_groups(&|edge| (edge * grow / factor).ceil())
        } else {
            nearest
        }
    }

    /// The bounds are on the area of all the frames together.
    pub fn layout_of_frames(&self, picture: Size, frames: usize, ties: Ties) -> Result<Layout> {
        let Size { height, width } = picture;
        if height.max(width) > MAX_ASPECT_RATIO * height.min(width) {
            refuse!(
                "it is {height}x{width}, and Qwen's processor refuses an aspect ratio over {MAX_ASPECT_RATIO}. Crop or pad it."
            );
        }
        Ok(Layout::whole(self.target(picture, frames, ties)))
    }
}

impl Sizing for SmartResize {
    fn layout(&self, picture: Size, ties: Ties) -> Result<Layout> {
        self.layout_of_frames(picture, 1, ties)
    }

    fn rounds_to_nearest(&self) -> bool {
        true
    }

    /// The area bound is not the whole answer: it may have no shape in whole groups, and both a
    /// thin picture and an enlarged one can round past it. So each kind of extreme is tried.
    fn largest(&self) -> Layout {
        let (factor, groups) = (self.factor, self.max_pixels / self.factor.pow(2));
        let filling = (1..=groups.isqrt().max(1)).flat_map(|rows| {
            let heights = [rows * factor, rows * factor + (factor - 1) / 2, rows * factor + factor / 2];
            heights.map(|height| Size {
                height,
                width: (groups / rows * factor).clamp(1, height * MAX_ASPECT_RATIO),
            })
        });
        let thin =
            (1..=self.max_pixels.isqrt()).map(|height| Size { height, width: height * MAX_ASPECT_RATIO });
        let enlarged = (1..=self.min_pixels.isqrt() + factor).flat_map(|height| {
            let widest = (self.min_pixels / height.saturating_sub(factor).max(1) + factor)
                .min(height * MAX_ASPECT_RATIO);
            (height..=widest)
                .step_by(1 + self.min_pixels / 1_000_000)
                .map(move |width| Size { height, width })
        });
        let targets =
            filling.chain(thin).chain(enlarged).map(|picture| self.target(picture, 1, Ties::ToEven));
        Layout::whole(targets.max_by_key(|size| size.area()).unwrap_or(Size::square(factor)))
    }
}
