"""The error that an honest implementation may add to each element of one operation's results."""

import math
from dataclasses import dataclass

import numpy as np

from ..link import Array
from ..program import kinds
from ..program.ir import Operation, is_float, roundoff, widened
from .xla import Xla

F32 = roundoff(np.dtype(np.float32))
_MIXES_AN_AXIS = {
    "fft",
    "cholesky",
    "triangular_solve",
    "batch_norm_training",
    "batch_norm_grad",
    "batch_norm_inference",
}


@dataclass(frozen=True)
class Allowances:
    """The contract's numbers. `src/judge/contract.rs` explains them."""

    rounding: float
    summation: float
    elementary: float
    elementary_half: float
    disturbance: float
    disturbed_runs: int
    most_near_ties: float


def terms_of_product(operation: Operation) -> int:
    left, right, result = (value.type for value in (*operation.operands[:2], operation.results[0]))
    if operation.short_name == "dot_general":
        axes = operation.integers("dot_dimension_numbers", "lhs_contracting_dimensions")
        return math.prod(left.dims[axis] for axis in axes)
    if operation.short_name == "convolution":
        kernel = operation.attributes["dimension_numbers"].partition("]x[")[2].partition("]")[0].split(", ")
        return right.size // max(1, right.dims[kernel.index("o")])
    return left.dims[-1] if result.size else 0


def _terms_of_reduction(operation: Operation) -> int:
    window = operation.integers("window_dimensions")
    return math.prod(window) if window else operation.operands[0].type.size // max(1, operation.results[0].type.size)


def size_of_sums(xla: Xla, operation: Operation, inputs: list[Array], truths: list[Array]) -> list[Array]:
    """A plain loop's error in unit roundoffs: the root of the count of terms, times the partial sums' size.

    That size is the result's where the terms have one sign, and the root of their squares where they cancel.
    """
    if operation.short_name == "select_and_scatter" or any(array.dtype.kind == "c" for array in inputs):
        count = terms_of_product(operation) if kinds.is_product(operation) else _terms_of_reduction(operation)
        return [math.sqrt(count) * np.maximum(np.abs(truth), _typical(truth)) for truth in truths]
    squares = xla.in_f64(operation, [np.square(widened(array)) if is_float(array.dtype) else array for array in inputs])
    if kinds.is_product(operation):
        counts = [np.array(terms_of_product(operation))]
    elif operation.short_name == "scatter":
        counts = xla.in_f64(operation, [np.ones(array.shape) if is_float(array.dtype) else array for array in inputs])
    else:
        counts = [np.array(_terms_of_reduction(operation))] * len(truths)
    return [
        np.sqrt(count) * np.maximum(np.abs(truth), np.sqrt(np.abs(square)))
        for count, truth, square in zip(counts, truths, squares, strict=True)
    ]


def _typical(truth: Array) -> float:
    finite = np.abs(truth[np.isfinite(truth)])
    return float(np.sqrt(np.mean(np.square(finite)))) if finite.size else 0.0


def plain_loop(operation: Operation, inputs: list[Array]) -> Array | None:
    """An f32 `reduce` added up in order. Equal terms round the same way each time, which is more than chance."""
    if operation.short_name != "reduce" or not kinds.is_sum(operation) or len(inputs) != 2:
        return None
    axes, terms = operation.integers("dimensions"), inputs[0]
    if terms.dtype != np.float32 or not terms.size:
        return None
    rows = np.moveaxis(terms, sorted(axes), range(-len(axes), 0)).reshape(*operation.results[0].type.dims, -1)
    return np.cumsum(rows, axis=-1)[..., -1] + inputs[1]


def allowance(
    xla: Xla, limits: Allowances, operation: Operation, inputs: list[Array], truths: list[Array]
) -> list[Array]:
    """For an operation that is not exact, besides its last rounding. `truths` are its results in f64."""
    units = [value.type.roundoff for value in operation.results]
    if kinds.rounds_once(operation):
        return [np.zeros(truth.shape) for truth in truths]
    if kinds.is_sum(operation):
        # A reducer names the type that it adds in. A product does not, and is held to f32.
        adds_in = [min(unit, F32) for unit in units] if kinds.is_product(operation) else units
        sizes = size_of_sums(xla, operation, inputs, truths)
        return [limits.summation * unit * size for unit, size in zip(adds_in, sizes, strict=True)]
    stated = [max(limits.elementary * min(unit, F32), limits.elementary_half * unit) for unit in units]
    return [share * _size(operation, inputs, truth) for share, truth in zip(stated, truths, strict=True)]


def _size(operation: Operation, inputs: list[Array], truth: Array) -> Array:
    """What a function's stated error is relative to."""
    size = np.abs(truth)
    if operation.short_name in kinds.PERIODIC:
        # Near a zero of the function, the error of taking off whole turns remains.
        slope = 1 + size**2 if operation.short_name == "tan" else 1
        return np.maximum(size, slope * np.minimum(np.abs(widened(inputs[0])), 1))
    if kinds.is_reduction(operation):
        return size * max(1.0, math.sqrt(_terms_of_reduction(operation)) / 8)
    return np.maximum(size, _typical(truth)) if operation.short_name in _MIXES_AN_AXIS else size
