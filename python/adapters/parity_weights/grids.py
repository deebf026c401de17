"""Finds the grid that a dequantised tensor lies on, from its own values alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .formats import ROUNDOFFS, Array, Fp8, Grid, Rounding, narrowest_float

BLOCKS = (256, 128, 64, 32, 16)
# The first few blocks rule out most sizes.
FIRST_BLOCKS, SAMPLED_BLOCKS = 4, 24
LONGEST_SAMPLE, SAMPLED_LEVELS = 1 << 16, 48
STEP_COUNTS = np.arange(1, 256)[:, None]
LONGEST_CODEBOOK = 16
# How far a value may lie from its grid point, in steps, beside what its float type explains.
SLACK = 0.03
# How likely it may be that values on no grid fit one: with nothing else to go on, and with more.
CHANCE, UNLIKELY = 1e-7, 0.2
# Blocks that are this much coarser than longer ones are the true blocks, and the longer ones' grid is a common divisor.
COARSER = 1.3
FP8_PEAK, FP8_LEAST_STEP = 448.0, 2.0**-9


def _grids(block: Array, roundoff: float) -> tuple[Array, Array]:
    """For each count of steps, from zero and from the lowest value: the step, and the chance that it fits by luck.

    The chance is 1 where it does not fit.
    """
    every = np.unique(block).astype(np.float64)
    steps, chances = np.ones((2, len(STEP_COUNTS))), np.ones((2, len(STEP_COUNTS)))
    if not 3 <= len(every) <= 2 * len(STEP_COUNTS) + 1:
        return steps, chances
    levels = every[np.unique(np.linspace(0, len(every) - 1, SAMPLED_LEVELS).astype(int))]

    def blur(values: Any) -> Any:
        return roundoff * np.exp2(np.frexp(values)[1] - 1.0) * (values != 0)

    for at, (start, end) in enumerate(((0.0, np.abs(levels).max()), (levels[0], levels[-1]))):
        share, steps[at] = (levels - start) / (end - start), (end - start) / STEP_COUNTS[:, 0]
        # A value was rounded to its float type, and so were the ends that the step is worked out from.
        slack = (
            SLACK + (blur(levels) + blur(start) * np.abs(1 - share) + blur(end) * np.abs(share)) / steps[at, :, None]
        )
        places = (share * STEP_COUNTS).round()
        fits = (np.abs(share * STEP_COUNTS - places) <= slack).all(axis=1) & (np.diff(places) > 0).all(axis=1)
        chances[at, fits] = np.minimum(2 * slack[fits, 1:-1], 1).prod(axis=1)
    return steps, chances


@dataclass
class Fit:
    step: float
    grid: Grid


def _sample(matrix: Array, block: int) -> list[Array]:
    if block == matrix.size:
        # Its largest value is one end of the grid.
        ends = [matrix.min(), matrix.max()]
        return [np.append(matrix.flat[:: matrix.size // LONGEST_SAMPLE + 1], ends)]
    # Steps of 7 spread the first few over the matrix too.
    rows = np.linspace(0, len(matrix) - 1, SAMPLED_BLOCKS).astype(int)[np.arange(SAMPLED_BLOCKS) * 7 % SAMPLED_BLOCKS]
    starts = np.arange(SAMPLED_BLOCKS) % (matrix.shape[1] // block) * block
    return [matrix[row, start : start + block] for row, start in zip(rows, starts, strict=True)]


def _even_grid(blocks: list[Array], roundoff: float, like: Grid) -> Fit | None:
    """A block proves its own grid, or else most blocks agree on one count of steps."""
    if all(_grids(block, roundoff)[1].min() > UNLIKELY for block in blocks[:FIRST_BLOCKS]):
        return None
    steps, chances = np.stack([_grids(block, roundoff) for block in blocks], axis=1)
    is_common = (2 * (chances < UNLIKELY).sum(axis=0) > len(blocks)) & (chances.prod(axis=0) < CHANCE**2)
    # Few levels among many values are no chance either.
    counts = np.array([len(np.unique(block)) for block in blocks])[:, None, None]
    is_sparse = (2 * counts <= blocks[0].size) & (chances < UNLIKELY ** np.maximum(counts - 2, 1))
    holds = (chances < CHANCE) | ((chances < UNLIKELY) & is_common) | is_sparse
    widest = np.where(holds, steps, 0).max(axis=(1, 2))
    found = [(step, 2 * float(np.abs(block).max()) / step) for step, block in zip(widest, blocks, strict=True) if step]
    if 2 * len(found) <= len(blocks):
        return None
    step, count = np.median(found, axis=0)
    return Fit(step, Grid(round(count), True, like.block, like.down_columns))


def _codebook(blocks: list[Array], like: Grid) -> Grid | None:
    """A codebook, such as NF4's, shows only in how few values a block has."""
    distinct = max(len(np.unique(block)) for block in blocks)
    is_codebook = 2 < distinct <= min(LONGEST_CODEBOOK, blocks[0].size // 2)
    return Grid(distinct - 1, True, like.block, like.down_columns, is_codebook=True) if is_codebook else None


def _is_fp8(block: Array, roundoff: float) -> bool:
    """Whether three bits of mantissa hold the block, once its peak is scaled to FP8's largest number."""
    peak = np.abs(block).max()
    fraction = np.frexp(block.astype(np.float64) * FP8_PEAK / peak)[0] * 16 if peak else np.full(1, 0.5)
    return bool(np.abs(fraction - fraction.round()).max() < SLACK + 32 * roundoff) and len(np.unique(block)) > 16


def rounding_of(values: Array) -> tuple[str, Rounding]:
    """A label and the rounding. Values that lie on no grid are held to their float type."""
    floating = narrowest_float(values)
    if values.ndim < 2 or values.size == 0 or not np.isfinite(values).all():
        return floating.dtype, floating
    roundoff = ROUNDOFFS[floating.dtype]
    rows = values.reshape(-1, values.shape[-1])
    if _is_fp8(rows[np.abs(rows).max(axis=1).argmax()], roundoff):
        return "dequantised FP8", Fp8(3, float(np.abs(rows).max()) / FP8_PEAK * FP8_LEAST_STEP)
    samples = []
    for down_columns in (False, True):
        matrix = values.swapaxes(-1, -2).reshape(-1, values.shape[-2]) if down_columns else rows
        sizes = dict.fromkeys((matrix.size, matrix.shape[1], *(size for size in BLOCKS if size < matrix.shape[1])))
        samples += [(_sample(matrix, size), Grid(0, True, size, down_columns)) for size in sizes if size >= BLOCKS[-1]]
    best = None
    for fit in filter(None, (_even_grid(blocks, roundoff, like) for blocks, like in samples)):
        best = fit if best is None or fit.step > COARSER * best.step else best
    grid = best.grid if best else next(filter(None, (_codebook(*sample) for sample in samples)), None)
    return (f"dequantised values of {grid.steps + 1} levels", grid) if grid else (floating.dtype, floating)
