"""Edits of each weight, bias and buffer of the stage: what a converter or a loader gets wrong."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...engine.change import Change
from ...engine.precision import is_rotary
from .. import edits
from ..context import StageContext, alone_and_in_groups, role_of, verb
from ..hypothesis import Hypothesis, Rank

# A larger tensor, such as a large vocabulary's table, is not copied.
MOST_ELEMENTS = 1 << 27
GROUP_SIZES = (32, 64, 128)
FUSINGS = {
    "one after the other, but read as alternating rows": (-1, 2),
    "as alternating rows, but read one after the other": (2, -1),
}


@dataclass
class Edit:
    name: str
    # Follows "is" or "are".
    words: str
    apply: Callable[[Tensor], Tensor]
    suits: Callable[[Tensor], bool] = lambda _: True


def _is_vector(reference: Tensor) -> bool:
    return reference.squeeze().ndim <= 1


def _has_halves(axis: int, reference: Tensor) -> bool:
    return reference.ndim > axis and reference.shape[axis] % 2 == 0 and (axis == 0 or reference.ndim == 3)


def _regrouped(axis: int, shape: tuple[int, int], reference: Tensor) -> Tensor:
    return reference.unflatten(axis, shape).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _swapped_halves(axis: int, reference: Tensor) -> Tensor:
    return reference.roll(reference.shape[axis] // 2, axis)


def _steps(reference: Tensor) -> Tensor | None:
    """Each weight's quantisation step, if the weights lie on a grid in groups."""
    for size in GROUP_SIZES[::-1] if reference.ndim == 2 else ():
        if reference.shape[1] % size == 0:
            gaps = reference.float().reshape(-1, size).sort(1).values.diff()
            step = gaps.masked_fill(gaps <= 0, torch.inf).amin(1, keepdim=True)
            if ((gaps / step - (gaps / step).round()).abs() < 0.1).all(1).float().mean() > 0.9:
                return step.nan_to_num(0, 0).expand(-1, size).reshape(reference.shape)
    return None


def _stepped(count: int, reference: Tensor) -> Tensor:
    steps = _steps(reference)
    return reference if steps is None else reference + count * steps


def _read_channels_last(kernel: Tensor) -> Tensor:
    return kernel.reshape(kernel.movedim(1, -1).shape).movedim(-1, 1)


def _read_channels_first(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).reshape(kernel.shape)


KERNEL_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "flipped along each axis of the kernel": lambda kernel: kernel.flip(tuple(range(2, kernel.ndim))),
    "stored with the input channels before the kernel's axes, but read with them last": _read_channels_last,
    "stored with the input channels last, but read with them before the kernel's axes": _read_channels_first,
}


def _edits() -> Iterator[Edit]:
    yield Edit("weight-offset", "1 too high", lambda reference: reference + 1, _is_vector)
    yield Edit("weight-offset", "1 too low", lambda reference: reference - 1, _is_vector)
    yield Edit("weight-missing", "all zeros", torch.zeros_like)
    yield Edit("weight-missing", "all ones", torch.ones_like, _is_vector)
    yield Edit("weight-value", "of the wrong sign", torch.neg, _is_vector)
    yield Edit("weight-layout", "reversed", lambda reference: reference.flip(0), lambda reference: reference.ndim > 0)
    yield Edit(
        "weight-layout",
        "reversed along the last axis",
        lambda reference: reference.flip(-1),
        lambda reference: reference.ndim > 1,
    )
    yield Edit(
        "weight-layout",
        "shifted by one row",
        lambda reference: reference.roll(1, 0),
        lambda reference: reference.ndim > 0,
    )
    yield Edit(
        "weight-layout",
        "shifted back by one row",
        lambda reference: reference.roll(-1, 0),
        lambda reference: reference.ndim > 0,
    )
    yield Edit(
        "weight-layout",
        "transposed",
        lambda reference: reference.mT.reshape(reference.shape),
        lambda reference: reference.ndim > 1,
    )
    yield Edit(
        "weight-layout",
        "read column by column",
        lambda reference: reference.reshape(reference.mT.shape).mT,
        lambda reference: reference.ndim > 1 and reference.shape[-1] != reference.shape[-2],
    )
    for words, apply in KERNEL_LAYOUTS.items():
        yield Edit("weight-layout", words, apply, lambda reference: reference.ndim > 3 and reference.shape[-1] > 1)
    for axis, along in enumerate(["", " within each matrix", " along the last axis"]):
        suits = partial(_has_halves, axis)
        yield Edit("weight-layout", f"read with the halves swapped{along}", partial(_swapped_halves, axis), suits)
        yield Edit(
            "weight-layout", f"read with the halves interleaved{along}", partial(_regrouped, axis, (2, -1)), suits
        )
        yield Edit("weight-layout", f"read with the even rows first{along}", partial(_regrouped, axis, (-1, 2)), suits)
    for title, dtype in {"bf16": torch.bfloat16, "f16": torch.float16}.items():
        rounded = partial(lambda dtype, reference: reference.to(dtype).float(), dtype)
        loses = partial(
            lambda dtype, reference: not torch.equal(reference.to(dtype).to(reference.dtype), reference), dtype
        )
        yield Edit("weight-rounded", f"rounded to {title}", rounded, loses)
    for count, side in ((-1, "low"), (1, "high")):
        words = f"one quantisation step too {side}, as from a zero point that is off by one"
        yield Edit(
            "weight-zero-point", words, partial(_stepped, count), lambda reference: _steps(reference[:8]) is not None
        )


def _tensors(context: StageContext) -> dict[str, Tensor]:
    names = []
    for path in context.holders:
        module = context.modules[path]
        held = [*dict.items(module._parameters), *(() if is_rotary(module) else dict.items(module._buffers))]
        names += [
            f"{path}.{key}".lstrip(".")
            for key, reference in held
            if reference is not None and reference.is_floating_point()
        ]
    tensors = {name: edits.stored(context, name) for name in names}
    return {
        name: reference
        for name, reference in tensors.items()
        if reference.ndim and 0 < reference.numel() <= MOST_ELEMENTS
    }


def values(context: StageContext) -> Iterator[Hypothesis]:
    tensors = _tensors(context)

    def kind(name: str) -> Any:
        path, _, key = name.rpartition(".")
        return type(context.modules[path]), key

    def made(edit: Edit, name: str) -> Tensor:
        return edit.apply(tensors[name].float())

    for edit in _edits():
        suited = [name for name, reference in tensors.items() if edit.suits(reference)]
        for names in alone_and_in_groups(suited, [role_of, kind]):
            change = edits.with_tensors(context, {name: partial(made, edit, name) for name in names})
            detail = f"{context.spelt(names)} {verb(names, 'is', 'are')} {edit.words}"
            yield Hypothesis(edit.name, detail, change, Rank.WEIGHT)


def _shapes(context: StageContext, path: str) -> dict[str, torch.Size]:
    return (
        {key: reference.shape for key, reference in context.modules[path].named_parameters()}
        if path in context.modules
        else {}
    )


def _taken_from(context: StageContext, sources: dict[str, str]) -> Any:
    """Each module gets the weights of another."""
    pairs = [(f"{path}.{key}", f"{other}.{key}") for path, other in sources.items() for key in _shapes(context, path)]
    # The tensors are read now, before any of them is laid over.
    return edits.with_tensors(context, {name: edits.stored(context, other).clone for name, other in pairs})


def _joined(context: StageContext, paths: list[str], shape: tuple[int, int]) -> Change:
    """Two modules' weights as one, with its rows regrouped, and cut in two again."""

    def half(at: int, tensors: list[Tensor]) -> Tensor:
        return _regrouped(0, shape, torch.cat(tensors)).chunk(2)[at]

    both = {key: [edits.stored(context, f"{path}.{key}") for path in paths] for key in _shapes(context, paths[0])}
    makers = {f"{path}.{key}": partial(half, at, both[key]) for at, path in enumerate(paths) for key in both}
    return edits.with_tensors(context, makers)


def misplaced(context: StageContext) -> Iterator[Hypothesis]:
    shapes = {path: reference for path in context.span if path and (reference := _shapes(context, path))}
    for path, other in itertools.combinations(shapes, 2):
        if path.rpartition(".")[0] == other.rpartition(".")[0] and shapes[path] == shapes[other]:
            detail = f"the weights of {context.spelt([path, other])} are swapped"
            yield Hypothesis("weight-mixup", detail, _taken_from(context, {path: other, other: path}), Rank.WEIGHT)
            for words, shape in FUSINGS.items() if len(shapes[path].get("weight", ())) == 2 else ():
                detail = f"{context.spelt([path, other])} are fused {words}"
                yield Hypothesis("weight-layout", detail, _joined(context, [path, other], shape), Rank.WEIGHT)
            for taker, giver in ((path, other), (other, path)):
                detail = f"{context.spelt([taker])} has the weights of {context.spelt([giver])}"
                yield Hypothesis("weight-mixup", detail, _taken_from(context, {taker: giver}), Rank.WEIGHT)
    for path in sorted(shapes, key=lambda path: path.count(".")):
        number = re.search(r"(?<=\.)\d+", path)
        for layer in dict.fromkeys([int(number[0]) - 1, int(number[0]) + 1, 0]) if number else ():
            assert number
            other = f"{path[: number.start()]}{layer}{path[number.end() :]}"
            if other != path and _shapes(context, other) == shapes[path]:
                detail = f"{context.spelt([path])} has the weights of `{other}`"
                yield Hypothesis("weight-mixup", detail, _taken_from(context, {path: other}), Rank.WEIGHT)


HYPOTHESES = [values, misplaced]
