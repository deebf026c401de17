"""Advances the truth, the baseline and the chained pass together, one stage at a time."""

import queue
import threading
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..protocol.limits import ChoiceLimits
from ..protocol.messages import Passes
from ..protocol.roundings import Roundings
from ..protocol.stages import Stage
from .passes import MixedPrecision, Pass, Script, TappedTensor
from .precision import Precision, ShapeOnly, truth_for
from .routing.chooser import Chooser, choosing
from .routing.flips import Again
from .routing.state import RoutingState, Settled


class _ClosedError(BaseException):
    """Unwinds a paused pass. Not an `Exception`, so that no model's handler swallows it."""


class Paused:
    """A pass on a thread of its own, which runs only while its caller waits for it."""

    def __init__(self, make: Callable[[Callable[[TappedTensor], Tensor | None]], Pass], takes_port: bool) -> None:
        self.run = make(self._pause)
        self.chooser: Chooser | None = None
        self._takes_port = takes_port
        self._offers: queue.SimpleQueue[TappedTensor | BaseException | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Tensor | _ClosedError | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._main, daemon=True)

    def _pause(self, offer: TappedTensor) -> Tensor | None:
        self._offers.put(offer)
        answer = self._answers.get()
        if isinstance(answer, _ClosedError):
            raise answer
        return answer

    def _main(self) -> None:
        try:
            with choosing(self.chooser):
                self.run.run()
            self._offers.put(None)
        except BaseException as error:
            self._offers.put(error)

    def advance(self, port: Tensor | None) -> TappedTensor | None:
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._answers.put(port if self._takes_port else None)
        offer = self._offers.get()
        if isinstance(offer, BaseException):
            raise offer
        return offer

    def close(self) -> None:
        if self._thread.is_alive():
            self._answers.put(_ClosedError())
            self._thread.join()


class Session:
    """The truth and the baseline go on from the port's tensors; the chained passes from their own."""

    def __init__(
        self,
        script: Script,
        dtype: torch.dtype,
        extras: Passes,
        mixed: MixedPrecision | None = None,
        shape_only: ShapeOnly | None = None,
    ) -> None:
        """`shape_only` is what the truth and the baseline need not compute."""
        self.script = script
        self.dtype = dtype
        self.is_fast_path = extras.fast_path
        self.mixed = mixed or MixedPrecision()
        # This step's port tensors, for a replay.
        self.supplied: dict[Stage, Tensor] = {}
        self.offers: dict[str, TappedTensor] = {}
        # The modules behind the current stage. A cache's are those of the stage before it.
        self.span: list[str] = []
        self._last_supplied: Tensor | None = None
        own = Precision(dtype)
        truth = truth_for(max([dtype, *self.mixed.modules.values()], key=lambda dtype: dtype.itemsize))

        def paused(precision: Precision, takes_port: bool) -> Paused:
            is_truth = precision.port is not None
            mixed = None if is_truth else self.mixed
            if precision.original_weights:
                mixed = replace(self.mixed, roundings=Roundings())
            return Paused(lambda answer: Pass(script, precision, answer, is_truth=is_truth, mixed=mixed), takes_port)

        judging = (
            {"truth": replace(own, port=dtype, fused=True)} if extras.fast_path else {"truth": truth, "baseline": own}
        )
        self.passes = {name: paused(replace(judging[name], shape_only=shape_only), True) for name in judging}
        chained = replace(own, fused=extras.fused)
        optional = {"chained": chained, "chained_truth": truth, "unquantised": replace(chained, original_weights=True)}
        wanted = {name: paused(optional[name], False) for name in optional if getattr(extras, name)}
        self._waiting = wanted if extras.on_demand else {}
        self._stages_behind = 0
        self.passes |= {} if extras.on_demand else wanted
        self.routing = RoutingState()
        for name in judging:
            self.passes[name].chooser = getattr(self.routing, name)

    def advance(self) -> dict[str, TappedTensor]:
        """Every pass's next stage. Empty when the script has ended."""
        step = self.passes["truth"].run.step_index
        offers = {"truth": self.passes["truth"].advance(self._last_supplied)}
        self.routing.lead()
        offers |= {name: run.advance(self._last_supplied) for name, run in self.passes.items() if name != "truth"}
        if step != self.passes["truth"].run.step_index and step >= 0:
            self.supplied.clear()
            self.routing.end_step()
        self.routing.enter_stage()
        self._stages_behind += 1
        self._last_supplied = None
        stages = {offer and offer.tap.stage for offer in offers.values()}
        if len(stages) != 1:
            raise RuntimeError(f"the model takes another path in another precision: {stages}")
        self.offers = {name: offer for name, offer in offers.items() if offer}
        if self.offers:
            truth = self.offers["truth"]
            self.offers.setdefault("baseline", truth)
            self.span = truth.span if truth.tap.module else truth.span or self.span
        return self.offers

    def catch_up(self) -> dict[str, TappedTensor]:
        """Brings the passes that run on demand to the current stage."""
        offers: dict[str, TappedTensor | None] = {}
        for _ in range(self._stages_behind):
            offers = {name: paused.advance(None) for name, paused in self._waiting.items()}
        self._stages_behind = 0
        return {name: offer for name, offer in offers.items() if offer}

    def choose_as(self, port: Tensor, limits: ChoiceLimits, again: Again) -> Settled | None:
        """The current stage under the port's side of each near-tie, unless that is the truth's own."""
        truth, baseline = self.offers["truth"], self.offers["baseline"]
        own = Settled(truth.tensor, baseline.tensor)
        if truth.masked_rows is not None and port.numel() == own.truth.numel():
            padding = truth.masked_rows[..., None]
            port = port.reshape(own.truth.shape).masked_fill(padding, 0)
            own = Settled(own.truth.masked_fill(padding, 0), own.baseline.masked_fill(padding, 0))
        settled = self.routing.settle(port, own, limits, again)
        if settled:
            truth.tensor, baseline.tensor = settled.truth, settled.baseline
        return settled

    def supply(self, port: Tensor) -> None:
        tap, handed_on = self.offers["truth"].tap, self.offers["truth"].handed_on
        self._last_supplied = self.supplied[tap.stage] = port
        if tap.module and tap.select == "output":
            self.routing.close(tap.module, handed_on if tap.module in self.script.oracle.blocks else [])

    def close(self) -> None:
        for paused in (*self.passes.values(), *self._waiting.values()):
            paused.close()
        # Threads and passes refer to each other, so their tensors would wait for a collection.
        self.passes, self._waiting, self.offers, self.supplied = {}, {}, {}, {}
