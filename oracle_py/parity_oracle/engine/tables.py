"""Tables that a module rewrites as it runs, such as a dynamic RoPE's frequencies once a sequence has outgrown them.

A change lasts only while the module runs, and is then kept aside. So no pass or trace meets another's table.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .weights import Buffers

_ABSENT = object()


@dataclass
class Rewrites:
    """Each list has an item for each of the module's dicts."""

    made_from: list[dict[str, Any]]
    changes: list[dict[str, Any]]


def has_tables(module: nn.Module) -> bool:
    """Only a leaf counts, since other passes run while a parent waits for its children."""
    return bool(module._non_persistent_buffers_set) and next(module.children(), None) is None


def _differences(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    values = {name: now.get(name, _ABSENT) for name in now.keys() | before.keys()}
    return {name: value for name, value in values.items() if value is not before.get(name, _ABSENT)}


def _put(holder: dict[str, Any], entries: dict[str, Any]) -> None:
    """By dict's own methods, since `Buffers` converts what passes through it."""
    for name, value in entries.items():
        if value is _ABSENT:
            dict.pop(holder, name, None)
        else:
            dict.__setitem__(holder, name, value)


def keeping_aside(rewrites: dict[str, Rewrites], path: str, module: nn.Module) -> Callable[..., Any]:
    """The module's `forward`, which starts from `rewrites[path]` and leaves its changes there."""
    forward, buffers = module.forward, module._buffers
    assert isinstance(buffers, Buffers)
    holders = [vars(module), buffers, buffers.exact]

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        loaded = [dict.copy(holder) for holder in holders]
        earlier = rewrites.pop(path, None)
        # Under a hypothesis that edits the module, it makes its tables anew.
        if earlier and not any(map(_differences, loaded, earlier.made_from)):
            for holder, entries in zip(holders, earlier.changes, strict=True):
                _put(holder, entries)
        try:
            return forward(*args, **kwargs)
        finally:
            changes = [_differences(dict.copy(holder), before) for holder, before in zip(holders, loaded, strict=True)]
            if any(changes):
                rewrites[path] = Rewrites(loaded, changes)
            for holder, before, changed in zip(holders, loaded, changes, strict=True):
                _put(holder, {name: before.get(name, _ABSENT) for name in changed})

    return call
