"""What Rust asks of the stage at which a session stands. `src/plan/inquiry.rs` has the same types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from ..session import Session
from ..wire import Endpoint, Offered, read
from .inquiry import Inquiry
from .parts import materials, parts, to_dump_next


@dataclass
class Pair:
    truth: Tensor
    baseline: Tensor


@dataclass
class Outline:
    dump_next: list[str]
    heads: int | None


class Diagnostician:
    """Lives as long as a session."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def questions(self, port: Offered) -> "Questions":
        return Questions(self, port)


class Questions(Endpoint):
    def __init__(self, diagnostician: Diagnostician, port: Offered) -> None:
        self._diagnostician, self._port = diagnostician, port

    @cached_property
    def _inquiry(self) -> Inquiry:
        return Inquiry(self._diagnostician.session, read(self._port))

    def outline(self) -> Outline:
        scene = self._inquiry.scene
        attention = scene.functions.get("attention")
        return Outline(to_dump_next(scene), attention.args[1].shape[1] if attention else None)

    def materials(self) -> list[tuple[str, Tensor]]:
        return list(materials(self._inquiry.scene).items())

    def parts(self) -> dict[str, Pair]:
        truths, baselines = (parts(self._inquiry.scene, is_truth) for is_truth in (True, False))
        return {name: Pair(truth, baselines[name]) for name, truth in truths.items()}

    def search(self, seconds: float) -> dict[str, Any]:
        found = [{"name": one.name, "detail": one.detail} for one in self._inquiry.hypotheses]
        return {"tried": len(found), "trying": None, "finalists": found}

    def evaluate(self, index: int) -> Pair | None:
        result = self._inquiry.evaluate(index)
        return Pair(*result) if result else None

    def conclude(self, passing: list[int]) -> dict[str, Any]:
        held = [self._inquiry.hypotheses[index] for index in passing]
        is_alone = len({one.name for one in held}) == 1
        cause = {"name": held[0].name, "detail": held[0].detail, "confirmed": is_alone} if held else None
        return {"cause": cause, "holding": passing, "notes": []}

    def shares(self, limits: Any) -> dict[str, Any]:
        return {"found": None, "tested": {}, "notes": []}
