"""What Rust asks of the stage at which a session stands. `src/plan/inquiry.rs` has the same types."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..rounding import Roundings
from ..session import Session
from ..wire import Endpoint, Offered, read
from . import faint
from .findings import Limits, Shares
from .inquiry import Conclusion, Inquiry, Searched
from .mixtures import under_mixture
from .parts import materials, parts, to_dump_next
from .scene import Scene
from .watcher import Watcher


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
        self.watcher = Watcher(session)
        self.memory = faint.Memory()

    def questions(self, port: Offered) -> "Questions":
        return Questions(self, port)

    def close(self) -> None:
        self.watcher.close()
        self.memory = faint.Memory()


class Questions(Endpoint):
    def __init__(self, diagnostician: Diagnostician, port: Offered) -> None:
        self._session, self._watcher, self._memory = diagnostician.session, diagnostician.watcher, diagnostician.memory
        self._port = port

    @cached_property
    def _inquiry(self) -> Inquiry:
        return Inquiry(Scene(self._session, self._watcher, read(self._port)))

    def outline(self) -> Outline:
        scene = self._inquiry.scene
        attention = scene.functions.get("attention")
        return Outline(to_dump_next(scene), attention.args[1].shape[1] if attention else None)

    def baseline_under(self, cache_dtype: torch.dtype | None, roundings: Roundings) -> Tensor:
        return under_mixture(self._session, cache_dtype, roundings)

    def materials(self) -> list[tuple[str, Tensor]]:
        return list(materials(self._inquiry.scene).items())

    def parts(self) -> dict[str, Pair]:
        truths, baselines = (parts(self._inquiry.scene, is_truth) for is_truth in (True, False))
        return {name: Pair(truth, baselines[name]) for name, truth in truths.items()}

    def search(self, seconds: float) -> Searched:
        return self._inquiry.search(seconds)

    def evaluate(self, index: int) -> Pair | None:
        result = self._inquiry.evaluate(index)
        return Pair(*result) if result else None

    def conclude(self, passing: list[int]) -> Conclusion:
        return self._inquiry.conclude(passing)

    def shares(self, limits: Limits) -> Shares:
        entry = self._watcher.entry()
        if entry is None:
            return Shares()
        return faint.shares(self._session, self._watcher, self._memory, limits, read(self._port), entry)
