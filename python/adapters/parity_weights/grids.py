"""Finds the grid that a dequantised tensor lies on, from its own values alone."""

import math
from itertools import product

import numpy as np

from .formats import Array, Fp8, Grid, Rounding, narrowest_float

BLOCKS = (256, 128, 64, 32, 16)
SAMPLED_BLOCKS = 24
LONGEST_SAMPLE = 1 << 16
MOST_STEPS = 255
LONGEST_CODEBOOK = 16
# How far a value may lie from its grid point, in steps. A 16-bit copy of a 4-bit grid needs this much.
SLACK = 0.08
FP8_PEAK = 448.0


def _even_steps(block: Array) -> int | None:
    """How many even steps span the block, if its values lie on such a grid."""
    levels = np.unique(block).astype(np.float64)
    if len(levels) < 3:
        return None
    span = levels[-1] - levels[0]
    # The two nearest values are usually one step apart, and rounding blurs the count by a few.
    about = span / np.diff(levels).min()
    if not about <= MOST_STEPS + 8:
        return None
    for steps in range(round(about), max(1, math.floor(about * 0.9) - 1), -1):
        places = (levels - levels[0]) / span * steps
        if np.abs(places - places.round()).max() < SLACK:
            return steps
    return None


def _steps_of_a_grid(blocks: list[Array]) -> int | None:
    even = [steps for steps in map(_even_steps, blocks) if steps]
    return max(even) if 2 * len(even) > len(blocks) else None


def _steps_of_a_codebook(blocks: list[Array]) -> int | None:
    """A codebook, such as NF4's, shows only in how few values a block has."""
    distinct = max(len(np.unique(block)) for block in blocks)
    return distinct - 1 if 2 < distinct <= min(LONGEST_CODEBOOK, blocks[0].size // 2) else None


def _is_fp8(block: Array) -> bool:
    """Whether three bits of mantissa hold the block, once its peak is scaled to FP8's largest number."""
    peak = np.abs(block).max()
    fraction = np.frexp(block.astype(np.float64) * FP8_PEAK / peak)[0] * 16 if peak else np.full(1, 0.5)
    return bool(np.abs(fraction - fraction.round()).max() < SLACK)


def _sample(matrix: Array, block: int) -> list[Array]:
    if block == matrix.size:
        return [matrix.reshape(-1)[:: matrix.size // LONGEST_SAMPLE + 1]]
    rows = np.linspace(0, len(matrix) - 1, SAMPLED_BLOCKS).astype(int)
    starts = np.arange(SAMPLED_BLOCKS) % (matrix.shape[1] // block) * block
    return [matrix[row, start : start + block] for row, start in zip(rows, starts, strict=True)]


def rounding_of(values: Array) -> tuple[str, Rounding]:
    """A label and the rounding. Values that lie on no grid are held to their float type."""
    floating = narrowest_float(values)
    if values.ndim < 2 or values.size == 0 or not np.isfinite(values).all():
        return floating.dtype, floating
    rows = values.reshape(-1, values.shape[-1])
    if _is_fp8(rows[np.abs(rows).max(axis=1).argmax()]) and len(np.unique(rows[0])) > 16:
        return "dequantised FP8", Fp8(3)
    for count_steps, down_columns in product((_steps_of_a_grid, _steps_of_a_codebook), (False, True)):
        matrix = rows.T if down_columns else rows
        width = matrix.shape[1]
        for block in (matrix.size, width, *(size for size in BLOCKS if size < width)):
            steps = count_steps(_sample(matrix, block)) if block >= BLOCKS[-1] else None
            if steps:
                return f"dequantised {steps.bit_length()}-bit values", Grid(steps, True, block, down_columns)
    return floating.dtype, floating
