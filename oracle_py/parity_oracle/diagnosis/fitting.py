"""Finds the number with which a hypothesis comes nearest to the port."""

import math
from collections.abc import Callable

from torch import Tensor

from ..engine.change import Change
from ..evidence.shares import NoiseMetric, dot
from .hypothesis import Fit, Hypothesis

MOST_ROUNDS = 8
# The factor by which a number is moved to see what it does.
NUDGE = 1 + 2**-6
LARGEST_FACTOR = 16
# A number is given up if moving it would remove less than this part of the squared error.
LEAST_GAIN = 0.03
# The range of a fitted number: this many standard errors, and no less than moves the stage by so many floors.
STANDARD_ERRORS = 4
FLOORS = 0.15


def fitted(fit: Fit, metric: NoiseMetric, run: Callable[[Change], Tensor], unchanged: Tensor) -> Hypothesis | None:
    """By Gauss and Newton's method. `None` if no number does better than the reference's own."""
    value, tensor = fit.reference, unchanged
    for start in fit.starts:
        other = run(fit.change(start))
        if metric.distance(other) < metric.distance(tensor):
            value, tensor = start, other

    for _ in range(MOST_ROUNDS):
        step = fit.step or value * (NUDGE - 1)
        slope = metric.between(run(fit.change(value + step)), tensor)
        error, energy = metric.between(metric.port, tensor), dot(slope, slope)
        along = dot(error, slope)
        if not (energy > 0 and math.isfinite(energy + along)):
            return None
        if along**2 < energy * dot(error, error) * (LEAST_GAIN if value == fit.reference else 1e-4):
            break
        move = along / energy * step
        for part in (1, 0.3):
            moved = max(value + part * move, 0.0 if fit.step else value / LARGEST_FACTOR)
            other = run(fit.change(moved))
            if metric.distance(other) < metric.distance(tensor):
                break
        else:
            break
        value, tensor = moved, other
    if value == fit.reference:
        return None

    error = metric.between(metric.port, tensor)
    share = metric.share(error, slope)
    # An honest port's own habits move the best number too, and more so where its error is several floors.
    habits = FLOORS * max(1.0, metric.floors(error)) * (8 if metric.is_f32 else 1) / metric.floors(slope)
    reach = step * (max(STANDARD_ERRORS * share.standard_error, habits) + min(abs(share.value), habits))
    return (
        fit.within(value, max(0.0, value - reach) if value > 0 else value - reach, value + reach)
        if reach < abs(value - fit.reference)
        else None
    )
