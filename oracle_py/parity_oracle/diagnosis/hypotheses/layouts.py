"""Slips in the order of the parts that a module's own code splits, joins or flattens."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from torch import Tensor

from ..own_code import Slip, Step

# More parts are heads, experts or tokens, which no one names one by one.
MOST_PARTS = 6
# A diffusion block's modulation has a shift, a scale and a gate for each branch.
PARTS_OF_A_BRANCH = 3


def _exchanged(pairs: Sequence[tuple[int, int]], split: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    parts = list(split(*args, **kwargs))
    for first, second in pairs:
        parts[first], parts[second] = parts[second], parts[first]
    return tuple(parts)


def _splits(step: Step) -> Iterator[Slip]:
    count = len(step.shapes)
    options = [[pair] for pair in combinations(range(count if count <= MOST_PARTS else 0), 2)]
    if count == 2 * PARTS_OF_A_BRANCH:
        within = combinations(range(PARTS_OF_A_BRANCH), 2)
        options += [[(one, other), (one + PARTS_OF_A_BRANCH, other + PARTS_OF_A_BRANCH)] for one, other in within]
    for pairs in options:
        if all(step.shapes[one] == step.shapes[other] for one, other in pairs):
            parts = ", and ".join(f"parts {one} and {other}" for one, other in pairs)
            yield Slip(step.site, "step-order", "swap", f"{parts} of the split", partial(_exchanged, pairs))


def _joins(step: Step) -> Iterator[Slip]:
    def reversed_join(join: Any, parts: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return join(parts[::-1], *args, **kwargs)

    if len(step.operands) == 2:
        yield Slip(step.site, "step-order", "swap", "the two parts of the join", reversed_join)


def _moved_axis(source: int, place: int, flatten: Any, pictures: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return flatten(pictures.movedim(source, place).reshape(pictures.shape).contiguous(), *args, **kwargs)


def _flattenings(step: Step) -> Iterator[Slip]:
    """torch keeps a picture's channels first, and most other libraries keep them last."""
    shape = step.operands[0].shape
    if not shape or len(shape) != 4:
        return
    if step.shape == (shape[0], math.prod(shape[1:])) and min(shape[1], shape[2] * shape[3]) > 1:
        words, ending = "with the channels last", "; the reference has them first"
        yield Slip(step.site, "step-order", "flatten", words, partial(_moved_axis, 1, -1), ending=ending)
    if step.shape == (*shape[:2], shape[2] * shape[3]) and step.arguments.get("start_dim") == 2:
        words, ending = "column by column", "; the reference goes row by row"
        yield Slip(step.site, "step-order", "flatten", words, partial(_moved_axis, -1, -2), ending=ending)


def slips(step: Step) -> Iterator[Slip]:
    of_kind = {"split": _splits, "join": _joins, "flattening": _flattenings}.get(step.kind)
    return of_kind(step) if of_kind else iter(())
