"""Hypotheses that a norm or an activation is applied at another point of its block."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ...engine.activations import is_activation
from ...engine.change import Change
from ...engine.watcher import first_tensor
from .. import edits
from ..context import StageContext, alone_and_in_groups, role_of
from ..hypothesis import Hypothesis, Rank
from ..own_code import ARITHMETIC, ChildCall, OwnCode, Step
from .layers import epsilon_name

# Among the calls and steps of its block whose shape it can take, a module may be so many places late.
DELAYS = (-1, 1, 2)


class _Moved:
    """A module that does nothing in its own place."""

    def __init__(self, context: StageContext, path: str) -> None:
        self._module, self._is_applying = context.modules[path], False
        self.skipped = Change({path: lambda forward, x: forward(x) if self._is_applying else x})

    def apply(self, x: Tensor) -> Tensor:
        self._is_applying = True
        try:
            return self._module.forward(x)
        finally:
            self._is_applying = False


def _is_movable(context: StageContext, path: str) -> bool:
    module, call = context.modules[path], context.calls.get(path)
    if not call or len(call.args) != 1 or call.kwargs or not isinstance(call.output, Tensor):
        return False
    is_norm = bool(epsilon_name(module)) and next(module.children(), None) is None
    return (is_norm or is_activation(module)) and call.output.shape == call.args[0].shape


def _on_input(edit: Callable[[Tensor], Tensor], forward: Any, *args: Any, **kwargs: Any) -> Any:
    first = first_tensor(args, kwargs)
    assert first is not None
    edited = edit(first)

    def given(value: Any) -> Any:
        return edited if value is first else value

    return forward(*map(given, args), **{name: given(value) for name, value in kwargs.items()})


def _target(context: StageContext, code: OwnCode, own: ChildCall, delay: int) -> Step | ChildCall | None:
    def suits(shape: torch.Size | None) -> bool:
        return shape == own.shape or (shape is not None and is_activation(context.modules[own.path]))

    events = [event for event in code.events if event.holder == own.holder]
    events = [event for event in events if isinstance(event, ChildCall) or event.kind in ARITHMETIC.values()]
    at = events.index(own)
    if delay > 0:
        near = [event for event in events[at + 1 :] if suits(event.shape)]
    else:
        near = [event for event in reversed(events[:at]) if isinstance(event, ChildCall) and suits(event.input_shape)]
    return near[abs(delay) - 1] if len(near) >= abs(delay) else None


def _move(context: StageContext, code: OwnCode, path: str, target: Step | ChildCall, delay: int) -> tuple[str, Change]:
    """With the words for its new place."""
    moved = _Moved(context, path)
    if isinstance(target, Step):
        words = f"after the {target.kind}{code.where(target)}"
        there = code.change(
            [target.holder], {target.site: lambda step, *args, **kwargs: moved.apply(step(*args, **kwargs))}
        )
    elif delay > 0:
        words = f"after {context.spelt([target.path])}"
        there = Change({target.path: edits.on_output(lambda output, _: moved.apply(output))})
    else:
        words, there = f"before {context.spelt([target.path])}", Change({target.path: partial(_on_input, moved.apply)})
    return words, moved.skipped.together_with(there)


def moved_modules(context: StageContext, code: OwnCode) -> Iterator[Hypothesis]:
    """Families differ in whether a norm comes before its branch, after it, or after the residual's sum."""
    calls = {one.path: one for one in code.events if isinstance(one, ChildCall) and _is_movable(context, one.path)}

    def alike(path: str) -> object:
        return role_of(calls[path].holder), type(context.modules[path])

    for delay in DELAYS:
        targets = {path: target for path, call in calls.items() if (target := _target(context, code, call, delay))}
        moves = {path: _move(context, code, path, target, delay) for path, target in targets.items()}
        for paths in alone_and_in_groups([*moves], [role_of, alike]):
            others = f", and likewise {context.spelt(paths[1:])}" if len(paths) > 1 else ""
            detail = f"{context.spelt(paths[:1])} is applied out of turn, {moves[paths[0]][0]}{others}"
            change = reduce(Change.together_with, (moves[path][1] for path in paths))
            yield Hypothesis("module-order", detail, change, Rank.WEIGHT)


def norms_and_rotation(context: StageContext) -> Iterator[Hypothesis]:
    """A norm of queries and keys would commute with RoPE, but for its weight."""
    rotation = context.functions.get("rotation")
    if not rotation or len(context.attentions) != 1 or isinstance(rotation.output, Tensor):
        return
    paths = [
        path
        for path in context.span
        if path.rpartition(".")[0] in context.attentions
        and _is_movable(context, path)
        and context.calls[path].output.shape[-1] == rotation.args[0].shape[-1]
    ]
    if len(paths) != 2:
        return
    of_queries, of_keys = (_Moved(context, path) for path in paths)

    def before(rotate: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        return rotate(of_queries.apply(query), of_keys.apply(key), *args, **kwargs)

    def after(rotate: Any, *args: Any, **kwargs: Any) -> Any:
        query, key = rotate(*args, **kwargs)
        return of_queries.apply(query), of_keys.apply(key)

    is_after = context.calls[paths[0]].args[0] is rotation.output[0]
    places = ("before", "after") if is_after else ("after", "before")
    detail = f"{context.spelt(paths)} are applied {places[0]} RoPE; the reference applies them {places[1]} it"
    skipped = of_queries.skipped.together_with(of_keys.skipped)
    change = skipped.together_with(Change(functions={"rotation": before if is_after else after}))
    yield Hypothesis("module-order", detail, change, Rank.MODULE)
