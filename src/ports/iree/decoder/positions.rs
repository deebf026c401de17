//! The position of each prompt token, and how far each may look.

use crate::ports::iree::vision::plan::Grid;
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    /// 0, 1, 2 and so on, pictures included.
    Sequential,
    /// M-RoPE: a picture's tokens take their frame, row and column.
    Spatial,
}

/// What decides whether one token comes before another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Causality {
    Index,
    Position,
}

impl Causality {
    /// How many tokens each may see. `positions` is `[axes, tokens]`.
    pub fn visible(self, positions: &Tensor) -> Vec<usize> {
        let times = positions.slice(0, 0..1).to_indexes();
        match self {
            Self::Index => (1..=times.len()).collect(),
            Self::Position => times.iter().map(|time| times.partition_point(|other| other <= time)).collect(),
        }
    }
}

impl Routing {
    /// `[axes, tokens]`. `grids` has the shape, in tokens, of each run of placeholders, and
    /// `frame_interval` the positions from one frame to the next.
    pub fn positions(self, is_feature: &[bool], grids: &[Grid], frame_interval: f32, axes: usize) -> Tensor {
        let mut places: Vec<[usize; 3]> = Vec::with_capacity(is_feature.len());
        let (mut next, mut grids) = (0, grids.iter().filter(|_| self == Self::Spatial));
        while let Some(&feature) = is_feature.get(places.len()) {
            let single = Grid { frames: 1, height: 1, width: 1 };
            let Grid { frames, height, width } =
                if feature { grids.next().copied().unwrap_or(single) } else { single };
            let first = places.len();
            places.extend((0..frames * height * width).map(|at| {
                let time = ((at / (height * width)) as f32 * frame_interval) as usize;
                [time, at / width % height, at % width].map(|offset| next + offset)
            }));
            next = places[first..].iter().flatten().max().map_or(next, |last| last + 1);
        }
        places.truncate(is_feature.len());
        Tensor::indexes(
            &[axes, places.len()],
            (0..axes).flat_map(|axis| places.iter().map(move |place| place[axis])),
        )
    }
}
