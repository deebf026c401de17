"""Pairs a file's tensors with the checkpoint's: by name where a name fits, and otherwise by value."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

from .folding import Folded, find_folding, multipliers_in
from .formats import Decoded, FileTensor, Index, coarseness
from .layouts import Layout, squeezed
from .search import Holder, Original, Search
from .source import Source
from .stored import Stored

SAMPLED_LAYERS, SAMPLED_VALUES = 5, 256
_STACK = re.compile(r"exp(ert)?s|switch|moe", re.IGNORECASE)
_NUMBER = re.compile(r"(?<=[./])[0-9]+(?=[./])|^[0-9]+(?=\.)")


def role_of(name: str) -> str:
    """What the same tensor of every layer has in common."""
    return _NUMBER.sub("*", name)


@dataclass(frozen=True)
class Part:
    """A tensor of either side, or one expert of a stack."""

    name: str
    index: Index
    shape: tuple[int, ...]
    # `None` in the checkpoint.
    tensor: FileTensor | None = None

    @property
    def numbers(self) -> tuple[int, ...]:
        """Its layer, and its expert."""
        return (*map(int, _NUMBER.findall(self.name)), *([] if self.index is ... else [self.index]))

    @property
    def role(self) -> tuple[str, tuple[int, ...]]:
        return role_of(self.name), squeezed(self.shape)


@lru_cache(maxsize=4)
def _decoded(part: Part) -> Decoded:
    assert part.tensor
    return part.tensor.decode(part.index)


@dataclass
class Pair:
    """How one part of the checkpoint lies in the file."""

    holders: list[Part]
    # `None` where the one holder is taken as it is.
    layout: Layout | None = None
    # What was changed, in words.
    changes: list[str] = field(default_factory=list)
    # For a table that was cut or padded: which of the file's rows are which of the checkpoint's.
    rows: tuple[slice, slice] | None = None
    # The value of the rows that its layout lacks.
    fill: float = 0.0
    folded: Folded | None = None

    def used(self) -> list[Part]:
        return [self.holders[piece.holder] for piece in self.layout.pieces] if self.layout else self.holders

    def decode(self, original: Stored) -> Decoded:
        if self.layout:
            decoded = self.layout.gather(
                {piece.holder: _decoded(self.holders[piece.holder]) for piece in self.layout.pieces}, self.fill
            )
        else:
            decoded = _decoded(self.holders[0])
        if self.folded:
            decoded = replace(decoded, values=decoded.values / self.folded.factors[:, None], gains=self.folded.gains)
        values = decoded.values
        if self.rows:
            values = original.values().astype(np.float32)
            values[self.rows[1]] = decoded.values[self.rows[0]]
        is_flat = 1 in (len(squeezed(values.shape)), len(squeezed(original.shape))) and values.size == original.raw.size
        fits = is_flat or squeezed(values.shape) == squeezed(original.shape)
        return replace(decoded, values=values.reshape(original.shape) if fits else values)


class Pairing:
    """With `is_known`, parity knows the runtime's layout, so a tensor that a name pairs is taken as it is."""

    def __init__(self, tensors: list[FileTensor], source: Source, *, is_known: bool) -> None:
        self._source, self._is_known = source, is_known
        self.pairs: dict[Part, Pair] = {}
        # The checkpoint's parts that the file has only some rows of.
        self.cut_short: dict[Part, Pair] = {}
        self._multipliers = multipliers_in({} if is_known else source.text_config)
        self._named: dict[Part, Part] = {}
        self._read: set[Part] = set()
        shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
        shapes |= {name: source.original(name).shape for tensor in tensors for name in tensor.names}
        self.originals = {name: self._parts(name, shape) for name, shape in shapes.items()}
        self._held = [part for tensor in tensors for part in self._parts(tensor.stored_as, tensor.shape, tensor)]
        self._follow_names(tensors)
        # A name is trusted where the sizes agree, so that a swap is a fault and not a layout.
        self._bound = {own: held for own, held in self._named.items() if math.prod(own.shape) == math.prod(held.shape)}
        self._bound_holders = set(self._bound.values())

        for own, held in self._named.items():
            if pair := self._folded(own, held) or self._plain(own, held) or self._resized(own, held):
                self._add(own, pair)
        self._search_each_layer()
        self._search_everywhere()
        for own, held in self._named.items():
            if own not in self.pairs and own not in self.cut_short and held not in self._read:
                self._add(own, Pair([held]))
        self._place_constants()

    def _parts(self, name: str, shape: tuple[int, ...], tensor: FileTensor | None = None) -> list[Part]:
        is_stacked = len(shape) > 2 or (len(shape) == 2 and "bias" in name)
        is_stack = is_stacked and shape[0] == self._source.experts() and _STACK.search(name)
        if is_stack or (tensor and len(tensor.names) > 1):
            return [Part(name, expert, shape[1:], tensor) for expert in range(shape[0])]
        return [Part(name, ..., shape, tensor)]

    def _follow_names(self, tensors: list[FileTensor]) -> None:
        for tensor in (tensor for tensor in tensors if tensor.names):
            owns = [part for name in tensor.names for part in self.originals[name]]
            helds = self._parts(tensor.stored_as, tensor.shape, tensor)
            if len(tensor.names) == 1 and len(owns) != len(helds):
                # Only one side looks like a stack, so neither is taken apart.
                name, whole = tensor.names[0], Part(tensor.stored_as, ..., tensor.shape, tensor)
                owns = self.originals[name] = [Part(name, ..., self._source.original(name).shape)]
                self._held = [part for part in self._held if part not in helds] + [whole]
                helds = [whole]
            self._named |= dict(zip(owns, helds, strict=False))

    def _values(self, own: Part) -> Stored:
        return self._source.original(own.name)[own.index]

    def _add(self, own: Part, pair: Pair) -> None:
        self.pairs[own] = pair
        self._read.update([] if pair.layout else pair.holders)

    def _folded(self, own: Part, held: Part) -> Pair | None:
        if not self._multipliers or len(own.shape) != 2 or own.shape != held.shape:
            return None
        folded = find_folding(self._values(own).values(), _decoded(held), self._multipliers)
        return Pair([held], changes=["times the config's multipliers"], folded=folded) if folded else None

    def _plain(self, own: Part, held: Part) -> Pair | None:
        shape = squeezed(own.shape)
        if own not in self._bound or (len(shape) > 2 and shape != squeezed(held.shape)):
            return None
        # No converter reorders a vocabulary.
        is_table = not own.numbers and len(shape) == 2 and shape == squeezed(held.shape)
        return Pair([held]) if self._is_known or is_table or 0 in shape else None

    def _resized(self, own: Part, held: Part) -> Pair | None:
        """A vocabulary may gain or lose its padding, and a table of positions may lose the rows before the first."""
        if own.numbers or own in self._bound or not own.shape or own.shape[1:] != held.shape[1:] or not held.shape:
            return None
        lost = own.shape[0] - held.shape[0]
        if lost < 0 and not _decoded(held).values[lost:].any():
            return Pair([held], rows=(slice(lost), slice(None)))
        if 0 < lost <= own.shape[0] - self._source.tokens() and "position" not in own.name:
            return Pair([held], changes=["cut"], rows=(slice(None), slice(-lost)))
        if "position" in own.name and lost == (self._source.text_config.get("pad_token_id") or 0) + 1:
            return Pair([held], changes=["cut"], rows=(slice(None), slice(lost, None)))
        return None

    def _left(self) -> tuple[list[Part], list[Part]]:
        owns = [
            own
            for parts in self.originals.values()
            for own in parts
            if own not in self.pairs and own not in self.cut_short
        ]
        return [own for own in owns if 0 not in own.shape], [
            held for held in self._held if held not in self._read and 0 not in held.shape
        ]

    def _search_each_layer(self) -> None:
        """Layers that have the same tensors left share one layout."""
        (owns, helds), partners = self._left(), {held: own for own, held in self._bound.items()}
        layers: dict[tuple[int, ...], tuple[list[Part], list[Part]]] = defaultdict(lambda: ([], []))
        for own in sorted(owns, key=lambda own: own.role):
            layers[own.numbers][0].append(own)
        for held in sorted(helds, key=lambda held: held.role):
            layers[partners.get(held, held).numbers][1].append(held)
        kinds = defaultdict(list)
        for _, layer in sorted(layers.items(), key=lambda layer: layer[0]):
            kinds[tuple(tuple(part.role for part in side) for side in layer)].append(layer)
        for alike in kinds.values():
            self._search(alike)

    def _search_everywhere(self) -> None:
        """For tensors whose names have other numbers in the file, or none."""
        owns, helds = self._left()
        owns, helds = (
            [own for own in owns if own not in self._bound],
            [held for held in helds if held not in self._bound_holders],
        )
        self._search(
            [(owns, [held for held in helds if held.tensor and (not held.tensor.is_optional or len(held.shape) == 1)])]
        )

    def _numbers_by_role(self) -> dict[tuple[bool, str], set[tuple[int, ...]]]:
        found = defaultdict(set)
        for part in (*self._held, *(own for parts in self.originals.values() for own in parts)):
            found[part.tensor is None, part.role[0]].add(part.numbers)
        return found

    def _search(self, layers: list[tuple[list[Part], list[Part]]]) -> None:
        owns, helds = layers[0]
        if not owns or not helds:
            return
        numbers = self._numbers_by_role()

        def may_hold(at: int, index: int) -> bool:
            own, held = owns[at], helds[index]
            if own in self._bound or held in self._bound_holders:
                return self._bound.get(own) == held
            # Where both sides count alike, a tensor under another number is a fault.
            return own.numbers == held.numbers or numbers[True, own.role[0]] != numbers[False, held.role[0]]

        sampled = [layers[at] for at in np.unique(np.linspace(0, len(layers) - 1, SAMPLED_LAYERS).astype(int))]
        originals = [self._original(own, [layer[0][at] for layer in sampled]) for at, own in enumerate(owns)]
        holders = [
            Holder([partial(_decoded, layer[1][at]) for layer in sampled], squeezed(held.shape))
            for at, held in enumerate(helds)
        ]
        layouts = Search(originals, holders, may_hold).run()
        for own_parts, held_parts in layers:
            self._read.update(held for held, holder in zip(held_parts, holders, strict=True) if holder.is_used_up())
            for at, layout in layouts.items():
                if layout.is_whole:
                    changes = layout.changes() or ([] if own_parts[at] in self._bound else ["renamed"])
                    self._add(own_parts[at], Pair(held_parts, layout, changes))
                elif own_parts[at] not in self._bound:
                    self.cut_short[own_parts[at]] = Pair(held_parts, layout)

    def _original(self, own: Part, layers: list[Part]) -> Original:
        # A square matrix that keeps its name and is transposed is a common fault, and no known layout.
        may_turn = (
            own not in self._bound or own.index is not ... or squeezed(own.shape) != squeezed(self._bound[own].shape)
        )
        is_norm = bool(re.search(r"norm|\bln", own.name, re.IGNORECASE))
        return Original(list(map(self._values, layers)), squeezed(own.shape), is_norm=is_norm, may_turn=may_turn)

    def _place_constants(self) -> None:
        """A tensor that is one number throughout has no values to pair it by. It stands for what its layer lacks."""
        owns, helds = self._left()
        lacking = defaultdict(list)
        for own in (*owns, *self.cut_short):
            lacking[own.numbers].append(own)
        for held in (held for held in helds if held.numbers and held.tensor and not held.tensor.is_optional):
            fitting = [own for own in lacking[held.numbers] if set(squeezed(held.shape)) & set(own.shape)]
            fitting = [own for own in fitting if math.prod(own.shape) % math.prod(held.shape) == 0]
            if fitting and np.ptp(_decoded(held).values) == 0:
                self._read.add(held)
                for own in (own for own in fitting if own not in self.pairs):
                    filled = replace(_decoded(held), values=np.broadcast_to(_decoded(held).values.flat[0], own.shape))
                    stand_in = FileTensor(held.name, own.shape, partial(lambda filled, _: filled, filled))
                    self.pairs[own] = Pair([Part(held.name, ..., own.shape, stand_in)])
                    if own in self.cut_short:
                        self.pairs[own] = replace(self.cut_short[own], fill=filled.values.flat[0])

    def decode(self, name: str) -> Decoded:
        """The file's values for a tensor all of whose parts are paired."""
        parts = [self.pairs[own].decode(self._values(own)) for own in self.originals[name]]
        if self.originals[name][0].index is ...:
            return parts[0]
        coarsest = max(parts, key=lambda part: coarseness(part.rounding))
        others = {
            rounding: np.stack([part.others.get(rounding, np.zeros_like(mask)) for part in parts])
            for rounding, mask in coarsest.others.items()
        }
        gains = None
        if any(part.gains is not None for part in parts):
            gains = np.concatenate([np.ones(len(part.values)) if part.gains is None else part.gains for part in parts])
        return replace(coarsest, values=np.stack([part.values for part in parts]), others=others, gains=gains)

    def _is_a_copy(self, held: Part) -> bool:
        """Of a tensor that is paired. Tied weights are stored again under each name."""
        values = _decoded(held).values
        places = np.arange(0, values.size, values.size // SAMPLED_VALUES + 1)

        def gap(own: Part) -> float:
            original = self._values(own)
            return float(np.abs(Stored(original.dtype, original.raw.flat[places]).values() - values.flat[places]).sum())

        nearest = min((own for own in self.pairs if math.prod(own.shape) == values.size), key=gap, default=None)
        others = self.pairs[nearest].used() if nearest else []
        return any(other != held and np.array_equal(_decoded(other).values.ravel(), values.ravel()) for other in others)

    def unread(self) -> list[str]:
        """The file's tensors that stand for none of the checkpoint's."""
        left = [held for held in self._left()[1] if held.tensor and not held.tensor.is_optional]
        return list(dict.fromkeys(held.name for held in left if not self._is_a_copy(held)))
