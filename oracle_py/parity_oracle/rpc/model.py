"""What Rust asks of a model that has no family."""

import gc
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from ..backends.base import Backend
from ..backends.overlay import Overlay
from ..backends.transformers.body import has_a_body
from ..engine.instrument import InstrumentedModel
from ..engine.passes import MixedPrecision
from ..engine.reuse import KEPT_PRODUCTS
from ..engine.structure import is_within
from ..evidence.edges import edges_of
from ..evidence.pairing.steps import pair
from ..protocol import messages, served
from ..protocol.errors import MissingError
from ..protocol.stages import Role
from ..protocol.tensors import read
from ..protocol.wire import Endpoint
from ..scripts import suite
from ..scripts.capture import capture
from ..scripts.flat.script import FlatScript
from ..scripts.flat.steps import is_flat
from ..scripts.names import Place, parse
from ..scripts.trace import Dumped, TraceScript
from .repeated import RepeatedTrace, Survey
from .served import ServerOracle
from .trace import Trace


@dataclass
class SuiteCase:
    name: str
    purpose: str


class ModelOracle(Endpoint):
    """Any model, by its module paths."""

    def __init__(self, backend: Backend, source: messages.Source | None = None) -> None:
        self._source = source
        self._suite: list[suite.Case] = []
        self._reuses_surveys = False
        self._surveys: dict[Hashable, Survey] = {}
        self._take(backend)
        self._loaded = backend, backend.addition

    def _take(self, backend: Backend) -> None:
        self._backend, self._oracle = backend, InstrumentedModel(backend)
        self._overlay = Overlay(backend, self._oracle.weights.overlay)

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Origin():
                return self._backend.origin
            case messages.EndRun():
                return self._end_run()
            case messages.LayOver(name, weight):
                self._overlay.add(name, read(weight))
                return None
            case messages.Parameters(shapes):
                places = {
                    name: self._overlay.place(name, None if shape is None else tuple(shape)) for name, shape in shapes
                }
                return {name: place.parameter for name, place in places.items() if place}
            case messages.Inputs(request):
                return list(self._backend.processors.run(request).items())
            case messages.PairByValue(tensors) if self._is_flat([name for name, _ in tensors]):
                return None
            case messages.PairByValue(tensors, request, dtype):
                self._prepare_for([name for name, _ in tensors])
                return pair(self._oracle, dict(tensors), request, dtype)
            case served.OpenServer():
                return ServerOracle(self._oracle, message)
            case messages.ReuseSurveys(is_on):
                self._reuses_surveys = is_on
                return None
            case messages.ReadTrace() if self._reuses_surveys:
                return RepeatedTrace(self._read_trace(message), self._surveys)
            case messages.ReadTrace():
                return self._read_trace(message)
            case messages.Capture(request, dtype, new_tokens):
                return capture(self._whole_oracle(), self._backend.processors.run(request), dtype, new_tokens)
            case messages.PlanSuite(most_tokens, request):
                self._suite, notes = suite.cases(self._backend, most_tokens, request)
                return [SuiteCase(case.name, case.purpose) for case in self._suite], notes
            case messages.SuiteInputs(index):
                return list(self._suite[index].inputs.items())
            case messages.Edges():
                return edges_of(self._backend)
            case messages.CaptureCase(index, dtype):
                case = self._suite[index]
                return capture(self._whole_oracle(), case.inputs, dtype, case.new_tokens, stops=False)
        raise self.unexpected(message)

    def _end_run(self) -> bool:
        backend, addition = self._loaded
        self._surveys.clear()
        gc.collect()
        KEPT_PRODUCTS.begin_run()
        return self._backend is backend and backend.addition is addition and not self._oracle.weights.overlay

    def _whole_oracle(self) -> InstrumentedModel:
        # Without its library the addition is still listed as uncovered when the capture is judged.
        with suppress(MissingError):
            self._oracle.load_addition()
        return self._oracle

    def _is_of_the_body(self, places: set[Place]) -> bool:
        has_known_module = any(place.role == Role.MODULE and place.module in self._oracle.modules for place in places)
        has_its_output = any(
            Place(Role.OUTPUT, field) in places for field in ("last_hidden_state", "sentence_embedding")
        )
        return has_its_output and not has_known_module and has_a_body(self._backend)

    def _prepare_for(self, names: list[str]) -> None:
        places = {name.place for name in parse(names, self._backend.path_prefix)}
        if self._source and not self._oracle.weights.overlay and self._is_of_the_body(places):
            from ..backends.transformers.checkpoint import load_body

            self._take(load_body(self._source, self._backend.model, "the trace has its names"))
        if (addition := self._backend.addition) and any(
            place == Place(Role.OUTPUT, addition.field) or is_within(place.module, addition.member) for place in places
        ):
            self._oracle.load_addition()

    def _is_flat(self, names: list[str]) -> bool:
        return self._backend.has_tokens and is_flat(parse(names))

    def _read_trace(self, trace: messages.ReadTrace) -> Trace:
        self._prepare_for([name for name, _ in trace.tensors])
        dumped = Dumped(dict(trace.tensors), set(trace.trusted), set(trace.last_rows))
        mixed = MixedPrecision(dict(trace.module_dtypes), trace.cache_dtype, trace.roundings)
        script = FlatScript if self._is_flat(list(dumped.tensors)) else TraceScript
        return Trace(script(self._oracle, dumped, trace.request), trace.dtype, trace.is_dtype_stated, mixed)
