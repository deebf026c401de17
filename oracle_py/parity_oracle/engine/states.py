"""What a model keeps from one call to the next: in its modules' attributes, and in its cache."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Caches, Slot
from ..protocol.stages import has_token_rows
from .tables import Rewrites

_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class States:
    """What one pass has left in the modules."""

    attributes: dict[int, Any] = field(default_factory=dict)
    tables: dict[str, Rewrites] = field(default_factory=dict)


class ModuleStates:
    """Some layers keep a state or a table in their own attributes, which every pass would otherwise share."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self._slots = [
            Slot(vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if name not in _TORCHS_OWN
            and (value is None or (type(value) is dict and not value and not name.startswith("_")))
        ]
        self.tables: dict[str, Rewrites] = {}

    def _attributes(self) -> dict[int, Any]:
        held = enumerate(slot.holder.get(slot.key) for slot in self._slots)
        return {at: value for at, value in held if value is not None and _holds_floats(value)}

    def read(self) -> States:
        return States(self._attributes(), dict(self.tables))

    def write(self, states: States | None) -> None:
        """With None, the modules are as they were loaded."""
        states = states or States()
        for at, held in (self._attributes() | states.attributes).items():
            slot, wanted = self._slots[at], states.attributes.get(at)
            slot.holder[slot.key] = dict(wanted or {}) if type(held) is dict else wanted
        self.tables.clear()
        self.tables.update(states.tables)


def _holds_floats(value: Any) -> bool:
    members = value.values() if type(value) is dict else [value]
    return any(isinstance(member, Tensor) and member.is_floating_point() for member in members)


def snapshot(caches: Caches, cache: Any) -> Any:
    """A copy that later steps leave as it is. Keys and values are only ever replaced, so those are shared."""
    shared = [slot.get() for _, name, slot in caches.all_states(cache) if has_token_rows(name)]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared})


def cast_cache(caches: Caches, cache: Any, dtype: torch.dtype) -> None:
    """Other states stay as they are, since models keep some in f32 whatever they compute in."""
    for _, name, slot in caches.all_states(cache):
        if has_token_rows(name):
            slot.set(slot.get().to(dtype))
