//! A learned square table of positions, resized bilinearly to each picture's grid.

use crate::checkpoint::Section;
use crate::error::Result;
use crate::ports::iree::blocks::Builder;
use crate::ports::iree::forward::{PatchEmbedding, TowerBlock, TowerSizes};
use crate::ports::iree::hlo::Value;
use crate::ports::iree::media::grouped_order;
use crate::ports::iree::vision::Tower;
use crate::ports::iree::vision::plan::Plan;
use crate::tensor::{DType, Tensor};

/// A patch lies between this many entries of the table.
const CORNERS: usize = 4;

/// What lines up when the table is laid over a picture.
#[derive(Clone, Copy, Debug)]
pub enum Alignment {
    /// The centres of the first and last patch with those of the first and last entry.
    Corners,
    /// The picture's edges with the table's.
    Edges,
}

#[derive(Clone, Debug)]
pub struct PositionedEmbedding {
    entries: usize,
    pub alignment: Alignment,
}

/// A row or a column of the table, and its share in a patch.
#[derive(Clone, Copy)]
struct Neighbour {
    line: usize,
    share: f32,
}

impl PositionedEmbedding {
    pub(super) fn read(config: &Section) -> Result<Self> {
        Ok(Self { entries: config.size("num_position_embeddings")?, alignment: Alignment::Corners })
    }

    /// The lines on each side of patch `at` of `count`, along one axis. In f32, as the model was trained.
    fn neighbours(&self, at: usize, count: usize) -> [Neighbour; 2] {
        let side = self.entries.isqrt();
        let last = (side - 1) as f32;
        let place = match self.alignment {
            Alignment::Corners => at as f32 * last / (count - 1).max(1) as f32,
            Alignment::Edges => ((at as f32 + 0.5) * side as f32 / count as f32 - 0.5).clamp(0.0, last),
        };
        let (line, beyond) = (place as usize, place.fract());
        [Neighbour { line, share: 1.0 - beyond }, Neighbour { line: (line + 1).min(side - 1), share: beyond }]
    }
}

impl TowerBlock for PositionedEmbedding {
    fn title(&self) -> &'static str {
        PatchEmbedding.title()
    }

    fn graph<'g>(&self, tower: &Tower, b: Builder<'g>, sizes: TowerSizes) -> Value<'g> {
        let embedded = PatchEmbedding.graph(tower, b, sizes);
        let (rows, width) = (embedded.dim(0), embedded.width());
        let table = b.weight("visual.pos_embed.weight", &[self.entries, width]);
        let entries = b.indexes("entries", &[rows, CORNERS]);
        let shares = b.input_of(DType::F32, "shares", &[rows, CORNERS]);
        let corner = |at: usize| {
            table.rows(entries.slice(1, at..at + 1).reshape(&[rows])).wide() * shares.slice(1, at..at + 1)
        };
        embedded + (1..CORNERS).map(corner).fold(corner(0), |sum, term| sum + term).to(b.dtype)
    }

    fn host_inputs(&self, tower: &Tower, plan: &Plan) -> Vec<(&'static str, Tensor)> {
        let (side, merge) = (self.entries.isqrt(), tower.unit_rows().isqrt());
        let (mut entries, mut shares) = (Vec::new(), Vec::new());
        for grid in plan.grids.iter().flat_map(|grid| std::iter::repeat_n(grid, grid.frames)) {
            for (y, x) in grouped_order(grid.height, grid.width, merge) {
                for row in self.neighbours(y, grid.height) {
                    for column in self.neighbours(x, grid.width) {
                        entries.push(row.line * side + column.line);
                        shares.push(row.share * column.share);
                    }
                }
            }
        }
        let shape = [plan.rows(), CORNERS];
        let mut inputs = PatchEmbedding.host_inputs(tower, plan);
        inputs.push(("entries", Tensor::indexes(&shape, entries).pad_rows(plan.bucket_rows())));
        inputs.push(("shares", Tensor::new(&shape, shares).pad_rows(plan.bucket_rows())));
        inputs
    }
}
