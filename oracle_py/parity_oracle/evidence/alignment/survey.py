"""One plain run before the judging: the order of a trace's tensors, and what each answers for."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...engine.instrument import Forward
from ...engine.passes import Pass, TappedTensor
from ...engine.precision import Precision, ShapeOnly
from ...engine.structure import outermost
from ...engine.taps import results_of, selected
from ...protocol.stages import Role
from ...scripts.names import Place, state_name
from ...scripts.trace import Stream, TraceScript
from .flow import Flow, Mark, tensors_in
from .proposals import Proposals

# The first bits of a mark's sources are the inputs; module calls follow.
CACHED_TOKENS, ENCODER_TOKENS = 1, 2
FIRST_MODULE_BIT = 2
# Not zero, which a scale after the last module would leave as it is.
SHAPE_ONLY_FILL = 0.01
# Where a step's embeddings stand among its traced tensors.
EMBEDDINGS = Place(Role.INPUT, "inputs_embeds")


@dataclass
class Reached:
    place: Place
    # The outermost modules whose output reaches it before it reaches any other traced tensor.
    modules: list[str]
    # The traced tensors that it is computed from.
    follows: list[Place]


@dataclass
class SurveyedStep:
    reached: list[Reached] = field(default_factory=list)
    # The outermost modules whose output reaches no traced tensor.
    uncovered: list[str] = field(default_factory=list)
    # The fields of the model's result that no traced tensor comes as far as, and the modules left on the way to them.
    missing_fields: list[str] = field(default_factory=list)
    unreached: set[str] = field(default_factory=set)
    # How often each module was called.
    calls: Counter[str] = field(default_factory=Counter)
    # The model's main result, by its field's name.
    main_field: str = "logits"
    # What the cache holds after the step, by the names that a trace would use.
    states: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)


class SurveyPass(Pass):
    def __init__(self, script: TraceScript) -> None:
        super().__init__(script, Precision(torch.float32), self._note)
        self.trace = script
        self._all_fit = True
        # The traced tensors that are computed from a weight that the checkpoint lacks.
        self.undefined: list[str] = []
        self.proposals = Proposals(script)
        self.blocks = set(script.oracle.blocks)
        # Containers only pass on what their members compute, so nobody need answer for them.
        self._units = self.blocks | {
            path for path, module in script.oracle.modules.items() if next(module.children(), None) is None
        }

    def steps(self) -> list[SurveyedStep]:
        """Order and data flow need no values, so blocks give only shapes unless a map or a weight is at stake."""
        plain, script = self.precision, self.trace
        places = [place for names in script.names for place in names]
        are_known = all(place.module in script.oracle.modules and place.select != "keys" for place in places)
        if are_known and not script.backend.absent:
            self.precision = replace(plain, shape_only=ShapeOnly(frozenset(self.blocks), SHAPE_ONLY_FILL), fused=True)
            # Any error comes again below, from real values.
            with suppress(Exception):
                found = self._steps()
                reached = [{stage.place for stage in step.reached} for step in found]
                if self._all_fit and all(
                    reference >= names.keys() for reference, names in zip(reached, script.names, strict=True)
                ):
                    return found
            self.precision, self.proposals, self.span = plain, Proposals(script), []
        return self._steps()

    def _steps(self) -> list[SurveyedStep]:
        """Decode steps that repeat an earlier one's form are run only if a later step needs their cache."""
        forms = [self._form(step) for step in range(len(self.trace.calls))]
        first_of_form = {form: step for step, form in reversed(list(enumerate(forms)))}
        found: list[SurveyedStep] = []
        carried: dict[str, Any] = {}
        for step in range(max(first_of_form.values()) + 1):
            self._start(step)
            with self._flow:
                carried = self.run_step(step, carried) or {}
            self._step.states = [state_name(layer, name) for layer, name, _ in self.caches.all_states(carried["cache"])]
            self._step.calls = self._calls
            found.append(self._step)
        return found + [found[first_of_form[form]] for form in forms[len(found) :]]

    def _form(self, step: int) -> tuple[Any, ...]:
        call = self.trace.calls[step]
        has_features = bool(step in self.trace.driver.media.prompts and self.trace.driver.media.types(step).any())
        return frozenset(self.trace.names[step]), frozenset(call.given), call.length > 1, call.past > 0, has_features

    def _start(self, step: int) -> None:
        self._flow, self._step = Flow(), SurveyedStep()
        self._ran: list[str] = []
        self._answered = 0
        self._traced: list[Tensor] = []
        self._traced_sources: list[int] = []
        self._places = {name.text: place for place, name in self.trace.names[step].items()}
        prefix, given = self.trace.backend.token_prefix, self.trace.calls[step].given
        for name in ("input_ids", "inputs_embeds"):
            for argument, bit in {name: ENCODER_TOKENS, prefix + name: CACHED_TOKENS}.items():
                if argument in given:
                    self._flow.set_mark(given[argument], Mark(bit))

    def _modules(self, sources: int) -> list[str]:
        return [path for at, path in enumerate(self._ran) if sources >> (at + FIRST_MODULE_BIT) & 1]

    def _note(self, offer: TappedTensor) -> None:
        tap, reference, reached = offer.tap, offer.whole, self._step.reached
        place = self._places.get(tap.stage.name, EMBEDDINGS if tap.module else None)
        if place is None:
            return
        if self.trace.backend.absent and reference.isnan().any():
            self.undefined.append(tap.stage.name)
        mark = self._flow.mark_of(reference)
        follows = [earlier.place for at, earlier in enumerate(reached) if mark.stages >> at & 1]
        self._flow.set_mark(reference, Mark(mark.sources, 1 << len(reached)))
        reached.append(Reached(place, outermost(self._modules(mark.sources & ~self._answered)), follows))
        self._answered |= mark.sources
        self._traced_sources.append(mark.sources)
        # Few tensors can be the model's result, so no more are held.
        self._traced = [*self._traced[-3:], reference] if place.role != Role.STATE else self._traced
        is_cached, is_encoded = mark.sources & CACHED_TOKENS, mark.sources & ENCODER_TOKENS
        self.trace.streams[place] = Stream.CACHED if is_cached else Stream.ENCODER if is_encoded else Stream.NEITHER
        if place != EMBEDDINGS:
            self._all_fit &= (
                torch.Size(self.trace.held(self.step_index, tap.stage.name).shape).numel() == offer.tensor.numel()
            )
            self.proposals.try_layouts(self.trace.names[self.step_index][place], offer.tensor)

    def compute(self, call: tuple[str, int], forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().compute(call, forward, args, kwargs)
        if call[0] in self._units:
            reference = Mark(1 << (len(self._ran) + FIRST_MODULE_BIT))
            self._ran.append(call[0])
            # Only the first output is ever traced by default, but any may carry the module's work onwards.
            for tensor in tensors_in(output):
                self._flow.set_mark(tensor, self._flow.mark_of(tensor) | reference)
        second = Place(Role.MODULE, "1", *call)
        if second in self.trace.names[self.step_index] and selected(output, "1") is None:
            self.trace.add_up(second)
        if call[0]:
            self.proposals.try_names(self.step_index, call, selected(output, "output"))
        return output

    def module(self, path: str, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = super().module(path, forward, args, kwargs)
        if not path:
            self._find_gaps(output)
        return output

    def _find_gaps(self, output: Any) -> None:
        results = results_of(output)
        self._step.fields = list(results)
        used = 0
        for result in results.values():
            used |= self._flow.mark_of(result).sources
        # A norm or a pooler that the model computes and throws away is nobody's to port.
        matters = self.blocks | set(self._modules(used & ~self._answered))
        self._step.uncovered = outermost([path for path in self._modules(~self._answered) if path in matters])
        main = next((name for name in results if name != "loss"), None)
        if main is None:
            return
        self._step.main_field = main
        is_traced = any(
            reference.shape == results[main].shape and torch.equal(reference, results[main])
            for reference in self._traced
        )
        is_traced |= Place(Role.OUTPUT, main) in self._places.values()
        # A scale or a cap after the last module belongs to no module, but can be as wrong as any.
        if not (is_traced or self._step.uncovered):
            self._step.uncovered.append(f"output.{main}")
        sources = {name: self._flow.mark_of(result).sources for name, result in results.items() if name != "loss"}
        self._find_missing_fields(sources, main, is_traced)

    def _find_missing_fields(self, sources: dict[str, int], main: str, is_main_traced: bool) -> None:
        def follows_main(bits: int) -> bool:
            return bits != sources[main] and bits & sources[main] == sources[main]

        # What is computed from the main result, as a pooler's output is, many ports leave to their callers.
        wanted = {name: bits for name, bits in sources.items() if not follows_main(bits)}
        is_passed = is_main_traced or any(map(follows_main, self._traced_sources))
        for name, bits in wanted.items():
            unreached = self._modules(bits & ~self._answered)
            is_a_step_to_main = name != main and bits & sources[main] == bits
            if (unreached and not is_a_step_to_main) or (name == main and not is_passed):
                self._step.missing_fields.append(name)
                self._step.unreached |= {*unreached, f"output.{name}"}
