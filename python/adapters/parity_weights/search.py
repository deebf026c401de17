"""Finds, from the values alone, how some of the checkpoint's tensors lie in some of the file's.

Each tensor is given as its copies in a few layers. One layout must fit at least half of them, so a layer that is
damaged is laid out as the others are, and the judge then fails it. Nothing found here passes unjudged.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from .formats import Array, Decoded, Float
from .layouts import MINUS_EXP, PLUS_ONE, UNCHANGED, Function, Layout, Piece, View
from .stored import Stored

SAMPLED_COLUMNS, PROBED_ROWS, MOST_ROWS = 96, 32, 1 << 17
# The largest relative difference at which two rows are taken for the same one.
NEAR_FLOAT, NEAR_QUANTISED = 0.02, 0.5
# The share of rows that must be near for two tensors to be in the same order, and for them to overlap at all.
SAME_ORDER, OVERLAPPING = 0.98, 0.25
# A converter's order comes from a few loops, so it has few distinct strides. Any other order is damage.
MOST_STRIDES = 16

Sketches = dict[View, Array]


def _sketches(layers: Iterator[Stored], views: list[View]) -> Sketches:
    """Some columns of each view, as `[layer, row, column]`."""
    found: dict[View, list[Array]] = {view: [] for view in views}
    for tensor, view in ((tensor, view) for tensor in layers for view in views):
        columns = np.unique(np.linspace(0, view.width - 1, SAMPLED_COLUMNS).astype(int))
        found[view].append(Stored(tensor.dtype, view.columns(tensor.raw, columns)).values().astype(np.float32))
    return {view: np.stack(rows) for view, rows in found.items()}


def _views(shape: tuple[int, ...], *, in_any_order: bool) -> list[View]:
    return [
        view
        for view in View.all_of(shape, in_any_order=in_any_order)
        if view.rows <= MOST_ROWS or view == View.plain(shape)
    ]


class Original:
    """One of the checkpoint's tensors."""

    def __init__(self, layers: list[Stored], shape: tuple[int, ...], *, is_norm: bool, may_turn: bool) -> None:
        self.shape, self.may_turn = shape, may_turn
        self.functions = [UNCHANGED, PLUS_ONE if is_norm else MINUS_EXP]
        self.sketches = _sketches(iter(layers), _views(shape, in_any_order=False))


class Holder:
    """One of the file's tensors."""

    def __init__(self, layers: list[Callable[[], Decoded]], shape: tuple[int, ...]) -> None:
        self.shape, self.is_float = shape, True

        def decoded() -> Iterator[Stored]:
            for layer in (decode() for decode in layers):
                self.is_float &= isinstance(layer.rounding, Float)
                yield Stored("F32", layer.values)

        size = math.prod(shape)
        as_vector = [View.plain((size,))] if size <= MOST_ROWS else []
        self.sketches = _sketches(decoded(), list(dict.fromkeys(_views(shape, in_any_order=True) + as_vector)))
        self.near = NEAR_FLOAT if self.is_float else NEAR_QUANTISED
        # The view that its rows were taken in, and which of them are left.
        self.view: View | None = None
        self.is_left: Array = np.ones(1, bool)

    def open_views(self) -> list[View]:
        return [self.view] if self.view else list(self.sketches)

    def left_in(self, view: View) -> Array:
        return self.is_left if self.view else np.ones(view.rows, bool)

    def give(self, piece: Piece) -> None:
        self.view, self.is_left = piece.view, self.left_in(piece.view)
        self.is_left[piece.taken] = False

    def is_used_up(self) -> bool:
        """Rows of zeros are padding."""
        return self.view is not None and not self.sketches[self.view][:, self.is_left].any()


def _relative(squared_gaps: Array, energy: Array) -> Array:
    """At most 1, so that a damaged layer cannot outweigh the others."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(np.sqrt(np.maximum(squared_gaps, 0) / (energy + 1e-30)), nan=1.0).clip(max=1)


def _gaps(own: Array, held: Array) -> Array:
    """Between rows in the same place, as `[layer, row]`."""
    with np.errstate(invalid="ignore", over="ignore"):
        return _relative(np.square(own - held).sum(-1), np.square(own).sum(-1))


def _all_gaps(own: Array, held: Array) -> Array:
    """Between each row of `own` and each of `held`, as a mean over the layers."""
    with np.errstate(invalid="ignore", over="ignore"):
        energy = np.square(own).sum(-1)[:, :, None]
        return _relative(energy - 2 * own @ held.swapaxes(1, 2) + np.square(held).sum(-1)[:, None], energy).mean(0)


def _by_most(gaps: Array) -> Array:
    """The gap that half of the layers stay within."""
    return np.sort(gaps, axis=0)[(len(gaps) - 1) // 2]


def _overlap(own: Array, held: Array, near: float) -> float:
    """The share of the smaller tensor's rows that the other has."""
    few, many = sorted((own, held), key=lambda sketch: sketch.shape[1])
    probes = few[:, np.unique(np.linspace(0, few.shape[1] - 1, PROBED_ROWS).astype(int))]
    is_near = _by_most(_gaps(probes, many[:, _all_gaps(probes, many).argmin(1)])) < near
    return float((is_near & probes.any(axis=(0, 2))).mean())


def _assign(own: Array, held: Array, near: Array, is_left: Array) -> Array:
    """For each row of `own`, a row of `held` that no other has, or -1."""
    found, is_left, batch = np.full(own.shape[1], -1), is_left.copy(), max(1, (1 << 21) // held.shape[1])
    for start in range(0, len(found), batch):
        for row, gaps in enumerate(_all_gaps(own[:, start : start + batch], held), start):
            best = np.where(is_left, gaps, np.inf).argmin()
            if is_left[best] and _by_most(_gaps(own[:, row], held[:, best])) < near[best]:
                found[row], is_left[best] = best, False
    # Rows that are damaged in every layer go where their neighbours point.
    for order, step in ((range(1, len(found)), 1), (range(len(found) - 2, -1, -1), -1)):
        for row in (row for row in order if found[row] < 0 <= found[row - step]):
            guess = found[row - step] + step
            if 0 <= guess < len(is_left) and is_left[guess]:
                found[row], is_left[guess] = guess, False
    return found


@dataclass
class Search:
    originals: list[Original]
    holders: list[Holder]
    # Whether an original may lie in a holder, by their places in the lists.
    may_hold: Callable[[int, int], bool]
    layouts: dict[int, Layout] = field(default_factory=dict)

    def run(self) -> dict[int, Layout]:
        matrices = [at for at, original in enumerate(self.originals) if len(original.shape) > 1]
        self._take_best([found for at in matrices for found in self._in_same_order(at)])
        for at in matrices:
            if at not in self.layouts and (layout := self._gathered(at)):
                self._take(at, layout)
        vectors = [at for at, original in enumerate(self.originals) if len(original.shape) == 1]
        self._take_best([found for at in vectors for found in self._as_a_matrix_lies(at)])
        return self.layouts

    def _take(self, at: int, layout: Layout) -> None:
        self.layouts[at] = layout
        for piece in layout.pieces:
            self.holders[piece.holder].give(piece)

    def _take_best(self, candidates: list[tuple[float, int, Layout]]) -> None:
        """Of those that fit alike, the first is the plainest."""
        for _, at, layout in sorted(candidates, key=lambda candidate: round(candidate[0], 5)):
            holders = [(self.holders[piece.holder], piece) for piece in layout.pieces]
            is_free = (
                piece.view in held.open_views() and held.left_in(piece.view)[piece.taken].all()
                for held, piece in holders
            )
            if at not in self.layouts and all(is_free):
                self._take(at, layout)

    def _meetings(self, at: int) -> Iterator[tuple[View, int, View]]:
        """Each view of an original, with each holder's views whose rows are as long."""
        original = self.originals[at]
        for index, holder in enumerate(self.holders):
            if self.may_hold(at, index) and holder.is_left.any():
                for view, held in product(original.sketches, holder.open_views()):
                    if view.width == held.width and (original.may_turn or view.is_turned == held.is_turned):
                        yield view, index, held

    def _functions(self, at: int, holder: Holder) -> list[Function]:
        return self.originals[at].functions if holder.is_float else [UNCHANGED]

    def _in_same_order(self, at: int) -> Iterator[tuple[float, int, Layout]]:
        original = self.originals[at]
        for view, index, held in self._meetings(at):
            holder, rows = self.holders[index], np.arange(view.rows)
            if view != View.plain(original.shape) or held.rows != view.rows:
                continue
            for function in self._functions(at, holder):
                gaps = _gaps(original.sketches[view], function.undo(holder.sketches[held]))
                if _by_most((gaps >= holder.near).mean(1)) <= 1 - SAME_ORDER:
                    yield gaps.mean(), at, Layout(view, [Piece(index, held, rows, rows, function)])

    def _gathered(self, at: int) -> Layout | None:
        sketches = self.originals[at].sketches
        overlaps: dict[View, dict[int, tuple[float, View]]] = {}
        for view, index, held in self._meetings(at):
            holder = self.holders[index]
            if max(view.rows, held.rows) <= MOST_ROWS and view.width > 1:
                share = _overlap(sketches[view], holder.sketches[held], holder.near)
                if share >= max(OVERLAPPING, overlaps.get(view, {}).get(index, (0,))[0] + 1e-9):
                    overlaps.setdefault(view, {})[index] = (share, held)
        if not overlaps:
            return None
        view = max(overlaps, key=lambda view: (sum(share for share, _ in overlaps[view].values()), view.width))
        parts = [(index, self.holders[index], held) for index, (_, held) in overlaps[view].items()]
        found = _assign(
            sketches[view],
            np.concatenate([holder.sketches[held] for _, holder, held in parts], axis=1),
            np.concatenate([np.full(held.rows, holder.near) for _, holder, held in parts]),
            np.concatenate([holder.left_in(held) for _, holder, held in parts]),
        )
        pieces = []
        for index, _, held in parts:
            placed = np.flatnonzero((found >= 0) & (found < held.rows))
            pieces += [Piece(index, held, found[placed], placed)] if len(placed) else []
            found = found - held.rows
        is_regular = all(len(np.unique(np.diff(piece.taken))) <= MOST_STRIDES for piece in pieces)
        return Layout(view, pieces) if pieces and is_regular else None

    def _as_a_matrix_lies(self, at: int) -> Iterator[tuple[float, int, Layout]]:
        """A vector's values are too few to be told apart. It lies in order, or as some matrix's rows do."""
        view = View.plain(self.originals[at].shape)
        rows = np.arange(view.rows)
        patterns = [
            layout.pieces for layout in self.layouts.values() if layout.view.rows == view.rows and layout.changes()
        ]
        for pattern in [[Piece(0, view, rows, rows)], *patterns]:
            found = [
                min(self._vector_pieces(at, piece), key=lambda fit: round(fit[0], 5), default=None) for piece in pattern
            ]
            if fits := [fit for fit in found if fit]:
                gap = max(gap for gap, _ in fits) + (len(fits) < len(found))
                yield gap, at, Layout(view, [piece for _, piece in fits])
            # Equal vectors, such as norms that are all ones, each need a holder of their own.
            if len(pattern) == 1:
                yield from ((gap, at, Layout(view, [piece])) for gap, piece in self._vector_pieces(at, pattern[0]))

    def _vector_pieces(self, at: int, like: Piece) -> Iterator[tuple[float, Piece]]:
        own, view = next(iter(self.originals[at].sketches.values()))[:, like.placed, 0], View.plain((like.view.rows,))
        for index, holder in enumerate(self.holders):
            if view in holder.sketches and self.may_hold(at, index):
                for function in self._functions(at, holder):
                    held = function.undo(holder.sketches[view][:, like.taken, 0])
                    gaps = _gaps(own + function.offset, held + function.offset)
                    if _by_most(gaps) < holder.near:
                        piece = replace(like, holder=index, view=view, function=function)
                        yield float(gaps.clip(max=holder.near).mean()), piece
