"""What the failing stage is made of, found by the kind of module and by watching it run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..session import Session
from .replay import Change, replay

# With more targets than this, they are tried in groups and not one by one.
SINGLE_TARGETS = 10


@dataclass
class Hypothesis:
    name: str
    # Completes "Cause: ...".
    detail: str
    change: Change


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Scene:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.script: Any = session.script
        self.model = session.script.oracle.model
        self.modules = session.script.oracle.modules
        self.stage = session.offers["truth"].tap.stage
        self.step = session.passes["truth"].run.step_index
        self.span = list(dict.fromkeys(session.span)) if self.step >= 0 else []
        # The last call of each module that this step really ran, and of attention and rotation.
        self.calls: dict[str, Call] = {}
        self.functions: dict[str, Call] = {}
        self.inputs: dict[str, Any] = {}

    def watch(self) -> Tensor:
        """Replays the stage unchanged, and returns its baseline."""

        def keeping(where: dict[str, Call], name: str) -> Any:
            def call(function: Any, *args: Any, **kwargs: Any) -> Any:
                where[name] = Call(args, kwargs, None)
                where[name].output = function(*args, **kwargs)
                return where[name].output

            return call

        modules = {path: keeping(self.calls, path) for path in self.modules}
        functions = {kind: keeping(self.functions, kind) for kind in ("attention", "rotation")}
        baseline = replay(self.session, Change(modules, functions), is_truth=False)
        self.inputs = self.calls[""].kwargs if "" in self.calls else {}
        return baseline

    def short(self, path: str) -> str:
        """A module's path from the failing block on."""
        block = self.session.offers["truth"].tap.module
        return path.removeprefix(f"{block}.") if block else path

    def of_kind(self, test: Callable[[Any], bool]) -> list[str]:
        return [path for path in self.span if test(self.modules[path])]

    def target_sets(self, paths: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Each alone, then those with one parent or one name, then all: a mistake is often made in shared code."""
        sets = [[path] for path in paths] if len(paths) <= SINGLE_TARGETS else []
        for part in (0, 2):
            groups: dict[str, list[str]] = {}
            for path in paths:
                groups.setdefault(path.rpartition(".")[part], []).append(path)
            sets += groups.values() if len(groups) <= SINGLE_TARGETS else []
        for chosen in dict.fromkeys(map(tuple, filter(None, [*sets, paths]))):
            names = [self.short(path) for path in chosen]
            yield " and ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} like it", list(chosen)


def has_weight(module: nn.Module, name: str) -> bool:
    return dict.get(module._parameters, name) is not None
