"""Hypotheses on what the device does in place of an operation. The core says which of them its results fit."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..errors import CannotRunError
from ..link import Array
from ..measuring.bench import Bench, Trial, only_operation, operands_in
from ..measuring.comparison import Comparison, assess, has_denormals, rounded, smallest_normal
from ..measuring.results import Case
from ..program import kinds
from ..program.ir import DTYPES, Operation, Type, Value, alone, is_float, roundoff, widened
from ..program.reading import Program
from ..reference.allowance import F32, size_of_sums
from .shrinking import is_valid

_HALVES = ("bf16", "f16")
_ONE_AXIS = ("dimension", "iota_dimension")
_SEVERAL_AXES = ("dimensions", "permutation", "broadcast_dimensions")
_MOST_AXES = 4
# Under this, no turn need be taken off an angle.
_HALF_TURN = np.pi


@dataclass(frozen=True)
class Evidence:
    name: str
    # Follows "Cause (confirmed): ".
    detail: str
    # Whether the device computes the right function with too few digits.
    is_of_precision: bool
    holds: bool
    # The device's error against the hypothesis, in floors.
    ratio: float | None


def _against(
    bench: Bench, trial: Trial, variant: Case, name: str, detail: str, is_of_precision: bool
) -> Iterator[Evidence]:
    """The device's results, against XLA's for a variant of the case."""
    try:
        judged = bench.judge(variant, trial.actuals)
    except CannotRunError:
        return
    yield Evidence(name, detail, is_of_precision, judged.passes, judged.results[-1].ratio)


def _with(case: Case, old: Operation, new: Operation) -> Case:
    operations = [new if operation is old else operation for operation in case.program.body.operations]
    return replace(case, program=Program(replace(case.program.body, operations=operations)))


def _alone_with(operation: Operation, inputs: list[Array]) -> Case:
    return Case(Program(alone(operation)), inputs)


def _within(bench: Bench, trial: Trial, noise: Array) -> tuple[bool, float | None]:
    """Whether the device's error is no more than this noise would give."""
    known = trial.results[-1].comparison
    if known.noise is None or known.noise.shape != noise.shape:
        return False, None
    wider = Comparison(known.actual, known.truth, np.maximum(known.noise, np.nan_to_num(noise)), known.type)
    assessed = assess(bench.link, wider)
    return not assessed.fails, assessed.ratio


def _is_held_in(array: Array, element: str) -> bool:
    return bool(np.array_equal(rounded(array, DTYPES[element]), widened(array), equal_nan=True))


def _summed_in_order(operation: Operation, inputs: list[Array], element: str) -> Array | None:
    """A `reduce` whose every partial sum is rounded."""
    if operation.short_name != "reduce" or len(inputs) != 2:
        return None
    axes = sorted(operation.integers("dimensions"))
    rows = np.moveaxis(inputs[0], axes, range(-len(axes), 0)).reshape(*operation.results[0].type.dims, -1)
    return widened(np.add.accumulate(rows.astype(DTYPES[element]), axis=-1)[..., -1])


def _sums_in_16_bits(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    """The error must be a 16-bit loop's, and the device must be right once the same sum is asked for in f32."""
    operation = only_operation(trial.case)
    if not operation or not kinds.is_sum(operation) or (element := operation.results[0].type.element) not in _HALVES:
        return
    inputs = operands_in(trial.case, operation)
    truth = bench.xla.in_f64(operation, inputs)[0]
    noise = bench.limits.summation * roundoff(DTYPES[element]) * size_of_sums(bench.xla, operation, inputs, [truth])[0]
    # Terms of one sign stop counting once the sum is large, which leaves an error of any size, and a sum too small.
    stalls = np.abs(widened(trial.actuals[0])) < np.abs(truth)
    in_order = _summed_in_order(operation, inputs, element)
    if in_order is not None:
        noise = np.maximum(noise, 2 * np.abs(in_order - truth))
    elif stalls.all() and all((widened(array) >= 0).all() for array in inputs):
        noise = np.maximum(noise, np.abs(truth))
    fits, ratio = _within(bench, trial, noise)

    def in_f32(value: Value) -> Value:
        type = replace(value.type, element="f32") if value.type.element == element else value.type
        return Value(type, None if value.constant is None else value.constant.astype(type.dtype))

    body = trial.case.program.body.mapped(in_f32)
    wide = [array.astype(value.type.dtype) for value, array in zip(body.arguments, trial.case.inputs, strict=True)]
    mended = bench.attempt(Case(Program(body), wide)) if fits else None
    detail = f"it sums in 16 bits: each partial sum is rounded to {element}. Ask for an f32 result, and convert that"
    yield Evidence("sums-in-16-bits", detail, True, bool(mended and mended.passes), ratio)


def _large_arguments(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    """The error must be that of rounding the angle, and the device must be right once whole turns are taken off."""
    operation = only_operation(trial.case)
    if not operation or operation.short_name not in kinds.PERIODIC:
        return
    given = operands_in(trial.case, operation)[0]
    angles, largest = widened(given), float(np.abs(widened(given)).max(initial=0))
    if largest <= _HALF_TURN or given.dtype.kind == "c":
        return
    slope = 1 + np.tan(angles) ** 2 if operation.short_name == "tan" else 1
    fits, ratio = _within(bench, trial, F32 * np.abs(angles) * slope)
    reduced = (np.remainder(angles + _HALF_TURN, 2 * _HALF_TURN) - _HALF_TURN).astype(given.dtype)
    mended = bench.attempt(_alone_with(operation, [reduced])) if fits else None
    detail = f"digits are lost at large arguments, here up to {largest:.0f}. Take whole turns off the angle first"
    yield Evidence("large-arguments", detail, True, bool(mended and mended.passes), ratio)


def _denormals(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    operation = only_operation(trial.case)
    if not operation or not operation.results[0].type.is_float:
        return
    inputs, type = operands_in(trial.case, operation), operation.results[0].type
    truth = bench.xla.in_f64(operation, inputs)[0]
    if not has_denormals(truth, type.dtype) and not any(has_denormals(array, array.dtype) for array in inputs):
        return

    def flushed(array: Array, like: Array) -> Array:
        is_lost = np.abs(widened(array)) < smallest_normal(like.dtype) if is_float(like.dtype) else False
        return np.where(is_lost, np.zeros((), array.dtype), array)

    actual = trial.actuals[0]
    expected = flushed(bench.xla.in_f64(operation, [flushed(array, array) for array in inputs])[0], actual)
    noise = bench.limits.elementary * min(type.roundoff, F32) * np.abs(expected)
    assessed = assess(bench.link, Comparison.within(actual, expected, [], noise, type))
    yield Evidence("denormals-flushed", "denormals are flushed to zero", True, assessed.passes, assessed.ratio)


def _narrower_type(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    """The operands are rounded to a 16-bit type, and perhaps the result too."""
    operation = only_operation(trial.case)
    if not operation or operation.results[0].type.element != "f32":
        return
    inputs = operands_in(trial.case, operation)
    for element in _HALVES:
        narrow = [
            array.astype(DTYPES[element]).astype(array.dtype) if is_float(array.dtype) else array for array in inputs
        ]
        if not _is_held_in(trial.actuals[0], element) or not trial.actuals[0].any():
            detail = f"its operands are rounded to {element}"
            yield from _against(bench, trial, _alone_with(operation, narrow), "narrow-operands", detail, True)
            continue
        type, truth = Type((), element), bench.xla.in_f64(operation, narrow)[0]
        size = size_of_sums(bench.xla, operation, narrow, [truth])[0] if kinds.is_sum(operation) else 0
        noise = type.roundoff * np.maximum(bench.limits.elementary_half * np.abs(truth), bench.limits.summation * size)
        assessed = assess(bench.link, Comparison.within(trial.actuals[0], truth, [], noise, type))
        yield Evidence("narrow-type", f"it is computed in {element}", True, assessed.passes, assessed.ratio)
        if assessed.passes:
            return


def _dropped_rounding(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    body = trial.case.program.body
    narrowed = {each.results[0]: each for each in body.operations if each.keeps_rounding}
    for operation in body.operations:
        if operation.short_name == "convert" and (first := narrowed.get(operation.operands[0])):
            variant = _with(trial.case, operation, replace(operation, operands=first.operands))
            detail = (
                f"the rounding to {first.results[0].type.element} is dropped, since a conversion back follows it. "
                "Round with reduce_precision"
            )
            yield from _against(bench, trial, variant, "rounding-dropped", detail, True)
        elif operation.short_name == "reduce_precision":
            variant = _with(trial.case, operation, replace(operation, name="stablehlo.convert", attributes={}))
            yield from _against(
                bench, trial, variant, "rounding-dropped", "reduce_precision's rounding is dropped", True
            )


def _unstable_sort(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    operation = only_operation(trial.case)
    if operation and operation.short_name == "sort":
        unstable = replace(operation, attributes=operation.attributes | {"is_stable": "false"})
        detail = "the sort is not stable: it puts equal keys in another order"
        yield from _against(bench, trial, _with(trial.case, operation, unstable), "unstable-sort", detail, False)


def _listed(numbers: tuple[int, ...] | list[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>"


def _other_axes(operation: Operation) -> Iterator[tuple[str, dict[str, str]]]:
    rank = max(len(value.type.dims) for value in operation.operands + operation.results)
    for name in operation.attributes if rank <= _MOST_AXES else ():
        own = operation.integers(name)
        if name in _ONE_AXIS:
            for axis in set(range(rank)) - {own[0] % max(rank, 1)}:
                yield f"it works along axis {axis}, and not {own[0]}", {name: f"{axis} : i64"}
        elif name in _SEVERAL_AXES and own:
            pick = itertools.combinations if name == "dimensions" else itertools.permutations
            for axes in (axes for axes in pick(range(rank), len(own)) if list(axes) != own):
                yield f"it takes the axes {list(axes)} as its {name}, and not {own}", {name: _listed(axes)}
        elif name == "dot_dimension_numbers":
            for side, word in (("lhs", "left"), ("rhs", "right")):
                key = f"{side}_contracting_dimensions"
                own = operation.integers(name, key)
                for axis in set(range(rank)) - set(own) if len(own) == 1 else ():
                    text = re.sub(rf"{key} = \[\d+\]", f"{key} = [{axis}]", operation.attributes[name])
                    yield f"it contracts axis {axis} of its {word} operand, and not {own[0]}", {name: text}


def _other_paddings(operation: Operation) -> Iterator[tuple[str, dict[str, str]]]:
    """The same amount in all, so that the shapes stand, at other ends."""
    is_pad = "edge_padding_low" in operation.attributes
    if is_pad:
        pairs = list(zip(operation.integers("edge_padding_low"), operation.integers("edge_padding_high"), strict=True))
    else:
        numbers, rank = (
            operation.integers("padding"),
            re.search(r"tensor<(\d+)x2", operation.attributes.get("padding", "")),
        )
        numbers = numbers * 2 * int(rank[1]) if rank and len(numbers) == 1 else numbers
        pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    moves: list[Callable[[int, int], tuple[int, int]]] = [
        lambda low, high: (high, low),
        lambda low, high: (0, low + high),
        lambda low, high: (low + high, 0),
    ]
    for moved in dict.fromkeys(tuple(move(*pair) for pair in pairs) for move in moves):
        if list(moved) != pairs:
            lows, highs = zip(*moved, strict=True)
            nested = f"dense<{[list(pair) for pair in moved]}> : tensor<{len(moved)}x2xi64>"
            changed = (
                {"edge_padding_low": _listed(lows), "edge_padding_high": _listed(highs)}
                if is_pad
                else {"padding": nested}
            )
            yield f"it pads by {list(moved)}, and not by {pairs}", changed


def _axes_and_paddings(bench: Bench, trial: Trial) -> Iterator[Evidence]:
    for operation in trial.case.program.body.operations:
        variants = [
            (name, detail, replace(operation, attributes=operation.attributes | changed))
            for name, others in (("wrong-axis", _other_axes), ("wrong-padding", _other_paddings))
            for detail, changed in others(operation)
        ]
        fill = operation.operands[1] if operation.short_name in ("pad", "reduce_window") else None
        if fill and not fill.type.dims:
            zero = Value(fill.type, np.zeros((), fill.type.dtype))
            with_zeros = replace(operation, operands=[operation.operands[0], zero, *operation.operands[2:]])
            variants.append(
                ("wrong-padding", "it pads with zeros, and not with the value that it is given", with_zeros)
            )
        for name, detail, changed_operation in variants:
            if is_valid(variant := _with(trial.case, operation, changed_operation)):
                whose = "it" if only_operation(trial.case) else operation.name
                yield from _against(bench, trial, variant, name, whose + detail.removeprefix("it"), False)


_FAMILIES = (
    _denormals,
    _sums_in_16_bits,
    _large_arguments,
    _narrower_type,
    _dropped_rounding,
    _unstable_sort,
    _axes_and_paddings,
)


def gather(bench: Bench, trial: Trial, has_time: Callable[[], bool]) -> tuple[list[Evidence], bool]:
    """Also says whether every hypothesis was tried."""
    found = []
    for evidence in (evidence for family in _FAMILIES for evidence in family(bench, trial)):
        found.append(evidence)
        if not has_time():
            return found, False
    return found, True
