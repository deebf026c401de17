//! The window plan: the order in which a tower holds its patches, and which attend to which.

use super::{Geometry, Reach, Tower};
use crate::error::{Result, refuse};
use crate::limits;
use crate::ports::iree::buckets;
use crate::ports::iree::media::grouped_order;
use crate::tensor::Tensor;

/// A picture or video in patches. For a tower over tiles, each tile is a frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub frames: usize,
    pub height: usize,
    pub width: usize,
}

impl Grid {
    pub fn count(&self) -> usize {
        self.frames * self.height * self.width
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentShape {
    pub count: usize,
    pub length: usize,
}

/// What a block needs to gather its rows into segments and to put them back.
pub struct Segments {
    /// The row at each place of each padded segment.
    pub members: Tensor,
    pub lengths: Tensor,
    /// The place of each row.
    pub places: Tensor,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub grids: Vec<Grid>,
    /// Tiles or merge groups: how many there are, and their bucket.
    pub units: usize,
    pub bucket: usize,
    unit_rows: usize,
    window_rows: usize,
    /// The unit at each place in window order.
    pub window_index: Vec<usize>,
    /// The first row of each window, frame and clip, and then the end.
    pub window_bounds: Vec<usize>,
    pub frame_bounds: Vec<usize>,
    clip_bounds: Vec<usize>,
    padded: bool,
}

/// The order that undoes a permutation.
pub fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &unit)| inverse[unit] = place);
    inverse
}

impl Plan {
    /// Checks every count before it allocates.
    pub fn new(tower: &Tower, grids: &[Grid]) -> Result<Self> {
        let patches = grids.iter().try_fold(0_usize, |sum, grid| {
            sum.checked_add(grid.frames.checked_mul(grid.height)?.checked_mul(grid.width)?)
        });
        if patches.is_none_or(|patches| patches > limits::PATCHES_PER_REQUEST) {
            refuse!(
                "the request has {} patches; the limit is {}. Send fewer or smaller pictures.",
                patches.map_or("too many".to_owned(), |patches| patches.to_string()),
                limits::PATCHES_PER_REQUEST
            );
        }
        let (unit_rows, packed) = (tower.unit_rows(), matches!(tower.geometry, Geometry::Packed(_)));
        let mut plan = Self {
            grids: grids.to_vec(),
            units: 0,
            bucket: 0,
            unit_rows,
            window_rows: 0,
            window_index: Vec::new(),
            window_bounds: vec![0],
            frame_bounds: vec![0],
            clip_bounds: vec![0],
            padded: packed,
        };
        for grid in grids {
            let (height, width, window) = match &tower.geometry {
                Geometry::Tiles(_) => (1, 1, None),
                Geometry::Packed(packed) => {
                    if [grid.height, grid.width]
                        .iter()
                        .any(|&edge| edge == 0 || !edge.is_multiple_of(packed.merge))
                    {
                        refuse!(
                            "a grid of {}x{} patches is not whole merge groups of {2}x{2}. Check the processor's config.",
                            grid.height,
                            grid.width,
                            packed.merge
                        );
                    }
                    (grid.height / packed.merge, grid.width / packed.merge, packed.window)
                }
            };
            plan.window_rows = window.map_or(0, |edge| edge * edge * unit_rows);
            (0..grid.frames).for_each(|_| plan.add_frame(height, width, window.unwrap_or(height.max(width))));
            plan.clip_bounds.push(plan.rows());
        }
        plan.bucket = if packed { buckets::rows(plan.units) } else { plan.units };
        let mut sorted = plan.window_index.clone();
        sorted.sort_unstable();
        assert!(sorted.into_iter().eq(0..plan.units), "window order must hold every unit exactly once");
        Ok(plan)
    }

    /// Windows at the right and bottom edges are cut short, not filled.
    fn add_frame(&mut self, height: usize, width: usize, window: usize) {
        for top in (0..height).step_by(window) {
            for left in (0..width).step_by(window) {
                for row in top..height.min(top + window) {
                    self.window_index.extend(
                        (left..width.min(left + window)).map(|column| self.units + row * width + column),
                    );
                }
                self.window_bounds.push(self.window_index.len() * self.unit_rows);
            }
        }
        self.units += height * width;
        self.frame_bounds.push(self.rows());
    }

    pub fn rows(&self) -> usize {
        self.units * self.unit_rows
    }

    pub fn bucket_rows(&self) -> usize {
        self.bucket * self.unit_rows
    }

    /// The processor's row for each row in window order.
    pub fn row_order(&self) -> Vec<usize> {
        self.window_index.iter().flat_map(|unit| unit * self.unit_rows..(unit + 1) * self.unit_rows).collect()
    }

    /// Each row's `(frame, y, x)` in its picture, in window order. Frames count across the request.
    pub fn places(&self, merge: usize) -> Vec<(usize, usize, usize)> {
        let frames = self.grids.iter().flat_map(|grid| std::iter::repeat_n(grid, grid.frames)).enumerate();
        let places: Vec<_> = frames
            .flat_map(|(frame, grid)| {
                grouped_order(grid.height, grid.width, merge).map(move |(y, x)| (frame, y, x))
            })
            .collect();
        self.row_order().into_iter().map(|row| places[row]).collect()
    }

    fn bounds(&self, reach: Reach) -> Vec<usize> {
        match reach {
            Reach::Window => self.window_bounds.clone(),
            Reach::Frame => self.frame_bounds.clone(),
            Reach::Clip => self.clip_bounds.clone(),
            Reach::Request => vec![0, self.rows()],
        }
    }

    pub fn segment_shape(&self, reach: Reach) -> SegmentShape {
        let bounds = self.bounds(reach);
        let (count, longest) =
            (bounds.len() - 1, bounds.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0));
        match reach {
            Reach::Window => SegmentShape { count: buckets::segments(count), length: self.window_rows },
            _ if self.padded => SegmentShape {
                count: if count <= 8 { count } else { buckets::segments(count) },
                length: buckets::rows(longest / self.unit_rows) * self.unit_rows,
            },
            _ => SegmentShape { count, length: longest },
        }
    }

    pub fn segments(&self, reach: Reach) -> Segments {
        let SegmentShape { count, length } = self.segment_shape(reach);
        // An unused segment keeps a length of 1, so that its softmax is defined.
        let (mut members, mut lengths, mut places) =
            (vec![0; count * length], vec![1; count], vec![0; self.bucket_rows()]);
        for (segment, pair) in self.bounds(reach).windows(2).enumerate() {
            lengths[segment] = pair[1] - pair[0];
            for (place, row) in (segment * length..).zip(pair[0]..pair[1]) {
                (members[place], places[row]) = (row, place);
            }
        }
        let [members, lengths, places] = [members, lengths, places].map(Tensor::index_vector);
        Segments { members, lengths, places }
    }
}
