"""Edits of the arithmetic that a module's own code does: any one step of it may be left out."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...engine.change import Change
from ...engine.precision import is_rotary
from ...engine.replay import replay
from ..context import StageContext, alone_and_in_groups, role_of, verb
from ..hypothesis import Hypothesis, Rank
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


def _omissions(context: StageContext, paths: list[str], files: set[str]) -> dict[Omission, list[str]]:
    """Each with the modules whose own code has it."""
    found: dict[Omission, dict[str, None]] = {}
    running: list[str] = []
    sums: list[Any] = []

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
                    found.setdefault(Omission(site, words, kept), {})[running[-1]] = None
        return result

    def entered(path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(path)
        try:
            if len(running) > 1:
                return forward(*args, **kwargs)
            with _Stepping(files, note):
                return forward(*args, **kwargs)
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
            detail = (
                f"{subject} out the {omission.words} in `{omission.site.text()}`{_which(omission, omissions)}{side}"
            )
            change = Change(dict.fromkeys(chosen, partial(_omitting, omission, files)))
            yield Hypothesis("step-skipped", detail, change, Rank.WEIGHT)


HYPOTHESES = [omitted_steps]
