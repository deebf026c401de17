"""What the current stage is made of, found by the kind of module and by watching it run."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..engine.change import Change
from ..engine.replay import offered, replay
from ..engine.session import Session
from ..engine.structure import is_within
from ..engine.watcher import ModuleCall, Watcher
from ..evidence.experts import is_routing
from ..evidence.shares import NoiseMetric
from ..protocol.limits import NoiseModel
from ..scripts.base import CallScript
from .hypothesis import Fit, Hypothesis

# With more targets than this, they are tried in groups first. With more than the second, only in groups.
SINGLE_TARGETS, MOST_TARGETS = 10, 40
SPELT_TARGETS = 4


class StageContext:
    def __init__(self, session: Session, watcher: Watcher, port: Tensor) -> None:
        self.session, self.watcher, self.port = session, watcher, port
        assert isinstance(session.script, CallScript)
        self.script, self.backend = session.script, session.script.backend
        self.model = session.script.oracle.model
        self.modules = session.script.oracle.modules
        self.tap = session.offers["truth"].tap
        self.stage = self.tap.stage
        self.step = session.passes["truth"].run.step_index
        choosing = [choice.site.module for choice in session.routing.open if is_routing(self.modules, choice)]
        self.routers = list(dict.fromkeys(choosing))
        # A router may have had a stage of its own, which did not show the picks that it hands on.
        earlier = [path for path in self.routers if path not in session.span and path != self.tap.module]
        self.span = list(dict.fromkeys([*earlier, *session.span])) if self.step >= 0 else []
        # The last call of each module that this step really ran, and of attention and rotation.
        self.calls: dict[str, ModuleCall] = {}
        self.functions: dict[str, ModuleCall] = {}
        # The last call of attention by each module of the span.
        self.attentions: dict[str, ModuleCall] = {}
        self.has_several_attentions = False
        self.inputs: dict[str, Any] = {}

    def metric(self, model: NoiseModel, kind: type[NoiseMetric] = NoiseMetric) -> NoiseMetric:
        truth, baseline = (self.session.offers[side] for side in ("truth", "baseline"))
        return kind(self.port, offered(truth), offered(baseline), baseline.dtype, model)

    @cached_property
    def first_wrong_row(self) -> int | None:
        truth = offered(self.session.offers["truth"])
        if truth.numel() != self.port.numel() or truth.ndim < 2:
            return None
        errors = (self.port.reshape(truth.shape).float() - truth.float()).norm(dim=-1).flatten()
        return int((errors > 0.05 * errors.max()).int().argmax())

    def replay(self, change: Change) -> Tensor:
        """The baseline under a change."""
        return replay(self.session, change, is_truth=False)

    def narrowed_to(self, block: str) -> "StageContext":
        """The same stage, of which only that block gets edits."""
        context = copy.copy(self)
        context.span = [path for path in self.span if is_within(path, block)]
        context.attentions = {path: call for path, call in self.attentions.items() if is_within(path, block)}
        return context

    def watch(self) -> Tensor:
        """Replays the stage unchanged, and returns its baseline."""
        paths = {id(self.modules[path]): path for path in self.span}

        def keeping(where: dict[str, ModuleCall], name: str) -> Any:
            def call(function: Any, *args: Any, **kwargs: Any) -> Any:
                where[name] = made = ModuleCall(args, kwargs, None)
                if where is self.functions and name == "attention" and id(args[0]) in paths:
                    self.attentions[paths[id(args[0])]] = made
                made.output = function(*args, **kwargs)
                return made.output

            return call

        modules = {path: keeping(self.calls, path) for path in self.modules}
        functions = {kind: keeping(self.functions, kind) for kind in ("attention", "rotation")}
        baseline = self.replay(Change(modules, functions))
        self.inputs = self.calls[""].kwargs if "" in self.calls else {}
        self.has_several_attentions = len(self.attentions) > 1
        return baseline

    @property
    def holders(self) -> list[str]:
        """The span, and the modules around it: their own code may have run since the stage before."""
        ends = [*self.span, self.tap.module]
        around = [path for path in self.calls if any(is_within(inner, path) for inner in ends)]
        return list(dict.fromkeys([*self.span, *around]))

    @property
    def is_wide(self) -> bool:
        """Whether the stage spans so many modules that small edits of each would be too many to try."""
        return len(self.span) > MOST_TARGETS

    def short(self, path: str) -> str:
        """A path from the failing block on. A lone module's own weight keeps the module's name."""
        stage = self.tap.module
        is_lone = bool(stage) and not any(self.modules[stage].children())
        within = stage.rpartition(".")[0] if is_lone and path != stage else stage
        return path.removeprefix(f"{within}.") if within else path

    def spelt(self, paths: list[str]) -> str:
        names = [f"`{self.short(path)}`" for path in paths]
        if len(names) > SPELT_TARGETS:
            return f"{names[0]} and {len(names) - 1} like it"
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    def of_kind(self, test: Callable[[Any], bool]) -> list[str]:
        return [path for path in self.span if test(self.modules[path])]

    def target_sets(self, paths: list[str]) -> Iterator[tuple[str, list[str]]]:
        """Each alone, and those with one parent, name or class: a mistake is often made in shared code."""
        keys: list[Callable[[str], object]] = [
            lambda path: path.rpartition(".")[0],
            lambda path: path.rpartition(".")[2],
            role_of,
            lambda path: type(self.modules[path]),
            lambda path: None,
        ]
        for chosen in alone_and_in_groups(paths, keys):
            yield self.spelt(chosen), chosen


Source = Callable[[StageContext], Iterable[Hypothesis | Fit]]


def role_of(path: str) -> str:
    """The same in every layer."""
    return re.sub(r"\.\d+", ".*", f".{path}", count=1)


def alone_and_in_groups(paths: list[str], keys: list[Callable[[str], object]]) -> list[list[str]]:
    groups: dict[tuple[int, object], list[str]] = {}
    for at, key in enumerate(keys):
        for path in paths:
            groups.setdefault((at, key(path)), []).append(path)
    singles = [[path] for path in paths] if len(paths) <= MOST_TARGETS else []
    grouped = sorted(groups.values(), key=len)
    sets = [*singles, *grouped] if len(paths) <= SINGLE_TARGETS else [*grouped, *singles]
    return [list(chosen) for chosen in dict.fromkeys(map(tuple, sets))]


def has_weight(module: nn.Module, name: str) -> bool:
    return dict.get(module._parameters, name) is not None


def verb(paths: list[str], one: str, several: str) -> str:
    return one if len(paths) == 1 else several
