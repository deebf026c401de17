"""Follows what modules do in their own code, step by step, and lets an edit stand in for a step."""

import inspect
import linecache
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..engine.activations import is_activation
from ..engine.change import Change
from ..engine.precision import is_rotary
from ..engine.replay import replay
from ..engine.taps import selected
from ..engine.watcher import first_tensor
from .context import StageContext
from .hypothesis import plain

# The kinds of step, by torch's name less any underscores.
ARITHMETIC = {
    **dict.fromkeys(("add", "iadd", "radd"), "addition"),
    **dict.fromkeys(("sub", "isub"), "subtraction"),
    **dict.fromkeys(("mul", "imul", "rmul"), "multiplication"),
    **dict.fromkeys(("div", "idiv", "truediv", "itruediv"), "division"),
    **{name: name for name in ("tanh", "sigmoid", "silu", "gelu", "relu", "softplus", "softmax", "exp", "sqrt")},
    **{name: name for name in ("neg", "clamp", "normalize", "cumsum", "sum", "norm", "mean", "var")},
}
KINDS = {
    **ARITHMETIC,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "convolution"),
    **dict.fromkeys(("cat", "concat", "concatenate"), "join"),
    **dict.fromkeys(("chunk", "split", "unbind"), "split"),
    **dict.fromkeys(("flatten", "view", "reshape"), "flattening"),
    **{name: name for name in ("pad", "interpolate", "avg_pool2d", "max_pool2d", "group_norm", "batch_norm")},
}
# Those after the first, as far as an edit needs them.
PARAMETERS = {
    **dict.fromkeys(("softmax", "cumsum", "sum", "mean", "var"), ("dim",)),
    **dict.fromkeys(("normalize", "norm"), ("p", "dim")),
    "convolution": ("weight", "bias", "stride", "padding", "dilation"),
    "flattening": ("start_dim",),
    "pad": ("pad", "mode", "value"),
    "avg_pool2d": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"),
    "max_pool2d": ("kernel_size", "stride", "padding"),
    "group_norm": ("num_groups",),
    "batch_norm": ("running_mean", "running_var", "weight", "bias", "training"),
}


@dataclass(frozen=True)
class SourceSite:
    """One instruction of the modelling code."""

    code: CodeType
    offset: int
    line: int

    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()


@dataclass
class Operand:
    # None unless it is a tensor of floats.
    shape: torch.Size | None
    # What it is, since a porter does not know the names in transformers' code.
    name: str | None
    # Whether it went into a module, and came out of none.
    is_residual: bool = False


@dataclass
class Step:
    """One operation on floats."""

    site: SourceSite
    # One of the values of `KINDS`.
    kind: str
    # The module whose own code has it.
    holder: str
    operands: list[Operand]
    # Of its result, or of each part of a split.
    shapes: list[torch.Size]
    # Those that are no tensors, by name.
    arguments: dict[str, Any]

    @property
    def shape(self) -> torch.Size:
        return self.shapes[0]


@dataclass
class ChildCall:
    path: str
    # The module that called it.
    holder: str
    input_shape: torch.Size | None
    shape: torch.Size | None


# Stands in for a step: it gets torch's function first, then the arguments.
StepEdit = Callable[..., Any]


@dataclass(frozen=True)
class Slip:
    """One way to get a step wrong. Its sentence is: the modules, `verb`, `words`, `operand`, the line, `ending`."""

    site: SourceSite
    name: str
    # In the plural.
    verb: str
    words: str
    edit: StepEdit = field(compare=False)
    operand: str = field(default="", compare=False)
    ending: str = ""


def with_arguments(changes: Mapping[str, Any], function: Any, first: Any, *rest: Any, **kwargs: Any) -> Any:
    """Calls a step's function with some of its arguments changed, however they were given."""
    names = PARAMETERS.get(str(_kind(function)), ())[: len(rest)]
    positional = [*(changes.get(name, value) for name, value in zip(names, rest, strict=False)), *rest[len(names) :]]
    return function(first, *positional, **kwargs | {name: changes[name] for name in changes.keys() - names})


class _Stepping(TorchFunctionMode):
    def __init__(self, files: set[str], edit_at: Callable[[SourceSite], StepEdit | None]) -> None:
        super().__init__()
        self._files, self._edit_at = files, edit_at

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        frame: Any = sys._getframe(1) if _kind(func) else None
        while frame and frame.f_code.co_filename not in self._files:
            is_passed_through = frame.f_globals.get("__name__", "").startswith(("torch.", __name__))
            frame = frame.f_back if is_passed_through else None
        edit = self._edit_at(SourceSite(frame.f_code, frame.f_lasti, frame.f_lineno)) if frame else None
        return edit(func, *args, **kwargs or {}) if edit else func(*args, **kwargs or {})


def _kind(function: Any) -> str | None:
    return KINDS.get(getattr(function, "__name__", "").strip("_"))


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) and value.is_floating_point() else None


def _is_torchs(module: Any) -> bool:
    return type(module).__module__.startswith("torch.")


def own_methods(module: Any) -> dict[str, Any]:
    """Those that the model's authors wrote, and not torch's or a library's base classes'."""
    classes = [kind for kind in type(module).__mro__ if kind.__module__ == type(module).__module__]
    if _is_torchs(module):
        return {}
    found = {name: value for kind in reversed(classes) for name, value in vars(kind).items()}
    return {name: value for name, value in found.items() if inspect.isfunction(value) and not name.startswith("__")}


class OwnCode:
    """What the stage's modules did in one run. No tensor is kept."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        modules = {path: context.modules[path] for path in context.holders if not is_rotary(context.modules[path])}
        # One of torch's activations is a single step, of which the module's own hypotheses say all.
        self._holders = {path for path, one in modules.items() if not (_is_torchs(one) and is_activation(one))}
        methods = [method for module in modules.values() for method in own_methods(module).values()]
        methods += [type(module).forward for module in modules.values() if _is_torchs(module)]
        self._files = {inspect.unwrap(method).__code__.co_filename for method in methods}
        # In the order that they ended. A step that a module repeats is there once.
        self.events: list[Step | ChildCall] = []
        self._seen: set[tuple[SourceSite, str]] = set()
        self._running: list[str] = []
        # By address. The tensors are held for the run, so that no other gets it.
        self._known: dict[int, tuple[Tensor, Operand]] = {}
        replay(context.session, Change({path: partial(self._call, path) for path in context.modules}), is_truth=False)
        self._known.clear()
        self.steps = [event for event in self.events if isinstance(event, Step)]
        self._sites = {step.site: step.kind for step in self.steps}

    def _call(self, path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        self._running.append(path)
        given = first_tensor(args, kwargs)
        self._note("input", path, given)
        noting = _Stepping(self._files, lambda site: partial(self._step, site))
        try:
            with noting if len(self._running) == 1 else nullcontext():
                output = forward(*args, **kwargs)
        finally:
            self._running.pop()
        self._note("output", path, made := selected(output, "output"))
        if self._running and path in self._holders:
            self.events.append(ChildCall(path, self._running[-1], _shape(given), _shape(made)))
        return output

    def _note(self, side: str, path: str, tensor: Tensor | None) -> None:
        if path and type(tensor) is Tensor:
            operand = Operand(None, f"the {side} of {self._context.spelt([path])}", is_residual=side == "input")
            self._known.setdefault(tensor.data_ptr(), (tensor, operand))

    def _step(self, site: SourceSite, function: Any, *args: Any, **kwargs: Any) -> Any:
        result, holder, kind = function(*args, **kwargs), self._running[-1], str(_kind(function))
        shapes = [shape for part in (result if kind == "split" else [result]) if (shape := _shape(part)) is not None]
        if holder in self._holders and shapes and args and (site, holder) not in self._seen:
            self._seen.add((site, holder))
            given = args[0] if kind == "join" else [*args, *kwargs.values()][:2]
            operands = [self._operand(value, self._context.modules[holder]) for value in given]
            named = dict(zip(PARAMETERS.get(kind, ()), args[1:], strict=False)) | kwargs
            arguments = {name: value for name, value in named.items() if not isinstance(value, Tensor)}
            self.events.append(Step(site, kind, holder, operands, shapes, arguments))
        return result

    def _operand(self, value: Any, module: Any) -> Operand:
        if isinstance(value, int | float):
            names = [name for name, held in vars(module).items() if type(held) is type(value) and held == value]
            return Operand(None, f"`{names[0]}` ({plain(value)})" if len(names) == 1 else plain(value))
        if not isinstance(value, Tensor):
            return Operand(None, None)
        if type(value) is Tensor and value.data_ptr() in self._known:
            known = self._known[value.data_ptr()][1]
            return Operand(_shape(value), known.name, known.is_residual)
        held = [*dict.items(module._parameters), *dict.items(module._buffers)]
        names = [name for name, weight in held if weight is not None and weight.shape == value.shape]
        return Operand(_shape(value), f"`{names[0]}`" if len(names) == 1 else None)

    def where(self, step: Step) -> str:
        """A block has the same line for each of its residuals, and a line may have several products."""
        module = self._context.modules[step.holder]
        if _is_torchs(module) and next(module.children(), None) is None:
            return ""
        alike = [site for site, kind in self._sites.items() if kind == step.kind and site.code is step.site.code]
        alike = [site for site in alike if site.text() == step.site.text()]
        which = f" (number {alike.index(step.site) + 1} of {len(alike)} such)" if len(alike) > 1 else ""
        return f" in `{step.site.text()}`{which}"

    def change(self, holders: list[str], edits: Mapping[SourceSite, StepEdit]) -> Change:
        def stepping(forward: Any, *args: Any, **kwargs: Any) -> Any:
            with _Stepping(self._files, edits.get):
                return forward(*args, **kwargs)

        return Change(dict.fromkeys(holders, stepping))
