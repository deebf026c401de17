"""The ways to quantise that follow from the weights alone, so that a server's error can be tested for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...engine.rounding import QUANTISERS, _in_blocks, _symmetric

Rounder = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class WeightFormat:
    title: str
    bits: int
    rounder: Rounder
    # Quantisers differ on these two.
    has_head: bool = False
    has_embeddings: bool = False


def _by_signed_peak(values: Tensor, bits: int) -> Tensor:
    """ggml gives the level that has no opposite to the value that is furthest from 0."""
    half = 2 ** (bits - 1)
    step = values.gather(-1, values.abs().argmax(-1, keepdim=True)) / -half
    return torch.where(step != 0, (values / step + 0.5).floor().clamp(max=half - 1) * step.half(), 0)


def _by_half_steps(values: Tensor) -> Tensor:
    step = values.abs().amax(-1, keepdim=True) / 7.5
    return torch.where(step > 0, (values / step).round().clamp(-8, 7) * step, 0)


def _by_range(values: Tensor, has_zero_point: bool) -> Tensor:
    low = values.amin(-1, keepdim=True)
    step = (values.amax(-1, keepdim=True) - low) / 15
    low = (low / step).round() * step if has_zero_point else low
    return torch.where(step > 0, ((values - low) / step).round().clamp(0, 15) * step + low, values)


def _blocks(block: int | None, rounder: Rounder) -> Rounder:
    return partial(_in_blocks, block=block, rounder=rounder)


def _whole(rounder: Rounder) -> Rounder:
    return lambda values: rounder(values.flatten()).reshape(values.shape)


def _fp8_tiles(values: Tensor) -> Tensor:
    bands = [[QUANTISERS["fp8"](tile) for tile in band.split(128, -1)] for band in values.split(128, -2)]
    return torch.cat([torch.cat(band, -1) for band in bands], -2)


_GROUPS = {32: "in groups of 32", 64: "in groups of 64", 128: "in groups of 128", None: "by row"}
_FOUR_BITS: dict[str, Rounder] = {
    "int4": partial(_symmetric, levels=7),
    "int4 with all 16 levels": _by_half_steps,
    "int4 with a zero point": partial(_by_range, has_zero_point=True),
    "int4 with an offset": partial(_by_range, has_zero_point=False),
}
# The first sizes the others.
FORMATS = [
    WeightFormat("Q8_0", 8, QUANTISERS["q8_0"]),
    WeightFormat("int8 by row", 8, QUANTISERS["int8_row"]),
    WeightFormat("int8 in groups of 128", 8, QUANTISERS["int8_128"]),
    WeightFormat("int8 by tensor", 8, _whole(QUANTISERS["int8_row"])),
    WeightFormat("FP8 by tensor", 8, QUANTISERS["fp8"]),
    WeightFormat("FP8 by row", 8, QUANTISERS["fp8_row"]),
    WeightFormat("FP8 in tiles of 128", 8, _fp8_tiles),
    WeightFormat("FP8 with no scale", 8, lambda values: values.to(torch.float8_e4m3fn).float()),
    *(WeightFormat(f"Q{bits}_0", bits, _blocks(32, partial(_by_signed_peak, bits=bits))) for bits in (5, 4)),
    *(
        WeightFormat(f"{kind} {group}", 4, _blocks(block, rounder))
        for kind, rounder in _FOUR_BITS.items()
        for block, group in _GROUPS.items()
    ),
]
