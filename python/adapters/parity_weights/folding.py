"""A converter may multiply a weight by the config's multipliers, so that its runtime need not."""

from itertools import combinations
from typing import Any

import numpy as np

from .config import is_number
from .formats import Array, Decoded, Float

# How near a run of rows must come to a product of multipliers. What is left, the judge measures.
NEAR_FLOAT, NEAR_QUANTISED = 0.005, 0.03
# A fused matrix has a factor for each of its parts. More runs than this are damage.
MOST_RUNS = 8


def factors_in(config: dict[str, Any]) -> Array:
    """Each multiplier, each product of two, and 1. Empty if the config has none."""
    values = [value if isinstance(value, list) else [value] for key, value in config.items() if "multiplier" in key]
    numbers = [float(one) for listed in values for one in listed if is_number(one) and one not in (0, 1)]
    products = [first * second for first, second in combinations(numbers, 2)]
    return np.unique([1.0, *numbers, *products] if numbers else [])


def folded_factors(original: Array, decoded: Decoded, factors: Array) -> Array | None:
    """One for each row, if the file's rows are the checkpoint's times such factors."""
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
    found = np.ones((len(own), 1))
    for start, run in zip(starts, np.split(ratios, starts[1:]), strict=True):
        gaps = np.abs(np.median(run) / factors - 1)
        # A tensor that may be as it was is taken so.
        is_unchanged = abs(np.median(run) - 1) <= near
        if gaps.min() > near:
            return None
        found[rows[start] if start else 0 :] = 1 if is_unchanged else factors[gaps.argmin()]
    return found if (found != 1).any() else None
