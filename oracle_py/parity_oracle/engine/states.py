"""What a model keeps from one call to the next: in its modules' attributes, and in its cache."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..backends.base import Caches, Slot
from ..protocol.stages import has_token_rows


class ModuleStates:
    """Some layers keep a state or a table in their own attributes, which every pass would otherwise share."""

    def __init__(self, modules: Iterable[Any]) -> None:
        self._slots = [
            Slot(vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if value is None or (type(value) is dict and not value and not name.startswith("_"))
        ]

    def read(self) -> dict[int, Any]:
        held = enumerate(slot.holder.get(slot.key) for slot in self._slots)
        return {at: value for at, value in held if value is not None and _holds_floats(value)}

    def write(self, states: dict[int, Any]) -> None:
        for at, held in (self.read() | states).items():
            slot = self._slots[at]
            slot.holder[slot.key] = dict(states.get(at, {})) if type(held) is dict else states.get(at)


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
