"""The kinds of change that a converter makes to a tensor, and how each is undone.

A tensor is seen as rows, along any of its axes. The checkpoint's rows are then gathered from the rows of the file's
tensors. That one step undoes splitting, fusing, transposing and permuting. Stacks are taken apart beforehand.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from .formats import Array, Decoded, Float, Rounding, coarseness, narrowest_float, turned


@dataclass(frozen=True)
class Function:
    """Of each element."""

    words: str
    undo: Callable[[Array], Array]
    # Its result is rounded as if this had been added to it.
    offset: float

    def undone(self, decoded: Decoded) -> Decoded:
        if self is UNCHANGED:
            return decoded
        rounding = Float(narrowest_float(decoded.values).dtype, self.offset)
        return replace(decoded, values=self.undo(decoded.values.astype(np.float64)), rounding=rounding)


def _log_of_negated(values: Array) -> Array:
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.log(-values)


UNCHANGED = Function("", lambda values: values, 0.0)
PLUS_ONE = Function("plus one", lambda values: values - 1, 1.0)
# An exponential that is off by its last bit leaves an absolute error in the logarithm, as rounding near 2 does.
MINUS_EXP = Function("as -exp", _log_of_negated, 2.0)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1) or (1,)


@dataclass(frozen=True)
class View:
    """A tensor with its axes in another order, cut into rows."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    rows: int

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "View":
        return cls(shape, tuple(range(len(shape))), shape[0])

    @classmethod
    def all_of(cls, shape: tuple[int, ...], *, in_any_order: bool) -> list["View"]:
        axes, size = range(len(shape)), math.prod(shape)
        views = [cls(shape, (axis, *(other for other in axes if other != axis)), shape[axis]) for axis in axes]
        if len(shape) > 2:
            views += [
                cls(shape, (*(other for other in axes if other != axis), axis), size // shape[axis]) for axis in axes
            ]
            views += [cls(shape, order, shape[order[0]]) for order in permutations(axes) if in_any_order]
            views.append(cls(shape, tuple(axes), 1))
        return list(dict.fromkeys(views))

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.rows

    @property
    def is_turned(self) -> bool:
        """Whether its rows cross the tensor's last axis."""
        return self.order[-1] != len(self.shape) - 1

    def of(self, values: Array) -> Array:
        return values.reshape(self.shape).transpose(self.order).reshape(self.rows, -1)

    def columns(self, values: Array, columns: Array) -> Array:
        """Some columns of `of(values)`, with no copy of the rest."""
        moved = values.reshape(self.shape).transpose(self.order)
        if moved.shape == (self.rows, self.width):
            return moved[:, columns]
        return moved[np.unravel_index(np.arange(self.rows)[:, None] * self.width + columns, moved.shape)]

    def back(self, rows: Array) -> Array:
        return rows.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


@dataclass(frozen=True)
class Piece:
    """Rows of one of the file's tensors, and where they go in the checkpoint's."""

    # Which of the file's tensors, in the list that the layout is applied to.
    holder: int
    view: View
    taken: Array
    placed: Array
    function: Function = UNCHANGED


@dataclass(frozen=True)
class Layout:
    """How one of the checkpoint's tensors lies in the file."""

    view: View
    pieces: list[Piece]

    @property
    def is_whole(self) -> bool:
        return sum(len(piece.placed) for piece in self.pieces) == self.view.rows

    def changes(self) -> list[str]:
        """In words. Empty where the values lie in the same order."""
        kinds = {
            "split": len(self.pieces) > 1,
            "fused": any(len(piece.taken) < piece.view.rows for piece in self.pieces),
            "transposed": any(piece.view.is_turned != self.view.is_turned for piece in self.pieces),
            "permuted": any((np.diff(piece.taken) != 1).any() for piece in self.pieces),
        }
        functions = {piece.function.words for piece in self.pieces} - {""}
        return [kind for kind, holds in kinds.items() if holds] + sorted(functions)

    def gather(self, holders: dict[int, Decoded], fill: float = 0.0) -> Decoded:
        """`fill` is for the rows that no piece has."""
        rows = np.full((self.view.rows, self.view.width), fill, np.float32)
        formats: dict[Rounding, str] = {}
        placed: dict[Rounding, Array] = defaultdict(lambda: np.zeros((self.view.rows, 1), bool))
        for piece in self.pieces:
            decoded = piece.function.undone(holders[piece.holder])
            rows[piece.placed] = piece.view.of(decoded.values)[piece.taken]
            rounding = turned(decoded.rounding) if piece.view.is_turned != self.view.is_turned else decoded.rounding
            formats[rounding], placed[rounding][piece.placed] = decoded.format, True
        coarsest = max(formats, key=coarseness)
        others = {
            own: self.view.back(np.broadcast_to(mask, rows.shape)) for own, mask in placed.items() if own != coarsest
        }
        return Decoded(self.view.back(rows), formats[coarsest], coarsest, others)
