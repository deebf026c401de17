"""Total error on demand, for `--fast`."""

from dataclasses import dataclass

from torch import Tensor

from .diagnosis.replay import offered
from .lockstep import Lockstep


@dataclass
class Totals:
    chained: Tensor | None
    unquantised: Tensor | None


class LockstepWithTotals(Lockstep):
    def totals(self) -> Totals:
        """The chained passes at the current stage, if the session runs them only on demand."""
        tensors = {name: offered(offer) for name, offer in self._session.catch_up().items()}
        return Totals(tensors.get("chained"), tensors.get("unquantised"))
