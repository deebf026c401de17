//! What the report's page draws of a stage. Sizes are bounded, whatever the tensor's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::assess::Assessment;
use crate::plan::{Detail, ElementPair, Expected, Heatmap, IntegerDiff, Num, Pictures, Status};
use crate::tensor::{DType, Tensor};

const HEATMAP_ROWS: usize = 24;
const HEATMAP_COLUMNS: usize = 32;
/// A passing stage is drawn from about this many of its elements; a failing one from all.
const SAMPLED_ELEMENTS: usize = 1 << 16;
const WORST_ELEMENTS: usize = 5;
const LISTED_INTEGERS: usize = 96;
const THUMBNAIL_PIXELS: usize = 320 * 240;

/// A multiple of the floor as one byte: sixteen steps to a decade, with 1 at 32.
fn level(ratio: f64) -> u8 {
    if ratio.is_finite() { (ratio.log10() * 16.0 + 32.0).clamp(0.0, 254.0) as u8 } else { u8::MAX }
}

impl Assessment {
    pub fn detail(&self, expected: &Expected) -> Detail {
        let truth = &expected.truth;
        let mut detail = Detail {
            shape: self.actual.shape().to_vec(),
            dtype: self.actual.dtype().name().into(),
            ..Detail::default()
        };
        let is_picture = |tensor: &Tensor| {
            tensor.dtype() == DType::U8
                && matches!(tensor.shape().len(), 3 | 4)
                && tensor.width() == 3
                && tensor.len() > 0
        };
        if is_picture(truth) && is_picture(&self.actual) {
            detail.pictures = Some(self.pictures(truth));
        } else if !truth.dtype().is_float() {
            detail.integers = Some(self.integer_diff(truth));
        } else if self.fits && truth.len() > 0 {
            self.draw_errors(truth, &mut detail);
        }
        detail
    }

    fn integer_diff(&self, truth: &Tensor) -> IntegerDiff {
        let shared = self.actual.len().min(truth.len());
        let first = (0..shared)
            .find(|&at| self.actual.at(at) != truth.at(at))
            .or((self.actual.len() != truth.len()).then_some(shared));
        let start = first.unwrap_or(0).saturating_sub(8);
        let listed = |tensor: &Tensor| {
            (start..tensor.len().min(start + LISTED_INTEGERS)).map(|at| Num(tensor.at(at))).collect()
        };
        IntegerDiff { start, actual: listed(&self.actual), reference: listed(truth) }
    }

    fn pictures(&self, truth: &Tensor) -> Pictures {
        let differs = self.report.status == Status::Fail;
        let gap = || {
            self.actual
                .bytes()
                .iter()
                .zip(truth.bytes())
                .map(|(a, b)| a.abs_diff(*b).saturating_mul(8))
                .collect::<Vec<u8>>()
        };
        Pictures {
            reference: thumbnails(truth),
            actual: if differs { thumbnails(&self.actual) } else { Vec::new() },
            difference: if differs && self.fits {
                thumbnails(&Tensor::new(truth.shape(), gap()))
            } else {
                Vec::new()
            },
        }
    }

    fn draw_errors(&self, truth: &Tensor, detail: &mut Detail) {
        let width = self.rows.as_ref().map_or(truth.width(), |rows| rows.width);
        let count = truth.len().div_ceil(width);
        let stride = if self.report.status == Status::Fail {
            1
        } else {
            (truth.len() / SAMPLED_ELEMENTS).clamp(1, count.div_ceil(HEATMAP_ROWS))
        };
        let (height, columns) = (count.div_ceil(stride).min(HEATMAP_ROWS), width.min(HEATMAP_COLUMNS));
        let (mut cells, mut worst) = (vec![0.0_f64; height * columns], Vec::<(f64, usize)>::new());
        detail.histogram = vec![0; 16];
        let (mut actual, mut reference) = ([0.0; 1024], [0.0; 1024]);
        // A single row can be a whole flat dump, and then it is sampled along its length.
        let skip = if self.report.status == Status::Fail {
            1
        } else {
            (width * count.div_ceil(stride) / (4 * SAMPLED_ELEMENTS)).max(1)
        };
        for (drawn, row) in (0..count).step_by(stride).enumerate() {
            let end = truth.len().min((row + 1) * width);
            for start in (row * width..end).step_by(actual.len() * skip) {
                let length = actual.len().min(end - start);
                self.actual.widen_into(start, &mut actual[..length]);
                truth.widen_into(start, &mut reference[..length]);
                for (at, (own, other)) in (start..end).zip(actual.iter().zip(&reference)) {
                    let gap = if own == other {
                        0.0
                    } else {
                        Some((own - other).abs()).filter(|gap| !gap.is_nan()).unwrap_or(f64::INFINITY)
                    };
                    // Without a floor, errors are shown against f32's rounding of 1.
                    let floor = self
                        .rows
                        .as_ref()
                        .map_or(f32::EPSILON.into(), |rows| (rows.floors[row] / width as f64).sqrt());
                    let cell = &mut cells[drawn * height / count.div_ceil(stride) * columns
                        + (at - row * width) * columns / width];
                    *cell = cell.max(gap / floor);
                    let bin = if gap.is_finite() { usize::from(level(gap / floor) / 8).min(14) } else { 15 };
                    detail.histogram[bin] += 1;
                    if worst.get(WORST_ELEMENTS - 1).is_none_or(|(least, _)| gap > *least) {
                        worst.insert(worst.partition_point(|(other, _)| *other >= gap), (gap, at));
                        worst.truncate(WORST_ELEMENTS);
                    }
                }
            }
        }
        detail.is_sampled = stride > 1 || skip > 1;
        detail.heatmap = Some(Heatmap {
            rows: height,
            columns,
            levels: STANDARD.encode(cells.into_iter().map(level).collect::<Vec<_>>()),
        });
        let element = |(_, at)| ElementPair {
            coordinates: truth.coordinates(at),
            actual: Num(self.actual.at(at)),
            reference: Num(truth.at(at)),
        };
        detail.worst = worst.into_iter().map(element).collect();
        let on_picture = self.rows.as_ref().filter(|_| self.report.id.holds.lies_on_picture());
        detail.row_levels = on_picture
            .map(|rows| STANDARD.encode((0..count).map(|row| level(rows.ratio(row))).collect::<Vec<_>>()));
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
    pixels.bytes().chunks(height * width * 3).take(64).filter_map(encode).collect()
}
