"""What Rust asks of the stage at which a session stands. `src/plan/inquiry.rs` has the same types."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..rounding import Roundings
from ..session import Session
from ..stages import Stage
from ..wire import Endpoint, Offered, read
from . import faint
from .end_to_end import EndToEndTests, blocks_among, spans_blocks_in_16_bits
from .findings import Finding, Shares
from .inquiry import Conclusion, Inquiry, Searched
from .limits import Limits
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


@dataclass
class Suspicion:
    """What the tests below the floor hand on to the search for a cause."""

    stage: Stage
    span: list[str]
    findings: list[Finding]


class Diagnostician:
    """Lives as long as a session."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.watcher = Watcher(session)
        self.memory = faint.Memory()
        self.suspicion: Suspicion | None = None

    def questions(self, port: Offered) -> "Questions":
        return Questions(self, port)

    def close(self) -> None:
        self.watcher.close()
        self.memory, self.suspicion = faint.Memory(), None


class Questions(Endpoint):
    def __init__(self, diagnostician: Diagnostician, port: Offered) -> None:
        self._session, self._watcher, self._memory = diagnostician.session, diagnostician.watcher, diagnostician.memory
        self._diagnostician, self._port = diagnostician, port
        suspicion, stage = diagnostician.suspicion, self._session.offers["truth"].tap.stage
        self._suspicion = suspicion if suspicion and suspicion.stage == stage else None
        self._inquiry: Inquiry | None = None

    @cached_property
    def _watched(self) -> tuple[Scene, Tensor]:
        """With the baseline of its replay."""
        scene = Scene(self._session, self._watcher, read(self._port))
        if self._suspicion:
            scene.span = self._suspicion.span
        return scene, scene.watch()

    @property
    def _scene(self) -> Scene:
        return self._watched[0]

    def outline(self) -> Outline:
        scene = self._scene
        attention = scene.functions.get("attention")
        return Outline(to_dump_next(scene), attention.args[1].shape[1] if attention else None)

    def baseline_under(self, cache_dtype: torch.dtype | None, roundings: Roundings) -> Tensor:
        return under_mixture(self._session, cache_dtype, roundings)

    def materials(self) -> list[tuple[str, Tensor]]:
        return list(materials(self._scene).items())

    def parts(self) -> dict[str, Pair]:
        truths, baselines = (parts(self._scene, is_truth) for is_truth in (True, False))
        return {name: Pair(truth, baselines[name]) for name, truth in truths.items()}

    def search(self, seconds: float, limits: Limits) -> Searched:
        if self._inquiry is None:
            self._inquiry = Inquiry(*self._watched, limits, self._suspicion.findings if self._suspicion else [])
        return self._inquiry.search(seconds)

    def evaluate(self, index: int) -> Pair | None:
        assert self._inquiry
        result = self._inquiry.evaluate(index)
        return Pair(*result) if result else None

    def conclude(self, passing: list[int]) -> Conclusion:
        assert self._inquiry
        return self._inquiry.conclude(passing)

    def shares(self, limits: Limits, modules: list[str]) -> Shares:
        try:
            return self._shares(limits, modules)
        except Exception as error:  # Rust then counts the stage as not judged, and goes on with the next.
            reason = str(error).partition("\n")[0][:200]
            return Shares(failure=f"{type(error).__name__}: {reason}")

    def _shares(self, limits: Limits, modules: list[str]) -> Shares:
        entry, blocks = self._watcher.entry(), blocks_among(self._session, modules)
        tests: faint.StageTests | EndToEndTests
        if spans_blocks_in_16_bits(self._session, blocks):
            scene = Scene(self._session, self._watcher, read(self._port))
            tests = EndToEndTests(scene, blocks, self._memory.end_to_end, limits)
        elif entry:
            scene = Scene(self._session, self._watcher, read(self._port))
            tests = faint.StageTests(scene, entry, self._memory, limits)
        else:
            return Shares()
        if findings := tests.run():
            self._diagnostician.suspicion = Suspicion(scene.stage, scene.span, findings)
            return Shares(findings[0].reported())
        return tests.result
