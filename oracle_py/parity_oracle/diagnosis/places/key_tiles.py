"""A kernel works on its keys in tiles or splits, and may join their partial results with the wrong weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...engine.change import Change
from ..context import StageContext
from ..hypotheses.attention import with_argument
from .labels import Grids
from .sites import Edit, Kind, Site, Size, edited

SIZES = (16, 32, 64, 128, 256, 512)
# The mask then has a number for each head, query and key.
MOST_SCORES = 1 << 25


def _weighed(context: StageContext, path: str, size: Size, tile: int, edit: Edit) -> Change:
    def mask(reference: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        # The edit is of the logarithms, which start at 0.
        added = edited(torch.zeros(batch, queries, size[1]), edit, size).unflatten(2, (heads, -1)).transpose(1, 2)
        added = added.repeat_interleave(tile, 3)[..., :keys].to(query.dtype)
        return added if reference is None else reference[..., :keys] + added

    return with_argument(context, [path], "attention_mask", mask)


def key_tiles(context: StageContext, grids: Grids) -> Iterator[Site]:
    """For each attention, the sizes of tile whose weights its output has channels enough to tell."""
    for path, call in context.attentions.items():
        if any(tensor.ndim != 4 for tensor in call.args[1:4]):
            continue
        (batch, heads, queries, _), (keys, head) = call.args[1].shape, call.args[3].shape[2:]
        for tile in SIZES if batch * heads * queries * keys <= MOST_SCORES else ():
            if 1 < (tiles := -(-keys // tile)) <= head // 2:
                size = grids.of(batch, queries), heads * tiles
                title = f"each tile of {tile} keys, or of a multiple of that, in {context.spelt([path])}"
                yield Site(Kind.TILES, path, title, *size, partial(_weighed, context, path, size, tile))
