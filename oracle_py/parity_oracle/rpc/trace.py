"""What Rust asks of a trace before it is judged: its plan, and the precision of each stage."""

from dataclasses import replace

import torch

from ..engine.passes import MixedPrecision, Pass, TappedTensor
from ..engine.precision import Precision, ShapeOnly
from ..engine.session import Session
from ..engine.soundness import refuse_unsound
from ..evidence.alignment.planning import BAD_ARGUMENTS, Planner, Surveyed
from ..evidence.alignment.survey import SHAPE_ONLY_FILL
from ..evidence.rounding_mode import rounds_toward_zero
from ..protocol import messages
from ..protocol.errors import InputError
from ..protocol.roundings import Roundings
from ..protocol.stages import PlannedStage, Role, Stage
from ..protocol.wire import Endpoint
from ..scripts.trace import TraceScript
from .session import Lockstep
from .trace_session import TraceLockstep, TwoPrecisions

NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class _UnlikeError(BaseException):
    pass


class Trace(Endpoint):
    def __init__(self, script: TraceScript, dtype: torch.dtype, is_dtype_stated: bool, mixed: MixedPrecision) -> None:
        self.script, self._dtype, self._mixed = script, dtype, mixed
        # In a trace that is otherwise f32, a 16-bit tensor shows that the port rounds there.
        outputs = [name for names in script.names for name in names.values() if name.place.role != Role.STATE]
        stored = {name.text: NARROW.get(script.dumped.tensors[name.text].dtype) for name in outputs}
        self._is_inferred = dtype == torch.float32 and not is_dtype_stated and not mixed.modules
        self._narrow = {name: narrow for name, narrow in stored.items() if narrow and self._is_inferred}
        is_narrow = dtype.itemsize == 2 or bool(mixed.modules) or mixed.roundings != Roundings()
        self._planner = Planner(script, is_narrow=is_narrow)
        self._touched: set[Stage] = set()
        self.stages: list[PlannedStage] = []

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Survey():
                return self.survey()
            case messages.OpenTrace(passes):
                return self.session(passes)
        raise self.unexpected(message)

    def survey(self) -> Surveyed:
        found = self._planner.survey()
        self.stages = found.plan.stages
        found.notes += [*self.script.notes(), *self.script.backend.notes]
        if narrow := self._dtype_with_wide_residuals():
            self._dtype, self._narrow = narrow, {}
            found.notes.append(
                f"the trace is judged as a port in {str(narrow).removeprefix('torch.')}: the reference in that dtype "
                "keeps just these tensors in f32. If the port computes in f32, say so with --dtype"
            )
        elif self._is_inferred and not self._narrow and self._has_the_dtypes_of(torch.bfloat16):
            found.notes.append(
                "the trace is judged as a port in f32, but the reference in 16 bits keeps all of its tensors in f32 "
                "too. If the port computes in 16 bits, say so with --dtype"
            )
        if not self.script.refusal and rounds_toward_zero(self.script, self._dtype, self._mixed):
            self._mixed = replace(self._mixed, roundings=self._mixed.roundings.toward_zero())
            found.notes.append("the port rounds to the stated formats toward zero, so the baseline does too")
        for dtype in () if self.script.backend.is_known_sound else dict.fromkeys((self._dtype, *self._narrow.values())):
            refuse_unsound(self.script, dtype)
        self._touched = self._planner.touched_by(set(self._narrow))
        if self._touched:
            found.notes.append(
                f"{len(self._narrow)} tensors, such as {next(iter(self._narrow))}, are stored in 16 bits, "
                f"so they and the stages computed from them have 16-bit floors ({len(self._touched)} in all)"
            )
        found.is_all_f32 = self._dtype == torch.float32 and not self._touched and self._mixed == MixedPrecision()
        return found

    def _dtype_with_wide_residuals(self) -> torch.dtype | None:
        """Some models, as Mamba, add up their blocks in f32, so that a 16-bit port's trace is mostly f32."""
        if len(set(self._narrow.values())) != 1:
            return None
        narrow = next(iter(self._narrow.values()))
        return narrow if self._has_the_dtypes_of(narrow) else None

    def _has_the_dtypes_of(self, narrow: torch.dtype) -> bool:
        """Whether the reference in that dtype keeps just those tensors in f32 that the trace does."""
        compared = []

        def compare(offer: TappedTensor) -> None:
            if offer.tap.module and offer.whole.is_floating_point():
                if (offer.whole.dtype == narrow) != (offer.tap.stage.name in self._narrow):
                    raise _UnlikeError
                compared.append(offer.tap.stage)

        shape_only = ShapeOnly(frozenset(self.script.oracle.blocks), SHAPE_ONLY_FILL)
        run = Pass(self.script, Precision(narrow, shape_only=shape_only), compare)
        try:
            run.run_step(0, self.script.prepare(run))
        # A model may not run in 16 bits at all.
        except (_UnlikeError, InputError, *BAD_ARGUMENTS):
            return False
        return bool(compared)

    def session(self, passes: messages.Passes, shape_only: ShapeOnly | None = None) -> Lockstep:
        def in_dtype(dtype: torch.dtype) -> Lockstep:
            return TraceLockstep(Session(self.script, dtype, passes, self._mixed, shape_only), self.script)

        if not self._touched:
            return in_dtype(self._dtype)
        coarsest = max(self._narrow.values(), key=lambda dtype: torch.finfo(dtype).eps)
        return TwoPrecisions(in_dtype(self._dtype), in_dtype(coarsest), self._touched)
