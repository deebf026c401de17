"""A trace's session: it also follows the port's tokens, and the experts that they reach."""

from torch import Tensor

from ..lockstep import Arrival, Chosen
from ..routing.experts import expert_uses
from ..routing.ledger import ChoiceLimits, Counts, Settled
from ..session import Session
from ..stages import Role
from ..totals import LockstepWithTotals
from .script import TraceScript


class TraceLockstep(LockstepWithTotals):
    def __init__(self, session: Session, script: TraceScript) -> None:
        super().__init__(session)
        self._script = script

    def advance(self) -> Arrival | None:
        arrival = super().advance()
        if arrival:
            is_real = self._script.calls[arrival.stage.step].real_tokens()
            arrival.experts = expert_uses(self._script.oracle.modules, self._session.routing.latest, is_real)
        if arrival and arrival.stage.role == Role.TOKENS:
            arrival.has_choices, arrival.margins = True, self._script.token_margins(arrival.stage)
        return arrival

    def supply(self, port: Tensor) -> None:
        super().supply(port)
        truth, baseline = self._session.offers["truth"], self._session.offers["baseline"]
        stage = truth.tap.stage
        if self._script.choices and stage.name == self._script.logits_names.get(stage.step):
            self._script.choices.measure(stage.step, truth.tensor, baseline.tensor, baseline.dtype)

    def choose_as(self, port: Tensor, limits: ChoiceLimits) -> Chosen:
        offers, choices = self._session.offers, self._script.choices
        stage = offers["truth"].tap.stage
        if stage.role != Role.TOKENS or choices is None:
            return super().choose_as(port, limits)
        choices.tie_roundings = limits.tie_roundings
        tokens = next(tokens for tap, tokens in self._script.token_stages() if tap.stage == stage)
        offers["truth"].tensor = offers["baseline"].tensor = tokens
        return Chosen(Counts(), Settled(tokens, tokens))
