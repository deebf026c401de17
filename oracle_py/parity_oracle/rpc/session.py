"""What Rust asks of one request while it runs, and of a stage that has failed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine.change import Change
from ..engine.replay import offered, replay
from ..engine.routing.state import Counts, Settled
from ..engine.session import Session
from ..evidence.experts import ExpertUse
from ..protocol import messages
from ..protocol.limits import ChoiceLimits
from ..protocol.stages import Stage, TokenMargin
from ..protocol.wire import Endpoint
from .inquiry import Diagnostician, Pair


@dataclass
class Arrival:
    """The oracle's side of a stage. Padding rows are zero in every tensor."""

    stage: Stage
    span: list[str]
    dtype: torch.dtype
    longest_sum: int
    masked_rows: Tensor | None
    truth: Tensor
    baseline: Tensor
    chained: Tensor | None = None
    chained_truth: Tensor | None = None
    unquantised: Tensor | None = None
    has_choices: bool = False
    is_quantised: bool = False
    experts: list[ExpertUse] = field(default_factory=list)
    margins: list[TokenMargin] = field(default_factory=list)


@dataclass
class Chosen:
    choices: Counts
    settled: Settled | None


@dataclass
class Totals:
    """The chained passes at the current stage, if the session runs them only on demand."""

    chained: Tensor | None
    unquantised: Tensor | None


class Lockstep(Endpoint):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._diagnostician = Diagnostician(session)

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Advance():
                return self.advance()
            case messages.ChooseAs(port, limits):
                return self.choose_as(port, limits)
            case messages.AskTotals():
                tensors = {name: offered(offer) for name, offer in self._session.catch_up().items()}
                return Totals(tensors.get("chained"), tensors.get("unquantised"))
            case messages.InF32():
                return Pair(
                    *(replay(self._session, Change(), is_truth=side, dtype=torch.float32) for side in (True, False))
                )
            case messages.Inquire(port):
                return self._diagnostician.questions(port)
            case messages.Supply(port):
                self.supply(port)
            case messages.Close():
                self.close()
            case _:
                raise self.unexpected(message)
        return None

    def advance(self) -> Arrival | None:
        offers = self._session.advance()
        if not offers:
            return None
        truth, baseline = offers["truth"], offers["baseline"]
        tensors = {name: offer.tensor for name, offer in offers.items()}
        if truth.masked_rows is not None:
            tensors = {name: tensor.masked_fill(truth.masked_rows[..., None], 0) for name, tensor in tensors.items()}
        span = self._session.span
        arrival = Arrival(truth.tap.stage, span, baseline.dtype, baseline.longest_sum, truth.masked_rows, **tensors)  # type: ignore[arg-type]
        arrival.is_quantised = baseline.is_quantised
        arrival.has_choices = bool(self._session.routing.open)
        return arrival

    def choose_as(self, port: Tensor, limits: ChoiceLimits) -> Chosen:
        session = self._session
        settled = session.choose_as(port, limits, lambda side: replay(session, Change(), is_truth=side))
        return Chosen(session.routing.counts, settled)

    def supply(self, port: Tensor) -> None:
        self._session.supply(port)

    def close(self) -> None:
        self._diagnostician.close()
        self._session.close()
