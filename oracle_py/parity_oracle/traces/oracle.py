"""What Rust asks of a model that has no family, and of a trace of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import loading
from ..errors import InputError
from ..families import FAMILIES
from ..families.base import Options
from ..instrument import Instrumented
from ..lockstep import Arrival, Lockstep
from ..overlay import Overlay
from ..passes import MixedPrecision, Offer, Pass
from ..precision import Hollow, Precision
from ..processing import Request
from ..rounding import Roundings
from ..session import Passes, Session
from ..stages import PlannedStage, Role, Stage
from ..wire import Endpoint, Offered
from . import suite
from .body import is_of_the_body, is_only_a_body
from .capture import capture
from .lockstep import TraceLockstep
from .planning import BAD_ARGUMENTS, Planner, Surveyed
from .processors import Processors
from .script import Dumped, TraceScript
from .survey import HOLLOW_FILL, blocks_of

NARROW = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass
class SuiteCase:
    name: str
    purpose: str


class ModelOracle(Endpoint):
    """Any model, by its module paths."""

    def __init__(self, source: loading.Source) -> None:
        folder, dtype, trust_remote_code = source.folder, source.dtype, source.trust_remote_code
        self._source, self._family = source, None
        self._notes: list[str] = []
        config = loading.read_config(folder)
        if config.get("model_type") == "youtu_vl" and not (trust_remote_code and config.get("auto_map")):
            self._family = FAMILIES["youtu_vl"](folder, Options(dtype))
            self._oracle = self._family.oracle
        else:
            self._oracle = self._load(loading.own_model_class(folder, trust_remote_code))
            if is_only_a_body(self._oracle):
                self._take_the_body("the checkpoint holds no head")
        self._processors = Processors(folder, trust_remote_code, self._family and self._family.processor)
        self._overlay = Overlay(self._oracle)
        self._suite: list[suite.Case] = []

    def _load(self, model_class: Any) -> Instrumented:
        source = self._source
        options = {"trust_remote_code": source.trust_remote_code}
        return Instrumented(*loading.load_with_gaps(model_class, source.folder, source.dtype, **options))

    def _take_the_body(self, reason: str) -> None:
        named, body = type(self._oracle.model), type(self._oracle.model.base_model)
        self._oracle = self._load(body)
        self._overlay = Overlay(self._oracle)
        self._notes.append(f"the oracle is {body.__name__}, not the config's {named.__name__}: {reason}")

    def origin(self) -> str:
        is_remote = type(self._oracle.model).__module__.startswith("transformers_modules")
        return "assembled" if self._family else "remote code" if is_remote else "native"

    def lay_over(self, name: str, weight: Tensor) -> None:
        self._overlay.add(name, weight)

    def parameters(self, shapes: list[tuple[str, list[int] | None]]) -> dict[str, str]:
        """The model's own name for each of the checkpoint's tensors that it loads."""
        places = {name: self._overlay.place(name, None if shape is None else tuple(shape)) for name, shape in shapes}
        return {name: place.parameter for name, place in places.items() if place}

    def inputs(self, request: Request) -> list[tuple[str, Tensor]]:
        return list(self._processors.run(request).items())

    def trace(
        self,
        tensors: list[tuple[str, Offered]],
        trusted: list[str],
        last_rows: list[str],
        request: Request | None,
        dtype: torch.dtype,
        is_dtype_stated: bool,
        module_dtypes: list[tuple[str, torch.dtype]],
        cache_dtype: torch.dtype | None,
        roundings: Roundings,
    ) -> "Trace":
        if not self._oracle.weights.overlay and is_of_the_body(self._oracle, [name for name, _ in tensors]):
            self._take_the_body("the trace has its names")
        script = TraceScript(
            self._oracle, Dumped(dict(tensors), set(trusted), set(last_rows), request), self._processors
        )
        mixed = MixedPrecision(dict(module_dtypes), cache_dtype, roundings)
        return Trace(script, dtype, is_dtype_stated, mixed, self._notes)

    def capture(self, request: Request, dtype: torch.dtype, new_tokens: int) -> list[tuple[str, Tensor]]:
        return capture(self._oracle, self._processors, self._processors.run(request), dtype, new_tokens)

    def plan_suite(self, most_tokens: int, request: Request | None) -> tuple[list[SuiteCase], list[str]]:
        """Its cases, and notes on those that could not be made."""
        self._suite, notes = suite.cases(self._oracle, self._processors, most_tokens, request)
        return [SuiteCase(case.name, case.purpose) for case in self._suite], notes

    def capture_case(self, index: int, dtype: torch.dtype) -> list[tuple[str, Tensor]]:
        case = self._suite[index]
        return capture(self._oracle, self._processors, case.inputs, dtype, case.new_tokens, stops=False)


class _UnlikeError(BaseException):
    pass


class Trace(Endpoint):
    def __init__(
        self, script: TraceScript, dtype: torch.dtype, is_dtype_stated: bool, mixed: MixedPrecision, notes: list[str]
    ) -> None:
        self.script, self._dtype, self._mixed, self._notes = script, dtype, mixed, notes
        # In a trace that is otherwise f32, a 16-bit tensor shows that the port rounds there.
        outputs = [name for names in script.names for name in names.values() if name.place.role != Role.STATE]
        stored = {name.text: NARROW.get(script.dumped.tensors[name.text].dtype) for name in outputs}
        self._is_inferred = dtype == torch.float32 and not is_dtype_stated and not mixed.modules
        self._narrow = {name: own for name, own in stored.items() if own and self._is_inferred}
        is_narrow = dtype.itemsize == 2 or bool(mixed.modules) or mixed.roundings != Roundings()
        self._planner = Planner(script, is_narrow=is_narrow)
        self._touched: set[Stage] = set()
        self.stages: list[PlannedStage] = []

    def survey(self) -> Surveyed:
        found = self._planner.survey()
        self.stages = found.plan.stages
        found.notes += self._notes
        if narrow := self._dtype_with_wide_residuals():
            self._dtype, self._narrow = narrow, {}
            found.notes.append(
                f"the trace is judged as a port in {str(narrow).removeprefix('torch.')}: transformers in that dtype "
                "keeps just these tensors in f32. If the port computes in f32, say so with --dtype"
            )
        elif self._is_inferred and not self._narrow and self._has_the_dtypes_of(torch.bfloat16):
            found.notes.append(
                "the trace is judged as a port in f32, but transformers in 16 bits keeps all of its tensors in f32 "
                "too. If the port computes in 16 bits, say so with --dtype"
            )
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
        """Whether transformers in that dtype keeps just those tensors in f32 that the trace does."""
        compared = []

        def compare(offer: Offer) -> None:
            if offer.tap.module and offer.whole.is_floating_point():
                if (offer.whole.dtype == narrow) != (offer.tap.stage.name in self._narrow):
                    raise _UnlikeError
                compared.append(offer.tap.stage)

        hollow = Hollow(frozenset(blocks_of(self.script.oracle)), HOLLOW_FILL)
        run = Pass(self.script, Precision(narrow, hollow=hollow), compare)
        try:
            run.run_step(0, self.script.prepare(run))
        # A model may not run in 16 bits at all.
        except (_UnlikeError, InputError, *BAD_ARGUMENTS):
            return False
        return bool(compared)

    def session(self, passes: Passes) -> Endpoint:
        own = TraceLockstep(Session(self.script, self._dtype, passes, self._mixed), self.script)
        if not self._touched:
            return own
        coarsest = max(self._narrow.values(), key=lambda dtype: torch.finfo(dtype).eps)
        return TwoPrecisions(
            own, TraceLockstep(Session(self.script, coarsest, passes, self._mixed), self.script), self._touched
        )


class TwoPrecisions(Endpoint):
    """The model runs whole in both, so that the narrow one's rounding cannot leak into another stage's floor."""

    def __init__(self, wide: Lockstep, narrow: Lockstep, touched: set[Stage]) -> None:
        self._wide, self._narrow, self._touched = wide, narrow, touched
        self._judging = wide

    def call(self, method: str, message: str, tensors: list[Offered]) -> Any:
        """Questions about a stage go to the side that judges it."""
        answer = super().call if method in vars(TwoPrecisions) else self._judging.call
        return answer(method, message, tensors)

    def advance(self) -> Arrival | None:
        wide, narrow = self._wide.advance(), self._narrow.advance()
        is_touched = narrow is not None and narrow.stage in self._touched
        self._judging = self._narrow if is_touched else self._wide
        return narrow if is_touched else wide

    def supply(self, port: Tensor) -> None:
        self._wide.supply(port)
        self._narrow.supply(port)

    def close(self) -> None:
        self._wide.close()
        self._narrow.close()
