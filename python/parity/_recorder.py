import functools
import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ._arrays import Stored, first_array, is_array, store

_SCHEMA = "1"


class Recorder:
    """Collects a port's tensors as a trace. Takes numpy, torch and MLX arrays.

    Names are module paths in the Hugging Face model, and `input.NAME` for its arguments.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Stored] = {}
        self._step = 0
        self._calls: Counter[str] = Counter()

    def record(self, name: str, value: Any) -> Any:
        """Copies `value`, and returns it. A name's second value in one step becomes `name#1`, and so on."""
        call = self._calls[name]
        if call and name.startswith(("input.", "kv.")):
            raise ValueError(f"`{name}` is already recorded. Call next_step() before each later forward call.")
        prefix, suffix = f"step.{self._step}." if self._step else "", f"#{call}" if call else ""
        self._tensors[prefix + name + suffix] = store(value)
        self._calls[name] += 1
        return value

    def next_step(self) -> None:
        """What is recorded from now on belongs to the next forward call on the same cache."""
        self._step += 1
        self._calls.clear()

    @contextmanager
    def attach(self, model: Any, modules: Iterable[str] | None = None) -> Iterator["Recorder"]:
        """Records a torch or MLX model's array arguments and its modules' outputs, within a `with` block.

        `modules` are paths, where `*` stands for one part. The default is every member of a list of
        modules, and `lm_head`. Each call of `model` after the first starts a new step.
        """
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
                self.next_step()
            has_run = True
            names = inspect.signature(getattr(model, "forward", model)).parameters
            for name, value in {**dict(zip(names, args, strict=False)), **kwargs}.items():
                if is_array(value) and not self._calls[f"input.{name}"]:
                    self.record(f"input.{name}", value)

        def output(path: str, value: Any) -> None:
            if (array := first_array(value)) is not None:
                self.record(path, array)

        with ExitStack() as undo:
            _watch(model, undo, before=arguments)
            for path in dict.fromkeys(chosen):
                _watch(named[path], undo, after=lambda value, path=path: output(path, value))
            yield self

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a `.safetensors` file, whole or not at all, and returns its path."""
        header: dict[str, Any] = {
            "__metadata__": {"parity.schema": _SCHEMA, "parity.order": json.dumps(list(self._tensors))}
        }
        offset = 0
        for name, tensor in self._tensors.items():
            header[name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": [offset, offset + len(tensor.data)],
            }
            offset += len(tensor.data)
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        target = Path(path)
        draft = target.with_name(f".draft-{os.getpid()}-{target.name}")
        try:
            with draft.open("wb") as file:
                file.writelines(
                    [len(encoded).to_bytes(8, "little"), encoded, *(tensor.data for tensor in self._tensors.values())]
                )
            return draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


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
