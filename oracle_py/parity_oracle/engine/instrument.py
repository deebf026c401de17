"""Routes a model's module calls, attention, rotations and cache updates past a listener."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from ..backends.base import Backend, FunctionKind
from . import structure
from .attention import in_linear_memory, is_mask_deferred
from .precision import active, computing_in
from .routing.chooser import run_as
from .states import ModuleStates
from .tables import has_tables, keeping_aside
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
        if precision and precision.shape_only and path in precision.shape_only.modules:
            with computing_in(replace(precision, fill=precision.shape_only.fill)):
                return run_as(path, forward, *args, **kwargs)
        return run_as(path, forward, *args, **kwargs)

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _active.listener is None:
            return forward(*args, **kwargs)
        return run_as(None, _active.listener.module, path, own_code, args, kwargs)

    return call


def _routed_function(kind: FunctionKind, function: Forward) -> Forward:
    inner = in_linear_memory(function) if kind == "attention" else function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _active.listener is None:
            return function(*args, **kwargs)
        return _active.listener.function(kind, inner, args, kwargs)

    return call


class InstrumentedModel:
    """A model that is otherwise as its backend built it."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.model = backend, backend.model
        self.weights = Weights(backend)
        self.modules: dict[str, Any] = {}
        self.states = ModuleStates(self.model.modules())
        self._adopt_new_modules()
        backend.defer_masks(is_mask_deferred)
        backend.route_functions(_routed_function)
        # Of every list of modules, and the repeated layers: the outermost of those.
        self.list_members = structure.members_of_lists(self.modules, backend.block_lists)
        self.blocks = structure.outermost(self.list_members)
        self.heads = structure.heads(self.modules, backend.output_embeddings(), self.blocks)
        self.float_pickers = {path for path, module in self.modules.items() if structure.picks_rows_by_floats(module)}

    def _adopt_new_modules(self) -> None:
        for path, module in self.model.named_modules():
            if path not in self.modules:
                self.modules[path] = module
                self.weights.follow(path, module)
                forward = keeping_aside(self.states.tables, path, module) if has_tables(module) else module.forward
                # Wrapping `forward` puts the listener inside every hook, so that a library's own hooks,
                # which gather hidden states, see the substituted tensor too.
                vars(module)["forward"] = _routed_module(path, forward)

    def load_addition(self) -> None:
        if addition := self.backend.addition:
            self.model.add_module(addition.member, addition.load())
            self.backend.addition = None
            self._adopt_new_modules()
