"""The results of an exact operation that may differ all the same."""

from dataclasses import replace

import numpy as np

from ..link import Array
from ..program.ir import Operation, is_float, widened
from .xla import Xla


def left_open(operation: Operation, inputs: list[Array]) -> Array | None:
    """The elements of an integer result that StableHLO lets a compiler choose."""
    if len(operation.results) != 1 or (dtype := operation.results[0].type.dtype).kind not in "iu":
        return None
    if operation.short_name == "convert" and is_float(inputs[0].dtype):
        whole, limits = np.trunc(widened(inputs[0]).real), np.iinfo(dtype)
        return ~((whole >= limits.min) & (whole < limits.max + 1))
    return inputs[1] == 0 if operation.short_name in ("divide", "remainder") else None


def may_reorder_ties(operation: Operation) -> bool:
    """Two equal floats are the nearest of ties: one more rounding would part them. Two equal integers are not."""
    is_unstable = operation.short_name == "sort" and operation.attributes.get("is_stable") != "true"
    return is_unstable or (bool(operation.operands) and operation.operands[0].type.is_float)


def _all_equal(left: list[Array], right: list[Array]) -> bool:
    return all(np.array_equal(widened(a), widened(b), equal_nan=True) for a, b in zip(left, right, strict=True))


def differs_at_ties(
    xla: Xla, operation: Operation, inputs: list[Array], actuals: list[Array], truths: list[Array]
) -> bool:
    """Whether the results of a sort or a top-k are XLA's but for the order of equal keys."""
    is_top_k = operation.short_name == "top_k" or operation.title.endswith("@mhlo.topk")
    if not (is_top_k or operation.short_name == "sort") or _all_equal(actuals, truths):
        return False
    if is_top_k:
        values, places = actuals
        if not ((places >= 0) & (places < inputs[0].shape[-1])).all() or not np.diff(np.sort(places)).all():
            return False
        return _all_equal([values, np.take_along_axis(inputs[0], places, -1)], [truths[0], truths[0]])
    axis = (operation.integers("dimension") or [-1])[0]

    def canonical(arrays: list[Array]) -> list[Array]:
        order = np.lexsort([widened(array) for array in arrays], axis)
        return [np.take_along_axis(array, order, axis) for array in arrays]

    stable = replace(operation, attributes=operation.attributes | {"is_stable": "true"})
    return _all_equal(actuals, xla.as_written(stable, actuals)) and _all_equal(canonical(actuals), canonical(truths))
