"""What Rust asks of a built-in family's model, and of its sessions."""

from torch import Tensor

from ..backends.transformers.tokenising import note
from ..engine.routing.state import Counts, Settled
from ..engine.session import Session
from ..evidence.edges import edges_of
from ..protocol import messages
from ..protocol.limits import ChoiceLimits
from ..protocol.request import Tokenisation
from ..protocol.stages import INPUT_IDS
from ..protocol.wire import Endpoint
from ..scripts.families import FAMILIES
from ..scripts.families.base import Options
from ..scripts.family import FamilyScript
from .session import Arrival, Chosen, Lockstep


class FamilyOracle(Endpoint):
    def __init__(self, load: messages.LoadFamily) -> None:
        source = load.source
        self._family = FAMILIES[load.name](
            source.folder, Options(source.dtype, source.trust_remote_code, load.max_patches)
        )
        self._notes: set[str] = set()

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Origin():
                return self._family.oracle.backend.origin
            case messages.Edges():
                return edges_of(self._family.oracle.backend)
            case messages.Notes():
                return sorted(self._notes)
            case messages.PlanRequest(request):
                return FamilyScript(self._family, request).plan()
            case messages.OpenRequest(request, dtype, passes):
                script = FamilyScript(self._family, request)
                return FamilyLockstep(Session(script, dtype, passes), script, self._notes)
        raise self.unexpected(message)


class FamilyLockstep(Lockstep):
    """It goes on from whichever right tokenisation the port's ids are, and from the port's tokens."""

    def __init__(self, session: Session, script: FamilyScript, notes: set[str]) -> None:
        super().__init__(session)
        self._script, self._notes = script, notes
        # Filled while the session stands at ids on which the tokenisations differ.
        self._ids: dict[Tokenisation, Tensor] = {}

    def handle(self, message: messages.Message) -> object:
        if not isinstance(message, messages.Token):
            return super().handle(message)
        self._script.add_token(message.token)
        return None

    def advance(self) -> Arrival | None:
        arrival, self._ids = super().advance(), {}
        if arrival and arrival.stage == INPUT_IDS and len(ids := self._script.tokenisations()) > 1:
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
