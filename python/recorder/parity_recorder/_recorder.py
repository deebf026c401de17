import functools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._arrays import is_traced, store
from ._attach import attach
from ._spool import Spool


class Recorder:
    """Collects a port's tensors as a trace. Takes numpy, torch, MLX and JAX arrays.

    Names are module paths in the Hugging Face model, and `input.NAME` for its arguments. Given the
    trace's `path`, it writes each tensor to disk as it comes, and holds none in memory.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path).absolute()
        self._spool = Spool(self._path.parent if self._path else None)
        self._step = 0
        self._calls: Counter[str] = Counter()
        self._has_callbacks = False

    def record(self, name: str, value: Any) -> Any:
        """Copies `value`, and returns it. A name's second value in one step becomes `name#1`, and so on.

        Inside `jax.jit` or `lax.scan`, it records each time that the compiled code runs.
        """
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {type(name).__name__}.")
        if is_traced(value):
            self._has_callbacks = True
            sys.modules["jax"].debug.callback(functools.partial(self._add, name), value, ordered=True)
        else:
            self._await_callbacks()
            self._add(name, value)
        return value

    def next_step(self) -> None:
        """What is recorded from now on belongs to the next forward call on the same cache."""
        self._await_callbacks()
        self._step += 1
        self._calls.clear()

    @contextmanager
    def attach(self, model: Any, modules: Iterable[str] | None = None) -> Iterator["Recorder"]:
        """Records a torch or MLX model's array arguments and its modules' outputs, within a `with` block.

        `modules` are paths, where `*` stands for one part. The default is every member of a list of
        modules, and `lm_head`. Each call of `model` after the first starts a new step.
        """
        with attach(self, model, modules):
            yield self

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes a `.safetensors` file, whole or not at all, and returns its path: by default, the recorder's own."""
        target = self._path if path is None else Path(path)
        if target is None:
            raise TypeError("there is no `path` to save to. Give one to save() or to Recorder().")
        self._await_callbacks()
        return self._spool.write(target)

    def _add(self, name: str, value: Any) -> None:
        call = self._calls[name]
        if call and name.startswith(("input.", "kv.")):
            raise ValueError(f"`{name}` is already recorded. Call next_step() before each later forward call.")
        prefix, suffix = f"step.{self._step}." if self._step else "", f"#{call}" if call else ""
        try:
            tensor = store(value)
        except TypeError as error:
            raise TypeError(f"`{name}`: {error}") from None
        self._spool.add(prefix + name + suffix, tensor)
        self._calls[name] += 1

    def _await_callbacks(self) -> None:
        """JAX runs compiled code in the background, and what it records belongs before whatever comes next."""
        if self._has_callbacks:
            sys.modules["jax"].effects_barrier()

    def _has(self, name: str) -> bool:
        """Whether `name` was recorded in the current step."""
        return self._calls[name] > 0
