"""What Rust asks of one request while it runs, and of a stage that has failed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .case import CaseScript
from .diagnosis.hypothesis import Change
from .diagnosis.questions import Diagnostician, Pair, Questions
from .diagnosis.replay import replay
from .routing.experts import ExpertUse
from .routing.ledger import ChoiceLimits, Counts, Settled
from .session import Session
from .stages import Stage, TokenMargin
from .wire import Endpoint, Offered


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


class Lockstep(Endpoint):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._diagnostician = Diagnostician(session)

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

    def token(self, token: int) -> None:
        assert isinstance(self._session.script, CaseScript)
        self._session.script.tokens.append(token)

    def in_f32(self) -> Pair:
        return Pair(*(replay(self._session, Change(), is_truth=side, dtype=torch.float32) for side in (True, False)))

    def inquire(self, port: Offered) -> Questions:
        return self._diagnostician.questions(port)

    def close(self) -> None:
        self._diagnostician.close()
        self._session.close()
