"""The parts of a dumped tensor that may each be one of the model's: a layer of a stack, or a cut along an axis."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...engine.instrument import InstrumentedModel

RANKS = (2, 4, 8)
# A row is padded to a multiple of this, and to at most twice its width.
ALIGNMENT = 8


@dataclass(frozen=True)
class Cut:
    axis: int
    # The last may be -1, for the rest.
    sizes: tuple[int, ...]
    index: int
    # Whether the other part is padding along the tokens.
    is_of_tokens: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        rest = tensor.shape[self.axis] - sum(size for size in self.sizes if size > 0)
        return tensor.split([rest if size < 0 else size for size in self.sizes], self.axis)[self.index]


@dataclass(frozen=True)
class Piece:
    """A tensor of the dump, or a part of it."""

    source: str
    layer: int | None = None
    cuts: tuple[Cut, ...] = ()

    @property
    def name(self) -> str:
        """As a map calls it."""
        numbers = [*([] if self.layer is None else [self.layer]), *(cut.index for cut in self.cuts)]
        return ".".join([self.source, *map(str, numbers)])

    @property
    def cutting(self) -> object:
        """Two pieces of one tensor can both be used only if this is equal."""
        return self.layer is None, [(cut.axis, cut.sizes) for cut in self.cuts]

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor if self.layer is None else tensor[self.layer]
        for cut in self.cuts:
            tensor = cut.of(tensor)
        return tensor


def _matrix_shape(module: nn.Module) -> tuple[int, int] | None:
    """Inputs and outputs. `nx` and `nf` are GPT-2's names."""
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features", "nx", "nf")]
    known = [size for size in sizes if isinstance(size, int)]
    return (known[0], known[1]) if len(known) == 2 else None


class Cutter:
    """Knows the widths of the model's tensors, and which of them a port may have fused."""

    def __init__(self, oracle: InstrumentedModel) -> None:
        self._layers = len(oracle.blocks)
        self._widths: set[int] = set()
        self._fused: dict[int, set[tuple[int, ...]]] = {}
        for module in oracle.modules.values():
            shapes = list(filter(None, map(_matrix_shape, module.children())))
            self._widths.update(size for shape in shapes for size in shape)
            for count in (2, 3):
                for group in itertools.permutations(shapes, count) if len(shapes) <= 8 else ():
                    for ranks in (1, *RANKS) if len({inputs for inputs, _ in group}) == 1 else ():
                        if not any(outputs % ranks for _, outputs in group):
                            sizes = tuple(outputs // ranks for _, outputs in group)
                            self._fused.setdefault(sum(sizes), set()).add(sizes)

    def layers_of(self, name: str, shape: torch.Size) -> list[Piece]:
        """A stack may begin with the embedding, and end with the last norm."""
        is_stack = len(shape) > 2 and shape[0] - self._layers in (0, 1, 2)
        return [Piece(name, layer) for layer in range(shape[0] if is_stack else 0)]

    def _along_channels(self, shape: torch.Size) -> Iterator[Cut]:
        axis, width = len(shape) - 1, shape[-1]
        for sizes in sorted(self._fused.get(width, ())):
            yield from (Cut(axis, sizes, index) for index in range(len(sizes)))
        if width not in self._widths and width % ALIGNMENT == 0:
            yield from (Cut(axis, (known, -1), 0) for known in sorted(self._widths) if known < width <= 2 * known)

    def _along_tokens(self, shape: torch.Size, counts: set[int]) -> Iterator[Cut]:
        least = min(self._widths, default=1) // max(RANKS)
        for axis, size in enumerate(shape) if counts.isdisjoint(shape) else ():
            for count in (count for count in counts if 1 < count < size and shape.numel() // size >= max(least, 2)):
                yield Cut(axis, (count, -1), 0, is_of_tokens=True)
                yield Cut(axis, (-1, count), 1, is_of_tokens=True)

    def cuts_of(self, name: str, shape: torch.Size, counts: set[int]) -> Iterator[Piece]:
        """`counts` are the numbers of tokens that a tensor may have along an axis."""
        channels = [(), *((cut,) for cut in self._along_channels(shape))] if shape else []
        tokens = [(), *((cut,) for cut in self._along_tokens(shape, counts))]
        for first, second in itertools.product(tokens, channels):
            if (first or second) and not (first and second and first[0].axis == second[0].axis):
                yield Piece(name, None, (*first, *second))
