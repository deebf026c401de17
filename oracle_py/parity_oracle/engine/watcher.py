"""Keeps what the truth gave to the current stage's module, so that the module can run again alone."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from .change import Change
from .instrument import Forward
from .precision import is_rotary
from .prefix import Prefix
from .session import Session
from .structure import is_within
from .taps import selected


@dataclass
class ModuleCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


@dataclass
class Entry:
    """One call of a module that has a stage at its end, and none inside."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_tensor: Tensor | None
    # The calls of rotary modules whose result is one of the arguments, by path.
    tables: dict[str, ModuleCall]
    prefix: Prefix | None
    # The outputs of its children that have the shape of its input, by path.
    outputs: dict[str, Tensor] = field(default_factory=dict)

    def feels_all_of(self, change: Change) -> bool:
        if change.read_from is not None or (change.patches and change.patched is None):
            return False
        paths = [*change.modules, *(change.patched or ())]
        return all(is_within(path, self.path) or path in self.tables for path in paths)


class Watcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._run = session.passes["truth"].run
        self._compute = self._run.compute
        vars(self._run)["compute"] = self._watch
        modules = session.script.oracle.modules
        self._rotary = {path for path, module in modules.items() if is_rotary(module)}
        self._blocks = set(session.script.oracle.list_members)
        self._tables: list[tuple[str, ModuleCall]] = []
        self._entry: Entry | None = None
        self._version, self._step = 0, -1
        # What each rotary module was given in the first step.
        self.first_rotations: dict[str, ModuleCall] = {}

    def _watch(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path = call[0]
        if self._step != self._run.step_index:
            self._step, self._tables, self._entry = self._run.step_index, [], None
        if not path:
            self._entry = None
        elif call in self._run._taps and path not in self._rotary:
            given = [*args, *kwargs.values()]
            tables = {path: table for path, table in self._tables if any(table.output is value for value in given)}
            first = first_tensor(args, kwargs)
            self._entry = Entry(path, args, kwargs, first, tables, Prefix(self._session.script.oracle.modules))
            self._version = getattr(first, "_version", 0)
        run = partial(self._compute, call, forward, args, kwargs)
        prefix = self._entry.prefix if self._entry and path.startswith(f"{self._entry.path}.") else None
        output = prefix.follow(path, run) if prefix else run()
        entry = self._entry
        if path in self._rotary:
            self._tables.append((path, ModuleCall(args, kwargs, output)))
            self.first_rotations.setdefault(path, self._tables[-1][1])
        elif entry and entry.first_tensor is not None and path.rpartition(".")[0] == entry.path:
            reference = selected(output, "output")
            if (
                reference is not None
                and reference.numel() == entry.first_tensor.numel()
                and reference.is_floating_point()
            ):
                entry.outputs[path] = reference
        return output

    def entry(self) -> Entry | None:
        """The current stage's, if the stage is little more than that call."""
        entry, tap = self._entry, self._session.offers["truth"].tap
        if entry is None or entry.path != tap.module or tap.is_before_call:
            return None
        is_intact = getattr(entry.first_tensor, "_version", 0) == self._version
        span = self._session.span
        has_other_blocks = any(path in self._blocks and not is_within(path, entry.path) for path in span)
        return entry if is_intact and entry.path in span and not has_other_blocks else None

    def close(self) -> None:
        vars(self._run).pop("compute", None)
        self._tables, self._entry, self.first_rotations = [], None, {}
