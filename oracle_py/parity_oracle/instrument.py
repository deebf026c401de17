"""Routes a model's module calls, attention, rotations and cache updates past a listener."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from transformers import cache_utils

from . import handover
from .attention import defer_masks, in_linear_memory
from .precision import active, computing_in
from .routing.chooser import run_as
from .states import ModuleStates
from .weights import Weights

Forward = Callable[..., Any]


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
    @functools.wraps(forward)
    def own_code(*args: Any, **kwargs: Any) -> Any:
        precision = active.precision
        if precision and precision.hollow and path in precision.hollow.modules:
            with computing_in(replace(precision, fill=precision.hollow.fill)):
                return run_as(path, forward, *args, **kwargs)
        return run_as(path, forward, *args, **kwargs)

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


def _route_function(owner: Any, name: str, kind: str) -> None:
    function = vars(owner)[name]
    if not hasattr(function, "is_routed"):
        inner = in_linear_memory(function) if kind == "attention" else None
        setattr(owner, name, _routed_function(kind, function, inner))


class Instrumented:
    """A model that is otherwise as transformers built it."""

    def __init__(self, model: Any, absent: list[str] | None = None) -> None:
        self.model = model
        # The weights that the checkpoint lacks, which are NaN.
        self.absent = absent or []
        self.weights = Weights(model)
        defer_masks()
        handover.follow(model)
        self.modules: dict[str, Any] = dict(model.named_modules())
        for module in self.modules.values():
            # Where layers differ in a setting, transformers would refuse to say the usual value.
            if getattr(getattr(module, "config", None), "is_heterogeneous", False):
                module.config.allow_global_per_layer_attribute_access = True
        self.states = ModuleStates(self.modules.values())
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
