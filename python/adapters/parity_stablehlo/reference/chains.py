"""Whole runs of a program on XLA: as written, in f64, and in f64 with each operation's allowance added as noise."""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import CannotRunError
from ..link import Array
from ..program import kinds
from ..program.ir import Operation
from ..program.walk import Evaluate, Known
from .allowance import Allowances, allowance
from .xla import Xla


def all_known(arrays: Sequence[Known]) -> list[Array] | None:
    known = [array for array in arrays if array is not None]
    return known if len(known) == len(arrays) else None


def where_possible(evaluate: Callable[[Operation, list[Array]], list[Array]]) -> Evaluate:
    """Gives unknown results for an operation that cannot be evaluated, and for all that depend on it."""

    def attempt(operation: Operation, inputs: list[Known]) -> Sequence[Known]:
        known = all_known(inputs)
        try:
            return [None] * len(operation.results) if known is None else evaluate(operation, known)
        except CannotRunError:
            return [None] * len(operation.results)

    return attempt


def disturbed(xla: Xla, limits: Allowances, run: int) -> Evaluate:
    """Runs come in pairs with opposite noise, so that one of the two crosses a tie that is near."""
    generator, sign = np.random.default_rng(run // 2), -1 if run % 2 else 1

    def evaluate(operation: Operation, inputs: list[Array]) -> list[Array]:
        truths = xla.in_f64(operation, inputs)
        if kinds.is_exact(operation):
            return truths
        results = []
        for value, truth, error in zip(
            operation.results, truths, allowance(xla, limits, operation, inputs, truths), strict=True
        ):
            floor = np.maximum(error, limits.rounding * value.type.roundoff * np.abs(truth))
            noise = sign * limits.disturbance * floor * generator.uniform(-1, 1, truth.shape)
            # What its type holds exactly, such as a count, is not rounded by anyone.
            is_rounded = (truth.astype(value.type.dtype).astype(truth.dtype) != truth) & np.isfinite(noise)
            results.append(np.where(is_rounded, truth + noise, truth) if value.type.is_float else truth)
        return results

    return where_possible(evaluate)
