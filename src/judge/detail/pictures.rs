//! Stages that are pixels: small pictures of them, and their error by place.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::levels;
use crate::judge::Assessment;
use crate::plan::{Heatmap, Holds, Pictures, Role};
use crate::tensor::{DType, Tensor};

const THUMBNAIL_PIXELS: usize = 320 * 240;
const MOST_VIEWS: usize = 64;
/// A view's error is given for at most this many cells each way.
const VIEW_CELLS: usize = 32;

pub fn is_picture(tensor: &Tensor) -> bool {
    tensor.dtype() == DType::U8
        && matches!(tensor.shape().len(), 3 | 4)
        && tensor.width() == 3
        && tensor.len() > 0
}

impl Assessment {
    pub(super) fn pictures(&self, truth: &Tensor) -> Pictures {
        let mut pictures =
            Pictures { reference: thumbnails(truth), actual: Vec::new(), difference: Vec::new() };
        if self.has_failed() {
            pictures.actual = thumbnails(&self.actual);
        }
        if self.has_failed() && self.fits {
            let pairs = self.actual.bytes().iter().zip(truth.bytes());
            let gaps: Vec<u8> = pairs.map(|(own, other)| own.abs_diff(*other).saturating_mul(8)).collect();
            pictures.difference = thumbnails(&Tensor::new(truth.shape(), gaps));
        }
        pictures
    }

    /// For a model's input of the shape `[views.., 3, height, width]`: each cell's root mean square.
    pub(super) fn view_levels(&self, reference: &Tensor) -> Option<Heatmap> {
        let is_input =
            matches!(self.report.id.holds, Holds::Patches | Holds::Named { role: Role::Input, .. });
        let (true, &[_, .., 3, height, width]) = (is_input, reference.shape()) else { return None };
        let views = (reference.len() / (3 * height * width)).min(MOST_VIEWS);
        let (rows, columns) = (height.min(VIEW_CELLS), width.min(VIEW_CELLS));
        // Of a stage that passed, one line in each cell will do.
        let step = if self.has_failed() { 1 } else { height / rows };

        let (mut sums, mut counts) = (vec![0.0; views * rows * columns], vec![0.0; views * rows * columns]);
        let (mut own, mut other) = (vec![0.0; width], vec![0.0; width]);
        for plane in 0..views * 3 {
            for y in (0..height).step_by(step) {
                let start = (plane * height + y) * width;
                self.actual.widen_into(start, &mut own);
                reference.widen_into(start, &mut other);
                for x in 0..width {
                    let cell = (plane / 3 * rows + y * rows / height) * columns + x * columns / width;
                    sums[cell] += self.ratio_at(start + x, own[x], other[x]).powi(2);
                    counts[cell] += 1.0;
                }
            }
        }
        let ratios = sums.iter().zip(counts).map(|(sum, count): (&f64, f64)| (sum / count).sqrt());
        Some(Heatmap { rows, columns, levels: levels(ratios) })
    }
}

/// One small JPEG for each view, as base64.
fn thumbnails(pixels: &Tensor) -> Vec<String> {
    let shape = pixels.shape();
    let (height, width) = (shape[shape.len() - 3], shape[shape.len() - 2]);
    let step = ((pixels.len() / 3) as f64 / THUMBNAIL_PIXELS as f64).sqrt().max(1.0);
    let [small_height, small_width] =
        [height, width].map(|edge| ((edge as f64 / step) as u32).clamp(1, 4096));
    let encode = |view: &[u8]| {
        let picture = image::RgbImage::from_raw(width as u32, height as u32, view.to_vec())?;
        let small = image::imageops::thumbnail(&picture, small_width, small_height);
        let mut jpeg = mozjpeg::Compress::new(mozjpeg::ColorSpace::JCS_RGB);
        jpeg.set_fastest_defaults();
        jpeg.set_size(small_width as usize, small_height as usize);
        let mut jpeg = jpeg.start_compress(Vec::new()).ok()?;
        jpeg.write_scanlines(&small).ok()?;
        Some(STANDARD.encode(jpeg.finish().ok()?))
    };
    pixels.bytes().chunks(height * width * 3).take(MOST_VIEWS).filter_map(encode).collect()
}
