"""Edits of the arithmetic that a module's own code does: any one step of it may be left out."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...engine.change import Change
from ...engine.precision import is_rotary
from ...engine.replay import replay
from ...engine.taps import selected
from ...engine.watcher import first_tensor
from ..context import StageContext, alone_and_in_groups, role_of, verb
from ..hypothesis import Hypothesis, Rank, plain
from .modules import own_methods

# By torch's name, less any underscores.
STEPS = {
    **dict.fromkeys(("add", "iadd", "radd"), "addition"),
    **dict.fromkeys(("sub", "isub"), "subtraction"),
    **dict.fromkeys(("mul", "imul", "rmul"), "multiplication"),
    **dict.fromkeys(("div", "idiv", "truediv", "itruediv"), "division"),
    **{name: name for name in ("tanh", "sigmoid", "silu", "gelu", "relu", "softplus", "softmax", "exp", "sqrt")},
    **{name: name for name in ("neg", "clamp", "normalize", "cumsum")},
}
SUMS = ("sum", "norm")


@dataclass(frozen=True)
class SourceSite:
    """One instruction of the modelling code."""

    code: CodeType
    offset: int
    line: int

    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()


@dataclass(frozen=True)
class Omission:
    site: SourceSite
    words: str
    # Which operand goes on in place of the result.
    kept: int
    # What is lost, such as " of the output of `mlp`". It follows `words`.
    lost: str = field(default="", compare=False)


class _Stepping(TorchFunctionMode):
    def __init__(
        self, files: set[str], step: Callable[[SourceSite, str, Callable[[], Any], tuple[Any, ...]], Any]
    ) -> None:
        super().__init__()
        self._files, self._step = files, step

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        run, name = partial(func, *args, **kwargs or {}), getattr(func, "__name__", "").strip("_")
        if name not in STEPS and name not in SUMS:
            return run()
        frame: Any = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back
        if not frame or frame.f_code.co_filename not in self._files:
            return run()
        return self._step(SourceSite(frame.f_code, frame.f_lasti, frame.f_lineno), name, run, args)


class _Operands:
    """Says what an operand is, since a porter does not know the names in transformers' code."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        # By address. The tensors are held so that no other gets it.
        self._known: dict[int, tuple[Tensor, str]] = {}

    def note(self, side: str, path: str, tensor: Tensor | None) -> None:
        if path and type(tensor) is Tensor:
            self._known.setdefault(tensor.data_ptr(), (tensor, f"the {side} of {self._context.spelt([path])}"))

    def _name(self, operand: Any, path: str) -> str | None:
        module = self._context.modules[path]
        if isinstance(operand, int | float):
            names = [name for name, value in vars(module).items() if type(value) is type(operand) and value == operand]
            return f"`{names[0]}` ({plain(operand)})" if len(names) == 1 else plain(operand)
        if not isinstance(operand, Tensor):
            return None
        if type(operand) is Tensor and operand.data_ptr() in self._known:
            return self._known[operand.data_ptr()][1]
        held = [*dict.items(module._parameters), *dict.items(module._buffers)]
        names = [name for name, weight in held if weight is not None and weight.shape == operand.shape]
        return f"`{names[0]}`" if len(names) == 1 else None

    def lost(self, step: str, other: Any, kept: Tensor, path: str) -> str:
        joint = {"addition": "of", "subtraction": "of", "multiplication": "by", "division": "by"}.get(step)
        name = self._name(other if joint else kept, path)
        return f" {joint or 'of'} {name}," if name else ""


def _omissions(context: StageContext, paths: list[str], files: set[str]) -> dict[Omission, list[str]]:
    """Each with the modules whose own code has it."""
    found: dict[Omission, dict[str, None]] = {}
    running: list[str] = []
    sums: list[Any] = []
    operands = _Operands(context)

    def note(site: SourceSite, name: str, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        result = run()
        if name in SUMS:
            sums[:] = [result]
        elif running[-1] in paths and isinstance(result, Tensor) and result.is_floating_point():
            words = STEPS[name]
            if words == "division" and sums and getattr(args[1], "shape", None) == sums[0].shape:
                words = "division that normalises"
            for kept, operand in enumerate(args[: 2 if words in ("addition", "multiplication") else 1]):
                if isinstance(operand, Tensor) and operand.shape == result.shape and operand.is_floating_point():
                    lost = operands.lost(words, args[1 - kept] if len(args) > 1 else None, operand, running[-1])
                    found.setdefault(Omission(site, words, kept, lost), {})[running[-1]] = None
        return result

    def entered(path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(path)
        operands.note("input", path, first_tensor(args, kwargs))
        try:
            with _Stepping(files, note) if len(running) == 1 else nullcontext():
                output = forward(*args, **kwargs)
            operands.note("output", path, selected(output, "output"))
            return output
        finally:
            running.pop()

    replay(context.session, Change({path: partial(entered, path) for path in context.modules}), is_truth=False)
    return {omission: list(holders) for omission, holders in found.items()}


def _omitting(omission: Omission, files: set[str], forward: Any, *args: Any, **kwargs: Any) -> Any:
    def step(site: SourceSite, name: str, run: Callable[[], Any], operands: tuple[Any, ...]) -> Any:
        return operands[omission.kept].clone() if site == omission.site else run()

    with _Stepping(files, step):
        return forward(*args, **kwargs)


def _which(omission: Omission, omissions: Iterable[Omission]) -> str:
    """A block has the same line for each of its residuals, and a line may have several products."""
    reference = omission.site
    twins = [other.site for other in omissions if other.words == omission.words and other.site.code is reference.code]
    alike = list(dict.fromkeys(site for site in twins if site.text() == reference.text()))
    return f" (number {alike.index(reference) + 1} of {len(alike)} such)" if len(alike) > 1 else ""


def omitted_steps(context: StageContext) -> Iterator[Hypothesis]:
    paths = [path for path in context.holders if not is_rotary(context.modules[path])]
    methods = [method for path in paths for method in own_methods(context.modules[path]).values()]
    files = {inspect.unwrap(method).__code__.co_filename for method in methods}
    omissions = _omissions(context, paths, files)
    for omission, holders in omissions.items():
        side = ", and keeps only its right side" if omission.kept else ""
        for chosen in alone_and_in_groups(holders, [role_of, lambda _: None]):
            subject = f"{context.spelt(chosen) if any(chosen) else 'the model'} {verb(chosen, 'leaves', 'leave')}"
            line = f"`{omission.site.text()}`{_which(omission, omissions)}{side}"
            detail = f"{subject} out the {omission.words}{omission.lost} in {line}"
            change = Change(dict.fromkeys(chosen, partial(_omitting, omission, files)))
            yield Hypothesis("step-skipped", detail, change, Rank.WEIGHT)


HYPOTHESES = [omitted_steps]
