"""A converter may multiply a weight by the config's multipliers, so that its runtime need not."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from .config import is_number
from .formats import ROUNDOFFS, Array, Decoded, Float, Rounding

# How near a run of rows must come to a product of multipliers. What is left, the judge measures.
NEAR_FLOAT, NEAR_QUANTISED = 0.005, 0.03
# A fused matrix has a factor for each of its parts. More runs than this are damage.
MOST_RUNS = 8


@dataclass(frozen=True)
class Folded:
    """Each has a number for each row."""

    factors: Array
    # A converter that works in 16 bits rounds the factor too. This is the rounded one over the exact one.
    gains: Array


def multipliers_in(config: dict[str, Any]) -> list[float]:
    values = [value if isinstance(value, list) else [value] for key, value in config.items() if "multiplier" in key]
    return [float(one) for listed in values for one in listed if is_number(one) and one not in (0, 1)]


def _rounded(values: Array, rounding: Rounding) -> Array:
    if not isinstance(rounding, Float):
        return values
    (fraction, exponent), step = np.frexp(values), ROUNDOFFS[rounding.dtype]
    return np.asarray(np.ldexp(np.round(fraction / step) * step, exponent))


def _candidates(multipliers: list[float], rounding: Rounding) -> tuple[Array, Array]:
    """Each multiplier and each product of two: as the config has it, and as the converter may have used it."""
    first, second = np.array(list(combinations([1.0, *multipliers], 2))).T
    exact, of_rounded = first * second, _rounded(first, rounding) * _rounded(second, rounding)
    return np.tile(exact, 3), np.concatenate([exact, _rounded(exact, rounding), _rounded(of_rounded, rounding)])


def find_folding(original: Array, decoded: Decoded, multipliers: list[float]) -> Folded | None:
    """`None` unless the file's rows are the checkpoint's times such factors."""
    own, held = (values.astype(np.float64) for values in (original, decoded.values))
    overlap, energy = (own * held).sum(1), np.square(own).sum(1)
    if not np.isfinite(overlap).all() or not energy.any():
        return None
    near = NEAR_FLOAT if isinstance(decoded.rounding, Float) else NEAR_QUANTISED
    rows = np.flatnonzero(energy)
    ratios = overlap[rows] / energy[rows]
    starts = [0, *np.flatnonzero(np.abs(np.diff(ratios)) > 4 * near * np.abs(ratios[1:])) + 1]
    if len(starts) > MOST_RUNS:
        return None
    exact, used = _candidates(multipliers, decoded.rounding)
    factors, gains = np.ones(len(own)), np.ones(len(own))
    for start, run in zip(starts, np.split(ratios, starts[1:]), strict=True):
        ratio, rest = np.median(run), slice(rows[start] if start else 0, None)
        gaps = np.abs(ratio / used - 1)
        # A tensor that may be as it was is taken so.
        if abs(ratio - 1) <= near:
            factors[rest], gains[rest] = 1, 1
        elif gaps.min() <= near:
            factors[rest], gains[rest] = exact[gaps.argmin()], (used / exact)[gaps.argmin()]
        else:
            return None
    return Folded(factors, gains) if (factors != 1).any() else None
