"""A dump's tensors that have no place yet, and which of them is nearest to one of the model's."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.tensors import HeldTensor, read

# Of each tensor, this many elements stay in memory. Only the few that are nearest by those are read again.
SAMPLES = 256
READ_AGAIN = 3
MOST_AXES = 4


@dataclass(frozen=True)
class Piece:
    """A tensor of the dump, or one of the layers that it stacks."""

    source: str
    layer: int | None = None

    @property
    def name(self) -> str:
        return self.source if self.layer is None else f"{self.source}.{self.layer}"


@dataclass(frozen=True)
class Match:
    piece: Piece
    # The order of its axes in which its elements run as the model's do.
    order: tuple[int, ...]
    # The median row's relative error.
    error: float


def row_error(port: Tensor, reference: Tensor) -> float:
    port, reference = (side.float().reshape(-1, reference.shape[-1]) for side in (port, reference))
    errors = (port - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)
    return float(errors.nan_to_num(math.inf, math.inf).median())


def _sample(tensor: Tensor) -> Tensor:
    places = torch.randint(tensor.numel(), (SAMPLES,), generator=torch.Generator().manual_seed(0))
    return tensor.take(places).float().nan_to_num(0, 0, 0)


def _orders(shape: torch.Size) -> Iterator[tuple[int, ...]]:
    """As it is, first. Axes of length 1 stay where they are."""
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    for moved in itertools.permutations(moving) if len(moving) <= MOST_AXES else [tuple(moving)]:
        places = dict(zip(moving, moved, strict=True))
        yield tuple(places.get(axis, axis) for axis in range(len(shape)))


class Pool:
    def __init__(self, tensors: dict[str, HeldTensor], layers: int) -> None:
        """`layers` is how many blocks the model has, which tells a stack of their outputs."""
        self.tensors = tensors
        self.integers: dict[str, Tensor] = {}
        self.shapes: dict[Piece, torch.Size] = {}
        layouts: dict[int, list[tuple[Piece, tuple[int, ...], Tensor]]] = defaultdict(list)
        for name, held in tensors.items():
            tensor = read(held)
            if not tensor.numel() or tensor.is_complex():
                continue
            if not tensor.is_floating_point():
                self.integers[name] = tensor.long()
                continue
            is_stack = tensor.ndim > 2 and len(tensor) - layers in (0, 1, 2)
            stacked = {Piece(name, at): layer for at, layer in enumerate(tensor.float() if is_stack else ())}
            for piece, values in ({Piece(name): tensor.float()} | stacked).items():
                self.shapes[piece] = values.shape
                layouts[values.numel()] += [
                    (piece, order, _sample(values.permute(order))) for order in _orders(values.shape)
                ]
        self._layouts = {size: [(piece, order) for piece, order, _ in found] for size, found in layouts.items()}
        self._samples = {size: torch.stack([sample for _, _, sample in found]) for size, found in layouts.items()}

    def values(self, piece: Piece, order: tuple[int, ...] | None = None) -> Tensor:
        tensor = read(self.tensors[piece.source]).float()
        tensor = tensor if piece.layer is None else tensor[piece.layer]
        return tensor if order is None else tensor.permute(order)

    def free(self, size: int, taken: set[Piece]) -> set[Piece]:
        """A stack is used whole or by its layers, and never both."""
        split = {piece.source for piece in taken if piece.layer is not None}
        pieces = {piece for piece, _ in self._layouts.get(size, ())} - taken
        return {
            piece
            for piece in pieces
            if Piece(piece.source) not in taken and not (piece.layer is None and piece.source in split)
        }

    def nearest(self, reference: Tensor, taken: set[Piece], count: int = READ_AGAIN) -> list[Match]:
        """The nearest first. A tensor may come several times, in other layouts."""
        size = reference.numel()
        if not (free := self.free(size, taken)):
            return []
        gaps = (self._samples[size] - _sample(reference)).abs().mean(1)
        layouts = (self._layouts[size][at] for at in gaps.argsort(stable=True).tolist())
        chosen = itertools.islice(((piece, order) for piece, order in layouts if piece in free), count)
        matches = [Match(piece, order, row_error(self.values(piece, order), reference)) for piece, order in chosen]
        return sorted(matches, key=lambda match: match.error)
