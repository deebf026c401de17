"""The limits and the results of the tests below the floor, as Rust sends and reads them."""

from dataclasses import dataclass, field

from .conclusion import Cause
from .shares import Share

# A first look is suspicious at this part of the exact test's limits.
SUSPICION = 0.6


@dataclass
class Limits:
    """The contract's. `src/plan/inquiry.rs` explains them."""

    standard_errors: float
    misfit: float
    least_gain_half: float
    least_gain_f32: float

    def shows(self, share: Share) -> bool:
        """The baseline is honest, so what it shares with the port is no fault."""
        excess = min(share.value, share.value - share.baseline_value)
        return abs(share.value - 1) <= self.misfit and excess >= max(0.5, self.standard_errors * share.standard_error)

    def suspects(self, share: Share) -> bool:
        return abs(share.value) >= SUSPICION * self.standard_errors * share.standard_error

    def rules_out(self, share: Share) -> bool:
        return share.value <= self.misfit and 1 - share.value >= self.standard_errors * share.standard_error


@dataclass
class Tested:
    name: str
    detail: str
    stages: int = 1


@dataclass
class BelowFloor:
    ruled_out: list[Tested] = field(default_factory=list)
    too_small: list[Tested] = field(default_factory=list)


@dataclass
class FaintFault:
    cause: Cause
    share: float
    standard_error: float


@dataclass
class Shares:
    found: FaintFault | None = None
    tested: BelowFloor = field(default_factory=BelowFloor)
    notes: list[str] = field(default_factory=list)
    is_in_doubt: bool = False
