//! The order in which pixels are handed to a tower.

use super::Size;
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug)]
pub enum Packing {
    /// `[views, 3, height, width]`: the tower cuts its own patches.
    Planes,
    /// One row for each patch.
    Rows {
        patch: usize,
        /// The patches of each `group` by `group` square are consecutive rows.
        group: usize,
        /// Frames in a patch. The last frame is repeated to fill one.
        frames: usize,
        /// `(frame, dy, dx, channel)` within a row, and not `(channel, frame, dy, dx)`.
        channel_last: bool,
    },
}

impl Packing {
    /// `levels` gives the normalised value of each channel's 256 levels.
    pub(super) fn pack(self, views: &Tensor, levels: &[[f32; 256]; 3]) -> Tensor {
        let (count, Size { height, width }, bytes) = (views.shape()[0], Size::of(views), views.bytes());
        let value = |view: usize, pixel: usize, channel: usize| {
            levels[channel][usize::from(bytes[(view * height * width + pixel) * 3 + channel])]
        };
        let mut values = Vec::with_capacity(views.len());
        let Self::Rows { patch, group, frames, channel_last } = self else {
            for plane in 0..count * 3 {
                values.extend((0..height * width).map(|pixel| value(plane / 3, pixel, plane % 3)));
            }
            return Tensor::new(&[count, 3, height, width], values);
        };

        let (area, row_length) = (patch * patch, 3 * frames * patch * patch);
        let within_row = |at: usize| {
            let (channel, place) =
                if channel_last { (at % 3, at / 3) } else { (at / (frames * area), at % (frames * area)) };
            (place / area, place % area / patch * width + place % patch, channel)
        };
        let row: Vec<_> = (0..row_length).map(within_row).collect();
        for first_frame in (0..count).step_by(frames) {
            for (y, x) in grouped_order(height / patch, width / patch, group) {
                let corner = (y * width + x) * patch;
                values.extend(row.iter().map(|&(frame, offset, channel)| {
                    value((first_frame + frame).min(count - 1), corner + offset, channel)
                }));
            }
        }
        Tensor::new(&[values.len() / row_length, row_length], values)
    }
}

/// The `(row, column)` of each patch, with the patches of a group together and groups in raster order.
pub fn grouped_order(height: usize, width: usize, group: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..height * width).map(move |at| {
        let (which, within, across) = (at / (group * group), at % (group * group), width / group);
        (which / across * group + within / group, which % across * group + within % group)
    })
}
