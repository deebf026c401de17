"""The results of the tests below the floor. `src/plan/inquiry.rs` has those that Rust reads."""

from dataclasses import dataclass, field

from ..protocol.shares import Share
from .hypothesis import Hypothesis


@dataclass
class Described:
    name: str
    detail: str


@dataclass
class Tested:
    name: str
    detail: str
    stages: int = 1


@dataclass
class BelowFloor:
    ruled_out: list[Tested] = field(default_factory=list)
    too_small: list[Tested] = field(default_factory=list)

    def note(self, name: str, detail: str, is_ruled_out: bool) -> None:
        (self.ruled_out if is_ruled_out else self.too_small).append(Tested(name, detail))


@dataclass
class BelowFloorFault:
    suspect: Described
    share: float
    standard_error: float


@dataclass
class OpenBlock:
    block: str
    branch: str
    rows: int
    rows_needed: int | None


@dataclass
class Shares:
    found: BelowFloorFault | None = None
    tested: BelowFloor = field(default_factory=BelowFloor)
    failure: str | None = None
    open: list[OpenBlock] = field(default_factory=list)
    is_in_doubt: bool = False


@dataclass
class Finding:
    """A fault along which the error lies. That makes a breach, but not yet its cause: another fault may lie so too."""

    hypothesis: Hypothesis
    share: Share
    faults: int = 1

    def reported(self) -> BelowFloorFault:
        suspect = Described(self.hypothesis.name, self.hypothesis.detail)
        return BelowFloorFault(suspect, self.share.value, self.share.standard_error)
