"""One tensor from both sides, in the form that the core judges."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from ..link import Array, Link
from ..program import kinds
from ..program.ir import DType, Operation, Type, is_float, roundoff, widened
from ..program.reading import Program
from ..reference import choices
from ..reference.allowance import Allowances, allowance, plain_loop
from ..reference.xla import Xla

# The core's names for the types that have limits of their own.
_CORE_NAMES = {"f8E4M3FN": "f8e4m3", "complex<f32>": "f32", "complex<f64>": "f64"}


def core_name(type: Type) -> str:
    return _CORE_NAMES.get(type.element, type.element.lower()) if type.is_float else "f32"


def _real(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def rounded(array: Array, dtype: DType) -> Array:
    return widened(array.astype(dtype))


def smallest_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def has_denormals(array: Array, dtype: DType) -> bool:
    if not is_float(dtype):
        return False
    sizes = np.abs(widened(array) if array.dtype.itemsize < 4 else array)
    return bool(np.any((sizes < smallest_normal(dtype)) & (sizes > 0)))


@dataclass(frozen=True)
class Comparison:
    actual: Array
    truth: Array
    # The size of an honest error in each element. None where there may be none.
    noise: Array | None
    # Whose limits hold.
    type: Type
    # Why it proves nothing, if so.
    void: str = ""
    # Whether it is right but for the order of equal keys.
    is_tied: bool = False
    # Whether the noise follows the size of a sum's terms, which may be far above the result's.
    may_cancel: bool = False

    @classmethod
    def exact(cls, actual: Array, truth: Array, type: Type) -> "Comparison":
        if is_float(actual.dtype) and actual.shape == truth.shape:
            actual, truth = _real(actual), _real(truth)
            if (both := np.isnan(actual) & np.isnan(truth)).any():
                actual, truth = (np.where(both, np.zeros((), array.dtype), array) for array in (actual, truth))
        return cls(actual, truth, None, type)

    @classmethod
    def within(cls, actual: Array, truth: Array, honest: list[Array], noise: Array, type: Type) -> "Comparison":
        """Where an honest result is not finite, the same value is right, and says nothing about the rest."""
        if actual.shape != truth.shape:
            return cls(actual, truth, None, type)
        if actual.dtype.kind == "c":
            noise = np.stack([noise, noise], -1)
        actual, truth = _real(actual), _real(truth)
        if not (np.isfinite(actual).all() and np.isfinite(truth).all()):
            others = [truth.astype(actual.dtype), *map(_real, honest)]
            same = [(actual == other) | (np.isnan(actual) & np.isnan(other)) for other in others]
            settled = np.any(same, axis=0) & ~(np.isfinite(actual) & np.isfinite(truth))
            largest = min(float(ml_dtypes.finfo(actual.dtype).max), float(np.finfo(np.float32).max))
            actual = np.where(settled, np.zeros((), actual.dtype), actual)
            truth = np.where(settled, 0, np.where(np.isinf(truth), np.sign(truth) * largest, truth))
            noise = np.where(settled, 0, noise)
        return cls(actual, truth, np.where(np.isfinite(noise), noise, 0), type)

    def message(self, **more: Any) -> tuple[dict[str, Any], dict[str, Array]]:
        tensors = {"actual": self.actual, "truth": self.truth} | ({} if self.noise is None else {"noise": self.noise})
        return {"dtype": core_name(self.type), "may_cancel": self.may_cancel, **more}, tensors

    def errors(self) -> Array:
        gaps = np.abs(self.actual.astype(np.float64) - self.truth.astype(np.float64))
        return np.where(self.actual == self.truth, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))


@dataclass(frozen=True)
class Assessed:
    comparison: Comparison
    status: str
    # In floors. None where the two must be equal.
    ratio: float | None

    @property
    def fails(self) -> bool:
        return self.status == "fail"

    @property
    def passes(self) -> bool:
        return self.status == "pass"


def assess(link: Link, comparison: Comparison) -> Assessed:
    if comparison.void:
        return Assessed(comparison, "not_run", None)
    answer = link.ask("assess", *comparison.message()).body
    return Assessed(comparison, answer["status"], None if answer["ratio"] is None else float(answer["ratio"]))


def of_operation(
    xla: Xla, limits: Allowances, operation: Operation, inputs: list[Array], actuals: list[Array]
) -> list[Comparison]:
    """One for each result, from the operands that the device had."""
    types = [value.type for value in operation.results]
    if kinds.is_exact(operation):
        truths = xla.as_written(operation, inputs)
        if (is_open := choices.left_open(operation, inputs)) is not None:
            truths = [np.where(is_open, actuals[0], truths[0])]
        if not kinds.moves(operation) and any(has_denormals(array, array.dtype) for array in inputs):
            # XLA takes a denormal for zero, and a device that does not is right.
            sides = zip(actuals, xla.in_f64(operation, inputs), truths, strict=True)
            truths = [np.where(widened(actual) == wide, actual, truth) for actual, wide, truth in sides]
        if choices.may_reorder_ties(operation) and choices.differs_at_ties(xla, operation, inputs, actuals, truths):
            pairs = zip(actuals, types, strict=True)
            return [replace(Comparison.exact(actual, actual, type), is_tied=True) for actual, type in pairs]
        return [Comparison.exact(*sides) for sides in zip(actuals, truths, types, strict=True)]

    truths = xla.in_f64(operation, inputs)
    nearest = [truth.astype(type.dtype) for truth, type in zip(truths, types, strict=True)]
    # Nothing can do better than the exact result, rounded once.
    if all(np.array_equal(actual, best) for actual, best in zip(actuals, nearest, strict=True)):
        return [Comparison.exact(*sides) for sides in zip(actuals, nearest, types, strict=True)]
    baselines, in_order = xla.as_written(operation, inputs), plain_loop(operation, inputs)
    found = []
    allowed = allowance(xla, limits, operation, inputs, truths)
    for actual, truth, baseline, least, type in zip(actuals, truths, baselines, allowed, types, strict=True):
        if not type.is_float:
            found.append(Comparison.exact(actual, baseline, type))
            continue
        honest = [baseline] if in_order is None else [baseline, in_order]
        shown = np.fmax.reduce([np.abs(widened(each) - truth) for each in honest])
        if has_denormals(truth, type.dtype) or any(has_denormals(array, array.dtype) for array in inputs):
            # XLA flushes denormals too. That counts as noise only where it is lost beside the largest element.
            largest = np.abs(truth[np.isfinite(truth)]).max(initial=0)
            shown = np.minimum(shown, roundoff(type.dtype) * largest)
        found.append(
            Comparison.within(actual, truth, honest, np.fmax(least, np.where(np.isfinite(shown), shown, 0)), type)
        )
    return [replace(each, may_cancel=kinds.is_sum(operation)) for each in found]


def coarsest(types: list[Type]) -> Type:
    return max(types, key=lambda type: type.roundoff, default=Type((), "f32"))


def type_of(program: Program) -> Type:
    """The coarsest float type that it computes in."""
    rounding = (each for each in kinds.computing(program.body) if not kinds.is_exact(each))
    types = (value.type for each in rounding for value in each.results)
    return coarsest([type for type in types if type.is_float and type.dtype.itemsize > 1])
