"""Hooks that feed a recorder from a running torch or MLX model."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from ._arrays import first_array, is_array

if TYPE_CHECKING:
    from ._recorder import Recorder


@contextmanager
def attach(recorder: "Recorder", model: Any, modules: Iterable[str] | None) -> Iterator[None]:
    named = dict(model.named_modules())
    if modules is None:
        members = [path for path in named if path.rpartition(".")[2].isdigit()]
        chosen = [path for path in members if not any(path.startswith(f"{other}.") for other in members)]
        chosen += [path for path in named if path.endswith("lm_head")]
    else:
        chosen = [path for pattern in modules for path in _matching(pattern, named)]
    has_run = False

    def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal has_run
        if has_run:
            recorder.next_step()
        has_run = True
        names = inspect.signature(getattr(model, "forward", model)).parameters
        for name, value in {**dict(zip(names, args, strict=False)), **kwargs}.items():
            if is_array(value) and not recorder._has(f"input.{name}"):
                recorder.record(f"input.{name}", value)

    def output(path: str, value: Any) -> None:
        if (array := first_array(value)) is not None:
            recorder.record(path, array)

    with ExitStack() as undo:
        _watch(model, undo, before=arguments)
        for path in dict.fromkeys(chosen):
            _watch(named[path], undo, after=lambda value, path=path: output(path, value))
        yield


def _matching(pattern: str, paths: Iterable[str]) -> list[str]:
    found = [path for path in paths if path.count(".") == pattern.count(".") and path and fnmatchcase(path, pattern)]
    if not found:
        raise ValueError(f"`{pattern}` matches no module. `model.named_modules()` lists them.")
    return found


def _watch(
    module: Any, undo: ExitStack, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    if hasattr(module, "register_forward_hook"):
        if before:
            undo.enter_context(
                module.register_forward_pre_hook(lambda _, args, kwargs: before(args, kwargs), with_kwargs=True)
            )
        if after:
            undo.enter_context(module.register_forward_hook(lambda _, args, output: after(output)))
        return

    # MLX has no hooks, and Python looks `__call__` up on the class, so the module gets a subclass.
    original = type(module)

    @functools.wraps(original.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if before:
            before(args, kwargs)
        output = original.__call__(self, *args, **kwargs)
        if after:
            after(output)
        return output

    object.__setattr__(module, "__class__", type(original.__name__, (original,), {"__call__": call}))
    undo.callback(object.__setattr__, module, "__class__", original)
