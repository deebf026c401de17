"""Runs the oracle's current stage again, with something changed."""

from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .change import Change
from .instrument import Forward, listening
from .passes import Pass, TappedTensor, arguments_by_key
from .precision import Precision, cast_floats, computing_in, current, truth_for
from .prefix import Ended
from .session import Session
from .states import cast_cache, snapshot
from .taps import Tap, selected
from .watcher import Entry

# How many stages past the current one a replay goes to read another module's output.
STAGES_AHEAD = 3
# An edit is refuted by a stage that passed, if it takes that this many times as far from the port.
REFUTING_FACTOR = 3


class ReachedError(BaseException):
    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor


def shown(tap: Tap, reference: Tensor) -> Tensor:
    """As the judge sees it."""
    tensor, masked = tap.view.show(reference), tap.view.masked_rows(reference)
    return tensor if masked is None else tensor.masked_fill(masked[..., None], 0)


def offered(offer: TappedTensor) -> Tensor:
    return offer.tensor if offer.masked_rows is None else offer.tensor.masked_fill(offer.masked_rows[..., None], 0)


class Replay(Pass):
    """`dtype` stands in for the port's own. A differentiable replay is a truth in f32."""

    def __init__(
        self,
        session: Session,
        change: Change,
        *,
        is_truth: bool,
        dtype: torch.dtype | None = None,
        is_differentiable: bool = False,
    ) -> None:
        self.original = session.passes["truth" if is_truth else "baseline"].run
        precision = self.original.precision if dtype is None else truth_for(dtype) if is_truth else Precision(dtype)
        if is_differentiable:
            precision = replace(precision, dtype=torch.float32, throughout=False, is_differentiable=True)
        mixed = session.mixed if dtype is None and not is_truth else None
        super().__init__(session.script, precision, self._answer, is_truth=is_truth, mixed=mixed)
        self.session, self.change = session, change
        self.failing = session.offers["truth"].tap
        self.supplied = {name: tensor for name, tensor in session.supplied.items() if name != self.failing.stage}
        # A layer's cache is written inside the layer, so that must run again.
        self.rerun = set(session.span) if not self.failing.module else set()
        self.goes_on = change.read_from is not None
        self._stages_past = 0
        # The next calls whose results are known.
        self._known: deque[Ended] = deque()
        # The squared distance from the port, in the stages that have been judged and run again.
        self.earlier_error = 0.0

    def _answer(self, offer: TappedTensor) -> Tensor | None:
        if offer.tap.stage == self.failing.stage and not self.goes_on:
            raise ReachedError(offered(offer))
        if self._stages_past or offer.tap.stage == self.failing.stage:
            self._stages_past += 1
        if self._stages_past > STAGES_AHEAD:
            raise ReachedError(None)
        port = self.supplied.get(offer.tap.stage)
        if port is not None and offer.tap.module in self.rerun:
            gap = offered(offer).double() - offered(replace(offer, tensor=port.reshape(offer.tensor.shape))).double()
            self.earlier_error += float(gap.nan_to_num(0).square().sum())
        return port

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._known and self._known[0].path == call[0]:
            return self._known.popleft().output
        outline = self.original.outlines.get(call)
        taps = [tap for tap in self._taps.get(call, ()) if not tap.is_before_call]
        is_supplied = all(tap.select == "output" for tap in taps) and bool(taps) and taps[0].stage in self.supplied
        if outline and is_supplied and call[0] not in self.rerun:
            # The port's tensor is about to take this one's place.
            blank = outline[1].to(current().dtype)
            return blank if outline[0] is None else (blank, *outline[0])
        around = self.change.modules.get(call[0])
        changed = forward if around is None else lambda *args, **kwargs: around(forward, *args, **kwargs)
        output = super().compute(call, changed, args, kwargs)
        if call[0] == self.change.read_from and (reference := selected(output, "output")) is not None:
            raise ReachedError(shown(self.failing, reference))
        return output

    def function(self, kind: str, function: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        around = self.change.functions.get(kind)
        changed = function if around is None else lambda *args, **kwargs: around(function, *args, **kwargs)
        return super().function(kind, changed, args, kwargs)

    def _cache_at_start(self) -> Any:
        cache = snapshot(self.caches, self.original.step_start["cache"])
        cast_cache(self.caches, cache, self.precision.dtype)
        return cache

    def _from_step_start(self) -> Tensor | None:
        try:
            if self.original.step_index < 0:
                self.script.prepare(self)
            else:
                self.run_step(self.original.step_index, {**self.original.step_start, "cache": self._cache_at_start()})
        except ReachedError as reached:
            return reached.tensor
        return None

    def _from_entry(self, entry: Entry) -> Tensor | None:
        def given(value: Any, name: str = "") -> Any:
            if self.caches.is_argument(name, value):
                return self.original.cache_from(self._cache_at_start())
            for path, table in entry.tables.items():
                if value is table.output:
                    return called(path, table.args, table.kwargs)
            is_activation = isinstance(value, Tensor | tuple) and getattr(value, "ndim", 2) > 1
            cast = cast_floats(value, self.precision.dtype) if is_activation else value
            # A model may write into its activations.
            return cast.clone() if cast is value and value is entry.first_tensor else cast

        def called(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            forward = self.script.oracle.modules[path].forward
            return forward(*map(given, args), **{name: given(value, name) for name, value in kwargs.items()})

        # A choice among experts may have been settled otherwise since the truth ran.
        is_the_same = self.is_truth and self.precision == self.original.precision and not self.session.routing.open
        if is_the_same and entry.prefix:
            self._known = deque(entry.prefix.unchanged_by(self.change))
        self.script.oracle.states.write(self.original.step_start.get("states"))
        with computing_in(self.precision), listening(self):
            reference = selected(called(entry.path, entry.args, entry.kwargs), self.failing.select)
            return None if reference is None else shown(self.failing, reference)

    def _can_start_at(self, entry: Entry) -> bool:
        """A state that the model has made within this step, as a bare list, cannot be made without it."""
        given = arguments_by_key(entry.args, entry.kwargs).items()
        has_bare_state = any(isinstance(value, list) and self.caches.is_argument(name, value) for name, value in given)
        return not has_bare_state or self.original.step_start["cache"] is not None

    def reach(self, entry: Entry | None = None) -> Tensor | None:
        """With `entry`, only the stage's own module runs, on the arguments that it had."""
        with self.session.routing.replaying(), ExitStack() as stack:
            for patch in self.change.patches:
                stack.enter_context(patch())
            tensor = self._from_entry(entry) if entry and self._can_start_at(entry) else self._from_step_start()
        return self.change.output(tensor) if self.change.output and tensor is not None else tensor


def is_refuted_earlier(session: Session, change: Change) -> bool:
    """A cache is judged after its layer has passed, so an edit that would have spoilt the layer is no cause."""

    def earlier_error(change: Change, is_truth: bool) -> float:
        run = Replay(session, change, is_truth=is_truth)
        if run.rerun:
            run.reach()
        return run.earlier_error

    honest = max(earlier_error(Change(), is_truth) for is_truth in (True, False))
    return earlier_error(change, is_truth=True) > REFUTING_FACTOR**2 * honest


def replay(
    session: Session, change: Change, *, is_truth: bool, dtype: torch.dtype | None = None, entry: Entry | None = None
) -> Tensor:
    """The current stage's truth or baseline under `change`. `entry` is a short cut, where the change allows it."""
    run = Replay(session, change, is_truth=is_truth, dtype=dtype)
    tensor = run.reach(entry if entry and entry.feels_all_of(change) else None)
    if tensor is None:
        raise RuntimeError("the model never reached the stage")
    return tensor
