"""What a cache keeps for each layer, whatever its class: keys and values, convolution windows, recurrent states."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import cache_utils

from ...protocol.stages import CROSS_PREFIX
from ..base import Caches, Slot
from .hooks import keep_sliding_history

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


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


def _layer_count(cache: Any) -> int:
    halves = _halves(cache).values()
    lists = [entries for half in halves for entries in (getattr(half, "layers", ()), *_by_layer(half).values())]
    return max(map(len, lists), default=0)


class TransformersCaches(Caches):
    def __init__(self, generator: Any) -> None:
        """`generator` is the module whose `forward` makes the later steps."""
        parameters = inspect.signature(generator.forward).parameters
        # A robot's policy has a `state` too, which is an input like any other.
        is_input = "state" in parameters and "list" not in str(parameters["state"].annotation).lower()
        names = (name for name in CACHE_NAMES if name in parameters and not (is_input and name == "state"))
        self.argument = next(names, None)

    def is_cache(self, value: object) -> bool:
        return isinstance(value, cache_utils.Cache)

    def is_argument(self, name: object, value: object) -> bool:
        """Some recurrent models keep a bare list of tensors."""
        return self.is_cache(value) or (name in CACHE_NAMES and isinstance(value, list))

    def returned(self, output: object) -> Any:
        fields = dict(output) if isinstance(output, dict) else {}
        return next((fields[name] for name in CACHE_NAMES if name in fields), None)

    def states_of(self, cache: Any, layer: int) -> dict[str, Slot]:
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

    def all_states(self, cache: Any) -> Iterator[tuple[int, str, Slot]]:
        for layer in range(_layer_count(cache)):
            yield from ((layer, name, slot) for name, slot in self.states_of(cache, layer).items())

    def keep_history(self, cache: Any) -> None:
        for half in _halves(cache).values():
            for layer in getattr(half, "layers", ()):
                keep_sliding_history(layer)
