"""A trace's session: it also follows the port's tokens, and the experts that they reach."""

from torch import Tensor

from ..engine.routing.state import Counts, Settled
from ..engine.session import Session
from ..evidence.experts import expert_uses
from ..protocol import messages
from ..protocol.limits import ChoiceLimits
from ..protocol.stages import Role, Stage
from ..scripts.trace import TraceScript
from .session import Arrival, Chosen, Lockstep


class TraceLockstep(Lockstep):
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


class TwoPrecisions(Lockstep):
    """The model runs whole in both, so that the narrow one's rounding cannot leak into another stage's floor."""

    def __init__(self, wide: Lockstep, narrow: Lockstep, touched: set[Stage]) -> None:
        self._wide, self._narrow, self._touched = wide, narrow, touched
        self._judging = wide

    def handle(self, message: messages.Message) -> object:
        """Questions about a stage go to the side that judges it."""
        is_for_both = isinstance(message, messages.Advance | messages.Supply | messages.Close)
        return super().handle(message) if is_for_both else self._judging.handle(message)

    def advance(self) -> Arrival | None:
        wide, narrow = self._wide.advance(), self._narrow.advance()
        is_touched = narrow is not None and narrow.stage in self._touched
        self._judging = self._narrow if is_touched else self._wide
        return narrow if is_touched else wide

    def supply(self, port: Tensor) -> None:
        self._wide.supply(port)
        self._narrow.supply(port)

    def close(self) -> None:
        self._wide.close()
        self._narrow.close()
