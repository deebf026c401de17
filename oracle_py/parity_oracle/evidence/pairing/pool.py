"""A dump's tensors that have no place yet, and which of them is nearest to one of the model's."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from ...protocol.tensors import HeldTensor, read
from .pieces import RANKS, Cutter, Piece

# Of each tensor, this many elements stay in memory. Only the few that are nearest by those are read again.
SAMPLES = 128
READ_AGAIN = 3
MOST_AXES = 4
# A tensor whose samples are this far off is not within any limit.
FAR = 0.6


class Form(Enum):
    WHOLE = auto()
    LAST_ROW = auto()
    # Ranks' shards side by side, or their partial sums.
    JOIN = auto()
    SUM = auto()


@dataclass(frozen=True)
class Match:
    pieces: tuple[Piece, ...]
    # The order of its axes in which its elements run as the model's do.
    order: tuple[int, ...]
    # The median row's relative error.
    error: float
    form: Form = Form.WHOLE


class Taken:
    """A tensor is used whole or cut in one way, and never both."""

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces: set[Piece] = set()
        self._cuttings: dict[str, object] = {}
        self.add(pieces)

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.pieces.add(piece)
            self._cuttings[piece.source] = piece.cutting

    def allows(self, piece: Piece) -> bool:
        return piece not in self.pieces and self._cuttings.get(piece.source, piece.cutting) == piece.cutting


def row_error(port: Tensor, reference: Tensor) -> float:
    port, reference = (side.float().reshape(-1, reference.shape[-1]) for side in (port, reference))
    errors = (port - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).median())


@functools.lru_cache(maxsize=256)
def _places(size: int) -> Tensor:
    return torch.randint(size, (SAMPLES,), generator=torch.Generator().manual_seed(0))


def _sample(tensor: Tensor) -> Tensor:
    return tensor.take(_places(tensor.numel())).float().nan_to_num(0, 0, 0)


def _flattened(samples: Tensor) -> Tensor:
    """So that a few huge values do not decide."""
    return samples.sign() * samples.abs().sqrt()


def _orders(shape: torch.Size) -> Iterator[tuple[int, ...]]:
    """As it is, first. Axes of length 1 stay where they are."""
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    for moved in itertools.permutations(moving) if len(moving) <= MOST_AXES else [tuple(moving)]:
        places = dict(zip(moving, moved, strict=True))
        yield tuple(places.get(axis, axis) for axis in range(len(shape)))


@dataclass
class _Shelf:
    """The pieces of one size, in each of their layouts."""

    layouts: list[tuple[Piece, tuple[int, ...]]] = field(default_factory=list)
    samples: list[Tensor] = field(default_factory=list)

    @functools.cached_property
    def stacked(self) -> tuple[Tensor, Tensor, Tensor]:
        samples = torch.stack(self.samples)
        return samples, _flattened(samples).double(), samples.abs().sum(1).double()

    def add(self, piece: Piece, order: tuple[int, ...], sample: Tensor) -> None:
        vars(self).pop("stacked", None)
        self.layouts.append((piece, order))
        self.samples.append(sample)


class Pool:
    def __init__(self, tensors: dict[str, HeldTensor], cutter: Cutter) -> None:
        self.tensors, self._cutter = tensors, cutter
        self.integers: dict[str, Tensor] = {}
        self.shapes: dict[Piece, torch.Size] = {}
        self._shelves: dict[int, _Shelf] = defaultdict(_Shelf)
        self._floats: list[str] = []
        for name, held in tensors.items():
            tensor = read(held)
            if tensor.is_floating_point() and tensor.numel():
                self._floats.append(name)
                self._shelve([Piece(name), *cutter.layers_of(name, tensor.shape)])
            elif tensor.numel() and not tensor.is_complex():
                self.integers[name] = tensor.long()

    def _shelve(self, pieces: list[Piece]) -> None:
        tensor = self._source(pieces[0].source) if pieces else torch.zeros(0)
        for piece in pieces:
            values = piece.of(tensor)
            self.shapes[piece] = values.shape
            for order in _orders(values.shape):
                self._shelves[values.numel()].add(piece, order, _sample(values.permute(order)))

    def _source(self, name: str) -> Tensor:
        tensor = read(self.tensors[name])
        return tensor.float() if tensor.itemsize == 1 else tensor

    def cut_for(self, counts: set[int]) -> None:
        """Adds the parts of fused tensors, and of those that are padded beyond so many tokens."""
        for name in self._floats:
            cuts = self._cutter.cuts_of(name, self.shapes[Piece(name)], counts)
            self._shelve([piece for piece in cuts if piece not in self.shapes])

    def values(self, piece: Piece, order: tuple[int, ...] | None = None) -> Tensor:
        tensor = piece.of(self._source(piece.source)).float()
        return tensor if order is None else tensor.permute(order)

    def tensor(self, match: Match) -> Tensor:
        parts = [self.values(piece) for piece in match.pieces]
        return (torch.cat(parts, -1) if match.form is Form.JOIN else torch.stack(parts).sum(0)).permute(match.order)

    def count_free(self, size: int, taken: Taken) -> int:
        """Of those that need no cut."""
        pieces = {piece for piece, _ in self._shelves[size].layouts if not piece.cuts}
        return sum(map(taken.allows, pieces))

    def nearest(self, reference: Tensor, taken: Taken, count: int = READ_AGAIN, is_near: bool = False) -> list[Match]:
        """The nearest first. A tensor may come several times, in other layouts. `is_near` spares reading far ones."""
        shelf = self._shelves[reference.numel()]
        if not shelf.layouts:
            return []
        (_, samples, sizes), wanted = shelf.stacked, _flattened(_sample(reference)).double()
        gaps = sizes - 2 * samples @ wanted + wanted @ wanted
        within = (gaps <= FAR**2 * (wanted @ wanted) if is_near else gaps.isfinite()).nonzero().flatten()
        layouts = (shelf.layouts[at] for at in within[gaps[within].argsort(stable=True)].tolist())
        chosen = itertools.islice(((piece, order) for piece, order in layouts if taken.allows(piece)), count)
        matches = [Match((piece,), order, row_error(self.values(piece, order), reference)) for piece, order in chosen]
        # Of two that are equal, the one that needs no cut.
        return sorted(matches, key=lambda match: (match.error, len(match.pieces[0].cuts)))

    def _combined(self, pieces: list[Piece], form: Form, reference: Tensor) -> Match | None:
        shapes = {self.shapes[piece] for piece in pieces}
        if len(set(pieces)) < max(2, len(pieces)) or len(shapes) > 1:
            return None
        match = Match(tuple(pieces), tuple(range(len(shapes.pop()))), 0.0, form)
        return Match(match.pieces, match.order, row_error(self.tensor(match), reference), form)

    def joined(self, reference: Tensor, taken: Taken, is_near: bool = True) -> Iterator[Match]:
        """The shards of several ranks, each of which has a part of every row."""
        for ranks in (ranks for ranks in RANKS if reference.shape[-1] % ranks == 0):
            pieces = []
            for shard in reference.chunk(ranks, -1):
                matches = self.nearest(shard, taken, is_near=is_near)
                straight = (one.pieces[0] for one in matches if list(one.order) == sorted(one.order))
                if not (piece := next((one for one in straight if self.shapes[one][-1] == shard.shape[-1]), None)):
                    break
                pieces.append(piece)
            if len(pieces) == ranks and (match := self._combined(pieces, Form.JOIN, reference)):
                yield match

    def summed(self, reference: Tensor, taken: Taken, near: float) -> Iterator[Match]:
        """Partial sums, found greedily: each term takes a good part off what is left."""
        shelf, pieces = self._shelves[reference.numel()], list[Piece]()
        rest = _sample(reference)
        enough = 3 * near * float(rest.norm())
        while shelf.layouts and len(pieces) < max(RANKS) and rest.norm() > enough:
            gaps = (shelf.stacked[0] - rest).norm(dim=1)
            better = (gaps < 0.97 * rest.norm()).nonzero().flatten()
            options = ((at, *shelf.layouts[at]) for at in better[gaps[better].argsort()].tolist())
            usable = (
                at
                for at, piece, order in options
                if list(order) == sorted(order) and taken.allows(piece) and piece not in pieces
            )
            if (at := next(usable, None)) is None:
                return
            pieces.append(shelf.layouts[at][0])
            rest = rest - shelf.samples[at]
        if rest.norm() <= enough and (match := self._combined(sorted(pieces, key=str), Form.SUM, reference)):
            yield match
