"""Runs the oracle again up to the failing stage, with something changed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..instrument import Forward
from ..passes import Offer, Pass, cast_cache, snapshot
from ..precision import Precision, current, truth_for
from ..session import Session

# Stands in for a call: it gets the real callable first, then the arguments.
Around = Callable[..., Any]


@dataclass
class Change:
    """One way in which a port may differ from the reference."""

    # By module path. Earlier stages are the port's, so only the failing one feels any change.
    modules: dict[str, Around] = field(default_factory=dict)
    # "attention" or "rotation".
    functions: dict[str, Around] = field(default_factory=dict)
    # Context managers to hold during the run, each made anew.
    patches: list[Callable[[], Any]] = field(default_factory=list)
    # Applied to the stage's tensor at the end.
    output: Callable[[Tensor], Tensor] | None = None


class _ReachedError(BaseException):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Replay(Pass):
    def __init__(self, session: Session, precision: Precision, is_truth: bool, change: Change, use_mixed: bool) -> None:
        super().__init__(
            session.script, precision, self._answer, is_truth=is_truth, mixed=session.mixed if use_mixed else None
        )
        self.change = change
        self.original = session.passes["truth" if is_truth else "baseline"].run
        self.failing = session.offers["truth"].tap
        self.supplied = {name: tensor for name, tensor in session.supplied.items() if name != self.failing.stage}
        # A layer's cache is written inside the layer, so that must run again.
        self.rerun = set(session.span) if not self.failing.module else set()

    def _answer(self, offer: Offer) -> Tensor | None:
        if offer.tap.stage == self.failing.stage:
            shown = (
                offer.tensor if offer.masked_rows is None else offer.tensor.masked_fill(offer.masked_rows[..., None], 0)
            )
            raise _ReachedError(shown)
        return self.supplied.get(offer.tap.stage)

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outline = self.original.outlines.get(call)
        taps = [tap for tap in self._taps.get(call, ()) if not tap.is_before_call]
        is_supplied = all(tap.select == "output" for tap in taps) and bool(taps) and taps[0].stage in self.supplied
        if outline and is_supplied and call[0] not in self.rerun:
            # The port's tensor is about to take this one's place.
            blank = torch.zeros((), dtype=current().dtype).expand(outline[1])
            return blank if outline[0] is None else (blank, *outline[0])
        around = self.change.modules.get(call[0])
        changed = forward if around is None else lambda *args, **kwargs: around(forward, *args, **kwargs)
        return super().compute(call, changed, args, kwargs)

    def function(self, kind: str, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        around = self.change.functions.get(kind)
        return around(function, *args, **kwargs) if around else super().function(kind, function, args, kwargs)

    def reach(self) -> Tensor:
        try:
            if self.original.step_index < 0:
                self.script.prepare(self)
            else:
                start = dict(self.original.step_start)
                start["cache"] = snapshot(start["cache"])
                cast_cache(start["cache"], self.precision.dtype)
                self.run_step(self.original.step_index, start)
        except _ReachedError as reached:
            return reached.tensor
        raise RuntimeError(f"the replay never reached {self.failing.stage}")


def replay(session: Session, change: Change, *, is_truth: bool, dtype: torch.dtype | None = None) -> Tensor:
    """The failing stage's truth or baseline under `change`. `dtype` stands in for the port's own."""
    if dtype is None:
        precision = session.passes["truth" if is_truth else "baseline"].run.precision
    else:
        precision = truth_for(dtype) if is_truth else Precision(dtype)
    with session.routing.replaying(), ExitStack() as stack:
        for patch in change.patches:
            stack.enter_context(patch())
        tensor = _Replay(session, precision, is_truth, change, use_mixed=dtype is None and not is_truth).reach()
    return change.output(tensor) if change.output else tensor
