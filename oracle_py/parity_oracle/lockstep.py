"""What Rust asks of one request while it runs, and of a stage that has failed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .case import CaseScript
from .diagnosis.inquiry import Inquiry
from .diagnosis.parts import materials, parts, to_dump_next
from .diagnosis.replay import Change, replay
from .routing.ledger import Counts, Settled
from .session import Session
from .stages import Stage
from .wire import Endpoint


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


@dataclass
class Pair:
    truth: Tensor
    baseline: Tensor


@dataclass
class Chosen:
    choices: Counts
    settled: Settled | None


@dataclass
class Described:
    name: str
    detail: str


@dataclass
class Outline:
    hypotheses: list[Described]
    dump_next: list[str]
    heads: int | None


class Lockstep(Endpoint):
    def __init__(self, session: Session) -> None:
        self._session = session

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
        arrival.has_choices = bool(self._session.routing.open)
        return arrival

    def choose_as(self, port: Tensor, near_tie: float) -> Chosen:
        session = self._session
        settled = session.choose_as(port, near_tie, lambda side: replay(session, Change(), is_truth=side))
        return Chosen(session.routing.counts, settled)

    def supply(self, port: Tensor) -> None:
        self._session.supply(port)

    def token(self, token: int) -> None:
        assert isinstance(self._session.script, CaseScript)
        self._session.script.tokens.append(token)

    def in_f32(self) -> Pair:
        return Pair(*(replay(self._session, Change(), is_truth=side, dtype=torch.float32) for side in (True, False)))

    def inquire(self, port: Tensor) -> "Questions":
        return Questions(Inquiry(self._session, port))

    def close(self) -> None:
        self._session.close()


class Questions(Endpoint):
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry

    def outline(self) -> Outline:
        scene = self._inquiry.scene
        attention = scene.functions.get("attention")
        hypotheses = [Described(hypothesis.name, hypothesis.detail) for hypothesis in self._inquiry.hypotheses]
        return Outline(hypotheses, to_dump_next(scene), attention.args[1].shape[1] if attention else None)

    def materials(self) -> list[tuple[str, Tensor]]:
        return list(materials(self._inquiry.scene).items())

    def parts(self) -> dict[str, Pair]:
        truths, baselines = (parts(self._inquiry.scene, is_truth) for is_truth in (True, False))
        return {name: Pair(truth, baselines[name]) for name, truth in truths.items()}

    def evaluate(self, index: int) -> Pair | None:
        result = self._inquiry.evaluate(index)
        return Pair(*result) if result else None
