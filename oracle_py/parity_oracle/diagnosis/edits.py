"""The few ways in which a hypothesis alters the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..engine.change import Around, Change
from ..engine.taps import selected, with_selected
from ..engine.watcher import first_tensor
from .context import StageContext


@contextmanager
def _entry(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    had, held = key in table, dict.get(table, key)
    dict.__setitem__(table, key, value)
    try:
        yield
    finally:
        if had:
            dict.__setitem__(table, key, held)
        else:
            dict.__delitem__(table, key)


def attribute(owner: Any, name: str, value: Any) -> Callable[[], Any]:
    """Past the owner's own checks, since a config refuses values that a port may well have."""
    return partial(_entry, vars(owner), getattr(owner, "attribute_map", {}).get(name, name), value)


def with_attributes(context: StageContext, places: list[tuple[str, str]], value: Any) -> Change:
    """`places` are modules' paths, each with an attribute's name."""
    patches = [attribute(context.modules[path], name, value) for path, name in places]
    return Change(patches=patches, patched=[path for path, _ in places])


def stored(context: StageContext, name: str) -> Tensor:
    """A weight or a buffer by its name in the checkpoint, as the oracle reads it."""
    path, _, key = name.rpartition(".")
    module = context.modules[path]
    reference: Any = dict.get(module._parameters, key, dict.get(module._buffers, key))
    overlay: dict[int, Tensor] = context.script.oracle.weights.overlay
    return overlay.get(id(reference), reference).detach()


@contextmanager
def _weight(weights: Any, reference: Tensor, make: Callable[[], Tensor]) -> Iterator[None]:
    with _entry(weights.overlay, id(reference), make().contiguous()):
        yield


@contextmanager
def buffer(module: Any, key: str, make: Callable[[], Tensor]) -> Iterator[None]:
    other = make()
    with _entry(module._buffers, key, other.float()), _entry(module._buffers.exact, key, other):
        yield


def with_tensors(context: StageContext, makers: Mapping[str, Callable[[], Tensor]]) -> Change:
    """By name in the checkpoint. Each tensor is made only while it is needed."""
    patches: list[Callable[[], Any]] = []
    for name, make in makers.items():
        path, _, key = name.rpartition(".")
        reference = dict.get(context.modules[path]._parameters, key)
        if reference is None:
            patches.append(partial(buffer, context.modules[path], key, make))
        else:
            patches.append(partial(_weight, context.script.oracle.weights, reference, make))
    return Change(patches=patches, patched=[name.rpartition(".")[0] for name in makers])


def tensor_gain(context: StageContext, paths: list[str], key: str, factor: float) -> Change:
    """On each module's `weight` or `bias`."""
    names = (f"{path}.{key}" for path in paths)
    return with_tensors(context, {name: partial(stored(context, name).double().mul, factor) for name in names})


def on_output(edit: Callable[[Tensor, Any], Tensor]) -> Around:
    """`edit` gets a module's first output and its first input."""

    def call(forward: Any, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        reference = selected(output, "output")
        return (
            output
            if reference is None
            else with_selected(output, "output", edit(reference, first_tensor(args, kwargs)))
        )

    return call


def gain(paths: list[str], factor: float) -> Change:
    return Change(dict.fromkeys(paths, on_output(lambda reference, _: reference * factor)))


def steeper(activations: list[str], factor: float) -> Change:
    return Change(dict.fromkeys(activations, lambda forward, x: forward(x * factor) / factor))
