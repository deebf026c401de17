"""A built-in family's request goes on from whichever right tokenisation the port's ids are."""

from dataclasses import replace

from torch import Tensor

from .case import CaseScript
from .lockstep import Arrival, Chosen
from .routing.ledger import ChoiceLimits, Counts, Settled
from .session import Session
from .stages import INPUT_IDS
from .tokenising import Tokenisation, note
from .totals import LockstepWithTotals


class EitherTokenisation(LockstepWithTotals):
    def __init__(self, session: Session, script: CaseScript, notes: set[str]) -> None:
        super().__init__(session)
        self._script = script
        self._notes = notes
        # Filled while the session stands at ids on which the tokenisations differ.
        self._ids: dict[Tokenisation, Tensor] = {}

    def _ids_by(self, tokenisation: Tokenisation) -> Tensor:
        family, request = self._script.family, self._script.request
        if tokenisation is request.tokenisation:
            inputs = self._script.processed.inputs
        else:
            inputs = family.run_processor(family.processor, replace(request, tokenisation=tokenisation))
        ids: Tensor = inputs["input_ids"][0]
        return ids

    def advance(self) -> Arrival | None:
        arrival, self._ids = super().advance(), {}
        if arrival and arrival.stage == INPUT_IDS:
            ids = {tokenisation: self._ids_by(tokenisation) for tokenisation in Tokenisation}
            if not ids[Tokenisation.AS_FILED].equal(ids[Tokenisation.REBUILT]):
                self._ids, arrival.has_choices = ids, True
        return arrival

    def choose_as(self, port: Tensor, limits: ChoiceLimits) -> Chosen:
        if not self._ids:
            return super().choose_as(port, limits)
        given = port.flatten().tolist()
        matched = next((tokenisation for tokenisation, ids in self._ids.items() if ids.tolist() == given), None)
        self._notes.add(note(matched))
        if matched is None:
            return Chosen(Counts(), None)
        self._script.tokenise_by(matched)
        return Chosen(Counts(), Settled(self._ids[matched], self._ids[matched]))
