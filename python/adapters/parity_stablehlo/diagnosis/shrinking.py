"""Makes a failing case's shapes smaller while it still fails."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from ..link import Array
from ..measuring.bench import Bench, Trial
from ..measuring.results import Case
from ..program import parsing, printing
from ..program.ir import Block, Type, Value
from ..program.reading import Program

_SIZES = ("limit_indices", "slice_sizes")
_LENGTHS = (1, 4, 16, 64, 256, 1024)
# Axes of one length are tried apart from each other only where they are this few.
_AXES_TRIED_APART = 8

Axis = tuple[Value, int]


def _axes_by_length(body: Block) -> dict[int, list[Axis]]:
    blocks = [body, *(region for operation in body.everything() for region in operation.regions)]
    values = [value for block in blocks for value in block.arguments + block.results]
    values += [value for operation in body.everything() for value in operation.operands + operation.results]
    found: dict[int, list[Axis]] = {}
    for value in dict.fromkeys(values):
        for axis, length in enumerate(value.type.dims):
            found.setdefault(length, []).append((value, axis))
    return found


def _cut(case: Case, axes: set[Axis], old: int, start: int, length: int) -> Case:
    def cut(value: Value, array: Array) -> Array:
        return array[
            (
                *(slice(start, start + length) if (value, axis) in axes else slice(None) for axis in range(array.ndim)),
                ...,
            )
        ]

    def change(value: Value) -> Value:
        dims = tuple(length if (value, axis) in axes else size for axis, size in enumerate(value.type.dims))
        return Value(Type(dims, value.type.element), None if value.constant is None else cut(value, value.constant))

    body = case.program.body.mapped(change)
    for operation in body.everything():
        sizes = {
            name: re.sub(rf"\b{old}\b", str(length), text)
            for name, text in operation.attributes.items()
            if name in _SIZES
        }
        operation.attributes = operation.attributes | sizes
    return Case(Program(body), [cut(*pair) for pair in zip(case.program.body.arguments, case.inputs, strict=True)])


def is_valid(case: Case) -> bool:
    try:
        parsing.with_iree(printing.function(case.program.body))
    except ValueError:
        return False
    return True


def _linked_axes(case: Case, axes: list[Axis], length: int) -> Iterator[set[Axis]]:
    """The smallest sets of these axes that can be cut together, by MLIR's own verifier."""
    left = set(axes)
    for count in range(1, len(axes) + 1) if len(axes) <= _AXES_TRIED_APART else [len(axes)]:
        for chosen in map(set, itertools.combinations(axes, count)):
            if chosen <= left and is_valid(_cut(case, chosen, length, 0, length - 1)):
                left -= chosen
                yield chosen


def _shorter(bench: Bench, trial: Trial, axes: set[Axis], old: int, has_time: Callable[[], bool]) -> Trial | None:
    """Keeps the part around the worst element."""
    result, errors = trial.case.results[len(trial.results) - 1], trial.results[-1].comparison
    worst = (
        np.unravel_index(errors.errors().argmax(), errors.actual.shape)
        if errors.actual.shape == errors.truth.shape
        else ()
    )
    centre = next((int(at) for axis, at in enumerate(worst) if (result, axis) in axes), 0)
    for length in (length for length in _LENGTHS if length < old and has_time()):
        bench.say(f"shrinking an axis from {old} to {length}")
        smaller = bench.attempt(_cut(trial.case, axes, old, min(centre, old - length), length))
        if smaller and smaller.fails:
            return smaller
    return None


def shrink(bench: Bench, trial: Trial, has_time: Callable[[], bool]) -> Trial:
    for old in sorted(_axes_by_length(trial.case.program.body), reverse=True):
        done = 0
        while old > 1 and has_time():
            axes = _axes_by_length(trial.case.program.body).get(old, [])
            linked = list(_linked_axes(trial.case, axes, old))
            if done >= len(linked):
                break
            smaller = _shorter(bench, trial, linked[done], old, has_time)
            trial, done = (smaller, done) if smaller else (trial, done + 1)
    return trial
