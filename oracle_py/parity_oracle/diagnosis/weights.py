"""Edits of each weight, bias and buffer of the stage: what a converter or a loader gets wrong."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..precision import is_rotary
from . import edits
from .hypothesis import Hypothesis, Rank
from .scene import Scene, alone_and_in_groups, role_of, verb

# A larger tensor, such as a large vocabulary's table, is not copied.
MOST_ELEMENTS = 1 << 27
GROUP_SIZES = (32, 64, 128)


@dataclass
class Edit:
    name: str
    # Follows "is" or "are".
    words: str
    apply: Callable[[Tensor], Tensor]
    suits: Callable[[Tensor], bool] = lambda _: True


def _is_vector(own: Tensor) -> bool:
    return own.squeeze().ndim <= 1


def _has_halves(axis: int, own: Tensor) -> bool:
    return own.ndim > axis and own.shape[axis] % 2 == 0 and (axis == 0 or own.ndim == 3)


def _regrouped(axis: int, shape: tuple[int, int], own: Tensor) -> Tensor:
    return own.unflatten(axis, shape).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _swapped_halves(axis: int, own: Tensor) -> Tensor:
    return own.roll(own.shape[axis] // 2, axis)


def _steps(own: Tensor) -> Tensor | None:
    """Each weight's quantisation step, if the weights lie on a grid in groups."""
    for size in GROUP_SIZES[::-1] if own.ndim == 2 else ():
        if own.shape[1] % size == 0:
            gaps = own.float().reshape(-1, size).sort(1).values.diff()
            step = gaps.masked_fill(gaps <= 0, torch.inf).amin(1, keepdim=True)
            if ((gaps / step - (gaps / step).round()).abs() < 0.1).all(1).float().mean() > 0.9:
                return step.nan_to_num(0, 0).expand(-1, size).reshape(own.shape)
    return None


def _stepped(count: int, own: Tensor) -> Tensor:
    steps = _steps(own)
    return own if steps is None else own + count * steps


def _edits() -> Iterator[Edit]:
    yield Edit("weight-offset", "1 too high", lambda own: own + 1, _is_vector)
    yield Edit("weight-offset", "1 too low", lambda own: own - 1, _is_vector)
    yield Edit("weight-missing", "all zeros", torch.zeros_like)
    yield Edit("weight-missing", "all ones", torch.ones_like, _is_vector)
    yield Edit("weight-value", "of the wrong sign", torch.neg, _is_vector)
    yield Edit("weight-layout", "reversed", lambda own: own.flip(0), lambda own: own.ndim > 0)
    yield Edit("weight-layout", "reversed along the last axis", lambda own: own.flip(-1), lambda own: own.ndim > 1)
    yield Edit("weight-layout", "shifted by one row", lambda own: own.roll(1, 0), lambda own: own.ndim > 0)
    yield Edit("weight-layout", "shifted back by one row", lambda own: own.roll(-1, 0), lambda own: own.ndim > 0)
    yield Edit("weight-layout", "transposed", lambda own: own.mT.reshape(own.shape), lambda own: own.ndim > 1)
    yield Edit(
        "weight-layout",
        "read column by column",
        lambda own: own.reshape(own.mT.shape).mT,
        lambda own: own.ndim > 1 and own.shape[-1] != own.shape[-2],
    )
    for axis, along in enumerate(["", " within each matrix", " along the last axis"]):
        suits = partial(_has_halves, axis)
        yield Edit("weight-layout", f"read with the halves swapped{along}", partial(_swapped_halves, axis), suits)
        yield Edit(
            "weight-layout", f"read with the halves interleaved{along}", partial(_regrouped, axis, (2, -1)), suits
        )
        yield Edit("weight-layout", f"read with the even rows first{along}", partial(_regrouped, axis, (-1, 2)), suits)
    for title, dtype in {"bf16": torch.bfloat16, "f16": torch.float16}.items():
        rounded = partial(lambda dtype, own: own.to(dtype).float(), dtype)
        loses = partial(lambda dtype, own: not torch.equal(own.to(dtype).to(own.dtype), own), dtype)
        yield Edit("weight-rounded", f"rounded to {title}", rounded, loses)
    for count, side in ((-1, "low"), (1, "high")):
        words = f"one quantisation step too {side}, as from a zero point that is off by one"
        yield Edit("weight-zero-point", words, partial(_stepped, count), lambda own: _steps(own[:8]) is not None)


def _tensors(scene: Scene) -> dict[str, Tensor]:
    names = []
    for path in scene.holders:
        module = scene.modules[path]
        held = [*dict.items(module._parameters), *(() if is_rotary(module) else dict.items(module._buffers))]
        names += [f"{path}.{key}".lstrip(".") for key, own in held if own is not None and own.is_floating_point()]
    tensors = {name: edits.stored(scene, name) for name in names}
    return {name: own for name, own in tensors.items() if own.ndim and 0 < own.numel() <= MOST_ELEMENTS}


def values(scene: Scene) -> Iterator[Hypothesis]:
    tensors = _tensors(scene)

    def kind(name: str) -> Any:
        path, _, key = name.rpartition(".")
        return type(scene.modules[path]), key

    def made(edit: Edit, name: str) -> Tensor:
        return edit.apply(tensors[name].float())

    for edit in _edits():
        suited = [name for name, own in tensors.items() if edit.suits(own)]
        for names in alone_and_in_groups(suited, [role_of, kind]):
            change = edits.with_tensors(scene, {name: partial(made, edit, name) for name in names})
            detail = f"{scene.spelt(names)} {verb(names, 'is', 'are')} {edit.words}"
            yield Hypothesis(edit.name, detail, change, Rank.WEIGHT)


def _shapes(scene: Scene, path: str) -> dict[str, torch.Size]:
    return {key: own.shape for key, own in scene.modules[path].named_parameters()} if path in scene.modules else {}


def _taken_from(scene: Scene, sources: dict[str, str]) -> Any:
    """Each module gets the weights of another."""
    pairs = [(f"{path}.{key}", f"{other}.{key}") for path, other in sources.items() for key in _shapes(scene, path)]
    # The tensors are read now, before any of them is laid over.
    return edits.with_tensors(scene, {name: edits.stored(scene, other).clone for name, other in pairs})


def misplaced(scene: Scene) -> Iterator[Hypothesis]:
    shapes = {path: own for path in scene.span if path and (own := _shapes(scene, path))}
    for path, other in itertools.combinations(shapes, 2):
        if path.rpartition(".")[0] == other.rpartition(".")[0] and shapes[path] == shapes[other]:
            detail = f"the weights of {scene.spelt([path, other])} are swapped"
            yield Hypothesis("weight-mixup", detail, _taken_from(scene, {path: other, other: path}), Rank.WEIGHT)
            for taker, giver in ((path, other), (other, path)):
                detail = f"{scene.spelt([taker])} has the weights of {scene.spelt([giver])}"
                yield Hypothesis("weight-mixup", detail, _taken_from(scene, {taker: giver}), Rank.WEIGHT)
    for path in sorted(shapes, key=lambda path: path.count(".")):
        number = re.search(r"(?<=\.)\d+", path)
        for layer in dict.fromkeys([int(number[0]) - 1, int(number[0]) + 1, 0]) if number else ():
            assert number
            other = f"{path[: number.start()]}{layer}{path[number.end() :]}"
            if other != path and _shapes(scene, other) == shapes[path]:
                detail = f"{scene.spelt([path])} has the weights of `{other}`"
                yield Hypothesis("weight-mixup", detail, _taken_from(scene, {path: other}), Rank.WEIGHT)


HYPOTHESES = [values, misplaced]
