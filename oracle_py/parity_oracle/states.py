"""What a cache keeps for each layer, whatever its class: keys and values, convolution windows, recurrent states."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

KEYS_AND_VALUES = ("keys", "values")
CROSS_PREFIX = "cross_"
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class Slot:
    """The place of one tensor: an entry of a list, of a dict, or of an object's attributes."""

    holder: Any
    key: Any

    def get(self) -> Tensor:
        tensor: Tensor = self.holder[self.key]
        return tensor

    def set(self, tensor: Tensor) -> None:
        if isinstance(self.holder, tuple):
            self.get().copy_(tensor)
        else:
            self.holder[self.key] = tensor


def is_cache(value: Any) -> bool:
    return isinstance(value, cache_utils.Cache)


def is_cache_argument(name: Any, value: Any) -> bool:
    """Some recurrent models keep a bare list of tensors."""
    return is_cache(value) or (name in CACHE_NAMES and isinstance(value, list))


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


def _slots(name: str, holder: Any, key: Any) -> Iterator[tuple[str, Slot]]:
    value = holder[key]
    if isinstance(value, Tensor):
        if value.ndim >= 2 and value.numel() and value.is_floating_point():
            yield name, Slot(holder, key)
    elif isinstance(value, dict | list | tuple):
        members = list(value if isinstance(value, dict) else range(len(value)))
        for member in members:
            yield from _slots(name if len(members) == 1 else f"{name}.{member}", value, member)


def _halves(cache: Any) -> dict[str, Any]:
    if hasattr(cache, "self_attention_cache"):
        return {"": cache.self_attention_cache, CROSS_PREFIX: cache.cross_attention_cache}
    return {} if cache is None else {"": cache}


def _by_layer(cache: Any) -> dict[str, Any]:
    """Some caches keep a list or dict of their own, with an entry for each layer."""
    held = vars(cache).items() if hasattr(cache, "__dict__") else ()
    return {name: value for name, value in held if name != "layers" and isinstance(value, list | dict)}


def layer_count(cache: Any) -> int:
    halves = _halves(cache).values()
    lists = [entries for half in halves for entries in (getattr(half, "layers", ()), *_by_layer(half).values())]
    return max(map(len, lists), default=0)


def states_of(cache: Any, layer: int) -> dict[str, Slot]:
    """By the attribute's name, followed by the member's where it has several."""
    found: dict[str, Slot] = {}
    for prefix, half in _halves(cache).items():
        layers = getattr(half, "layers", ())
        attributes = vars(layers[layer]) if layer < len(layers) else {}
        for name in attributes:
            found.update(_slots(prefix + name, attributes, name))
        for name, entries in _by_layer(half).items():
            if layer in (entries if isinstance(entries, dict) else range(len(entries))):
                found.update(_slots(prefix + name, entries, layer))
    return found


def all_states(cache: Any) -> Iterator[tuple[int, str, Slot]]:
    for layer in range(layer_count(cache)):
        yield from ((layer, name, slot) for name, slot in states_of(cache, layer).items())


def has_token_rows(state: str) -> bool:
    """Whether the state has one row for each token, on its last axis but one."""
    return state.removeprefix(CROSS_PREFIX) in KEYS_AND_VALUES


def snapshot(cache: Any) -> Any:
    """A copy that later steps leave as it is. Keys and values are only ever replaced, so those are shared."""
    shared = [slot.get() for _, name, slot in all_states(cache) if has_token_rows(name)]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in shared})


def cast_cache(cache: Any, dtype: torch.dtype) -> None:
    """Other states stay as they are, since models keep some in f32 whatever they compute in."""
    for _, name, slot in all_states(cache):
        if has_token_rows(name):
            slot.set(slot.get().to(dtype))


def keep_history(cache: Any) -> None:
    """Makes sliding layers hold every token, though they attend to no more than before."""
    for half in _halves(cache).values():
        for layer in getattr(half, "layers", ()):
            if type(layer) is cache_utils.DynamicSlidingWindowLayer:
                layer.record_past = True
