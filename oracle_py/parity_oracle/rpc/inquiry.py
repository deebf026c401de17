"""What Rust asks of the stage at which a session stands. `src/plan/inquiry.rs` has the same types."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..diagnosis import below_floor
from ..diagnosis.context import StageContext
from ..diagnosis.end_to_end import EndToEndTests, blocks_among, spans_blocks_in_16_bits
from ..diagnosis.findings import Finding, Shares
from ..diagnosis.inquiry import Inquiry
from ..diagnosis.mixtures import under_mixture
from ..diagnosis.parts import materials, parts, to_dump_next
from ..engine.passes import MixedPrecision
from ..engine.session import Session
from ..engine.watcher import Watcher
from ..protocol import messages
from ..protocol.limits import Limits
from ..protocol.stages import Stage
from ..protocol.tensors import HeldTensor, read
from ..protocol.wire import Endpoint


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
        self.memory = below_floor.Memory()
        self.suspicion: Suspicion | None = None

    def questions(self, port: HeldTensor) -> "Questions":
        return Questions(self, port)

    def close(self) -> None:
        self.watcher.close()
        self.memory, self.suspicion = below_floor.Memory(), None


class Questions(Endpoint):
    def __init__(self, diagnostician: Diagnostician, port: HeldTensor) -> None:
        self.session, self._watcher, self.memory = diagnostician.session, diagnostician.watcher, diagnostician.memory
        self._diagnostician, self._port = diagnostician, port
        suspicion, stage = diagnostician.suspicion, self.session.offers["truth"].tap.stage
        self._suspicion = suspicion if suspicion and suspicion.stage == stage else None
        self._inquiry: Inquiry | None = None

    @cached_property
    def _watched(self) -> tuple[StageContext, Tensor]:
        """With the baseline of its replay."""
        context = StageContext(self.session, self._watcher, read(self._port))
        if self._suspicion:
            context.span = self._suspicion.span
        return context, context.watch()

    @property
    def _context(self) -> StageContext:
        return self._watched[0]

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.AskOutline():
                attention = self._context.functions.get("attention")
                return Outline(to_dump_next(self._context), attention.args[1].shape[1] if attention else None)
            case messages.BaselineUnder(module_dtypes, cache_dtype, roundings):
                return under_mixture(self.session, MixedPrecision(dict(module_dtypes), cache_dtype, roundings))
            case messages.Materials():
                return list(materials(self._context).items())
            case messages.Parts():
                truths, baselines = (parts(self._context, is_truth) for is_truth in (True, False))
                return {name: Pair(truth, baselines[name]) for name, truth in truths.items()}
            case messages.AskShares(limits, modules):
                return self.shares(limits, modules)
            case messages.Search(seconds, limits):
                findings = self._suspicion.findings if self._suspicion else []
                self._inquiry = self._inquiry or Inquiry(*self._watched, limits, findings)
                return self._inquiry.search(seconds)
            case messages.Evaluate(index) if self._inquiry:
                result = self._inquiry.evaluate(index)
                return Pair(*result) if result else None
            case messages.Conclude(passing, too_noisy) if self._inquiry:
                self._inquiry.too_noisy = too_noisy
                return self._inquiry.conclude(passing)
        raise self.unexpected(message)

    def shares(self, limits: Limits, modules: list[str]) -> Shares:
        try:
            return self._shares(limits, modules)
        except Exception as error:  # Rust then counts the stage as not judged, and goes on with the next.
            reason = str(error).partition("\n")[0][:200]
            return Shares(failure=f"{type(error).__name__}: {reason}")

    def _shares(self, limits: Limits, modules: list[str]) -> Shares:
        entry, blocks = self._watcher.entry(), blocks_among(self.session, modules)
        tests: below_floor.StageTests | EndToEndTests
        if spans_blocks_in_16_bits(self.session, blocks):
            context = StageContext(self.session, self._watcher, read(self._port))
            tests = EndToEndTests(context, blocks, self.memory.end_to_end, limits)
        elif entry:
            context = StageContext(self.session, self._watcher, read(self._port))
            tests = below_floor.StageTests(context, entry, self.memory, limits)
        else:
            return Shares()
        if findings := tests.run():
            self._diagnostician.suspicion = Suspicion(context.stage, context.span, findings)
            return Shares(findings[0].reported())
        return tests.result
