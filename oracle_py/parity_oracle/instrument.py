"""Routes a model's module calls, attention, rotations and cache updates past a listener."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import cache_utils

from .precision import Weights
from .routing.chooser import run_as

Forward = Callable[..., Any]

# Eager attention holds all its scores at once. Above this many it gets its queries in slices.
SCORES_PER_CALL = 1 << 24


class Listener(Protocol):
    def module(self, path: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def function(self, kind: str, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _Active(threading.local):
    listener: Listener | None = None


_active = _Active()


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    outer, _active.listener = _active.listener, listener
    try:
        yield
    finally:
        _active.listener = outer


def _routed_module(path: str, forward: Forward) -> Forward:
    own_code = functools.wraps(forward)(functools.partial(run_as, path, forward))

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _active.listener is None:
            return forward(*args, **kwargs)
        return run_as(None, _active.listener.module, path, own_code, args, kwargs)

    return call


def _routed_function(kind: str, function: Forward, inner: Forward | None = None) -> Forward:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _active.listener is None:
            return function(*args, **kwargs)
        return _active.listener.function(kind, inner or function, args, kwargs)

    call.__dict__["is_routed"] = True
    return call


def _in_query_slices(attend: Forward) -> Forward:
    def sliced(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows = max(1, SCORES_PER_CALL // max(1, query.shape[:-2].numel() * key.shape[-2]))
        if query.ndim != 4 or rows >= query.shape[2]:
            return attend(module, query, key, value, *args, **kwargs)

        def part(extra: Any, start: int) -> Any:
            per_query = isinstance(extra, Tensor) and extra.ndim == 4 and extra.shape[2] == query.shape[2]
            return extra[:, :, start : start + rows] if per_query else extra

        outputs = []
        for start in range(0, query.shape[2], rows):
            extras = {name: part(extra, start) for name, extra in kwargs.items()}
            outputs.append(attend(module, part(query, start), key, value, *(part(a, start) for a in args), **extras)[0])
        return torch.cat(outputs, dim=1), None

    return sliced


def _route_function(owner: Any, name: str, kind: str) -> None:
    function = vars(owner)[name]
    if not hasattr(function, "is_routed"):
        inner = _in_query_slices(function) if kind == "attention" else None
        setattr(owner, name, _routed_function(kind, function, inner))


class Instrumented:
    """A model that is otherwise as transformers built it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.weights = Weights(model)
        self.modules: dict[str, Any] = dict(model.named_modules())
        # Wrapping `forward` puts the listener inside every hook, so that transformers' own hooks,
        # which gather hidden states, see the substituted tensor too.
        for path, module in self.modules.items():
            module.__dict__["forward"] = _routed_module(path, module.forward)
        sources = {base.__module__ for module in self.modules.values() for base in type(module).__mro__}
        for source in filter(None, map(sys.modules.get, sources)):
            for name in list(vars(source)):
                if name == "eager_attention_forward":
                    _route_function(source, name, "attention")
                elif name.startswith("apply_") and "rotary" in name:
                    _route_function(source, name, "rotation")
        _route_function(cache_utils.Cache, "update", "cache")
