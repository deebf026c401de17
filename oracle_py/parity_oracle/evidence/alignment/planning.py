"""A trace's plan: its stages in the model's order, and what they leave open."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...backends.refusals import refuse_missing, some_of
from ...backends.transformers.config import too_few_pictures, unexercised
from ...backends.transformers.processing import PICTURE_LIBRARIES
from ...engine.passes import Pass
from ...engine.precision import Precision, computing_in
from ...protocol.errors import InputError
from ...protocol.stages import Gaps, PlannedStage, RequestPlan, Role, Stage
from ...scripts import inputs
from ...scripts.calls import nearest
from ...scripts.media import picture_count
from ...scripts.names import Name, Place, state_name, without_step
from ...scripts.trace import TraceScript
from .. import row_labels
from .survey import EMBEDDINGS, SurveyedStep, SurveyPass

# What a model raises when its arguments do not fit together.
BAD_ARGUMENTS = (RuntimeError, ValueError, IndexError, TypeError, KeyError, AttributeError, StopIteration)
SHOWN_NAMES = 8
LONGEST_ERROR = 400


@dataclass
class Surveyed:
    plan: RequestPlan
    notes: list[str] = field(default_factory=list)
    # A map under which tensors that do not fit would.
    proposed_map: str | None = None
    # The library whose resize the trace's pixels match.
    backend: str | None = None
    is_all_f32: bool = False


def _has(step: SurveyedStep, place: Place) -> bool:
    """Whether the model computes that tensor in this step."""
    if place.role == Role.STATE:
        return state_name(place.layer, place.select) in step.states
    return place.select in step.fields if place.role == Role.OUTPUT else place.call < step.calls[place.module]


class Planner:
    def __init__(self, script: TraceScript, is_narrow: bool) -> None:
        self._script, self._is_narrow = script, is_narrow
        self.steps: list[SurveyedStep] = []

    def survey(self) -> Surveyed:
        script, survey = self._script, SurveyPass(self._script)
        try:
            self.steps = survey.steps()
        except InputError:
            raise
        except BAD_ARGUMENTS as error:
            if not self._is_the_traces_fault(error):
                raise
            said = textwrap.shorten(str(error), LONGEST_ERROR)
            script.refusal = InputError(
                f"the model does not run on the trace's inputs ({type(error).__name__}: {said}). "
                + (
                    "Compare them with those of `parity capture`."
                    if script.backend.has_tokens
                    else "Dump each argument of `forward` as it was given."
                )
            )
            # A wrong input may be why, and that is the better answer.
            if all(check.is_equal() for check in script.checks[0].values()):
                raise script.refusal from error
            return self._about_inputs(Surveyed(RequestPlan(self._unordered_stages(), self._gaps())))
        self._refuse_unreached(survey)
        if survey.undefined:
            remedy = f" If the model has no use for {some_of(survey.undefined)}, ignore that in a map."
            refuse_missing(script.backend.absent, remedy)
        found = Surveyed(RequestPlan(self._stages(), self._gaps()), proposed_map=survey.proposals.as_map())
        found.plan.row_labels = row_labels.describe(script)
        reached = [stage for step in self._distinct_steps() for stage in step.reached]
        spans = [[path for path in stage.modules if path in survey.blocks] for stage in reached]
        found.plan.gaps.coarse = self._is_narrow and any(len(span) > 1 for span in spans)
        if untraced := list(dict.fromkeys(path for span in spans for path in span[:-1])):
            found.notes.append(
                f"{len(untraced)} blocks, from {untraced[0]} on, are judged only as part of a longer span"
            )
        if absent := script.backend.absent:
            found.notes.append(f"the checkpoint lacks {some_of(absent)}, which no traced tensor is computed from")
        return self._about_inputs(found)

    def _distinct_steps(self) -> list[SurveyedStep]:
        return list({id(step): step for step in self.steps}.values())

    def _is_the_traces_fault(self, error: Exception) -> bool:
        """Only if the model fails without the survey too, and does not fail so on the plainest input."""
        backend = self._script.backend
        try:
            Pass(self._script, Precision(torch.float32), lambda offer: None).run()
            return False
        except BAD_ARGUMENTS as again:
            if isinstance(again, NotImplementedError | RecursionError) or "allocate memory" in str(again):
                return False
        if not backend.has_tokens:
            return True
        ids = torch.tensor([[5, 6, 7]])
        try:
            with computing_in(Precision(torch.float32)):
                backend.call({"input_ids": ids, f"{backend.token_prefix}input_ids": ids})
        except BAD_ARGUMENTS as plainest:
            lacks_input = isinstance(error, TypeError | AttributeError | ValueError)
            return lacks_input or (type(plainest), str(plainest)) != (type(error), str(error))
        return True

    def _refuse_unreached(self, survey: SurveyPass) -> None:
        unreached = []
        for names, step in zip(self._script.names, self.steps, strict=True):
            reached = {stage.place for stage in step.reached}
            unreached += [name for place, name in names.items() if place not in reached]
        if not unreached:
            return
        lines = [self._why_unreached(name) for name in unreached[:SHOWN_NAMES]]
        if len(unreached) > SHOWN_NAMES:
            lines.append(f"... and {len(unreached) - SHOWN_NAMES} more.")
        lines.append("Rename or ignore them in a map file, and pass it with --map.")
        if proposed := survey.proposals.as_map():
            lines += ["Proposed from matching values, and not applied:", "", proposed]
        raise InputError("\n".join(lines))

    def _why_unreached(self, name: Name) -> str:
        step, place = self.steps[name.step], name.place
        if place.role == Role.STATE:
            known = nearest(name.text, step.states)
            return f"`{name.text}`: the model caches no such tensor on these inputs. Nearest: {known}."
        if place.role == Role.OUTPUT:
            return f"`{name.text}`: the model returns no such tensor. It returns: {', '.join(step.fields)}."
        paths = [path for path in self._script.oracle.modules if path]
        if place.module in paths:
            return f"`{name.text}`: that module gives no such tensor on these inputs, or is not called that often."
        return f"`{name.text}` matches no module. Nearest: {nearest(place.module, paths)}."

    def _stages(self) -> list[PlannedStage]:
        script, stages = self._script, list[PlannedStage]()
        for index, (names, step) in enumerate(zip(script.names, self.steps, strict=True)):
            stages += [PlannedStage(script.input_stage(index, argument)) for argument in script.checks[index]]
            tables = script.tables(index)
            for reached in step.reached:
                if reached.place == EMBEDDINGS:
                    stages.append(PlannedStage(script.input_stage(index, EMBEDDINGS.select), (), reached.modules))
                else:
                    name = names[reached.place]
                    stages.append(PlannedStage(script.stage(name), script.depends(name, tables), reached.modules))
        stages += [PlannedStage(tap.stage) for tap, _ in script.token_stages()]
        return self._with_sources(stages) + self._never_given()

    def _with_sources(self, stages: list[PlannedStage]) -> list[PlannedStage]:
        """Says how each is made of the trace's tensors."""
        script = self._script
        return [
            replace(stage, part=script.part(stage.id.step, stage.id.name), addend=script.addends.get(stage.id.name))
            for stage in stages
        ]

    def _whole_steps(self) -> list[int]:
        """The steps that must reach the output."""
        return sorted(set(range(len(self.steps))) - self._script.chunks())

    def _never_given(self) -> list[PlannedStage]:
        """What a step lacks of what the others have. That is where a port died, so nothing excuses it."""
        script, steps, whole = self._script, self.steps, self._whole_steps()
        with_outputs = [step for step in script.calls_for_steps() if script.names[step]]
        counts = Counter(place for step in with_outputs for place in script.names[step])
        spelt = {place: without_step(name.text) for names in script.names for place, name in names.items()}
        furthest = min(with_outputs, key=lambda step: len(steps[step].unreached), default=0)
        stages = []
        for index in whole:
            own, step = script.names[index], steps[index]
            others = len(with_outputs) - bool(own)
            # One prompt and one later step may well be traced differently.
            wanted = [place for place, count in counts.items() if count == others > 1]
            wanted += script.names[furthest] if step.unreached > steps[furthest].unreached else ()
            lacking = [spelt[place] for place in dict.fromkeys(wanted) if place not in own and _has(step, place)]
            if index and not own and not lacking:
                lacking = [f"output.{step.main_field}"]
            prefix = next(iter(script.calls[index].texts.values())).partition("input.")[0]
            stages += [PlannedStage(Stage.named(Role.OUTPUT, prefix + name, index)) for name in lacking]
        return stages

    def _missing_outputs(self) -> list[str]:
        fields = [(step, field) for step in self._whole_steps() for field in self.steps[step].missing_fields]
        return list(dict.fromkeys(f"{'step.*.' if step else ''}output.{field}" for step, field in fields))

    def _unordered_stages(self) -> list[PlannedStage]:
        script = self._script
        checked = [script.input_stage(0, argument) for argument in script.checks[0]]
        traced = [script.stage(name) for names in script.names for name in names.values()]
        return self._with_sources([PlannedStage(stage) for stage in (*checked, *traced)])

    def _gaps(self) -> Gaps:
        script, backend = self._script, self._script.backend
        request, tokens = script.request, max(call.past + call.length for call in script.calls)
        pictures = len(request.pictures) if request else max(picture_count(call.given) for call in script.calls)
        # Any of the likely tokens is right then, which says little of the port's sampler.
        sampled = ["tokens"] if script.choices and script.choices.are_sampled else []
        traced = [self.steps[call] for call in script.calls_for_steps()] if self.steps else []
        uncovered = [path for step in traced for path in step.uncovered]
        can_decode = backend.caches.argument is not None and backend.can_generate
        is_cache_idle = can_decode and len(script.calls) > 1 and not any(call.past for call in script.calls)
        return Gaps(
            uncovered=list(dict.fromkeys(uncovered + (backend.addition.paths if backend.addition else []))),
            trusted=inputs.taken_on_trust(script.calls, script.checked_inputs()) + script.unstated() + sampled,
            missing_outputs=self._missing_outputs(),
            unexercised_config=unexercised(backend.config, tokens),
            unexercised=too_few_pictures(backend.config, pictures)
            + ["the cache (no step goes on from one)"] * is_cache_idle,
            can_decode=can_decode,
        )

    def _about_inputs(self, found: Surveyed) -> Surveyed:
        requested, request = self._script.requested, self._script.request
        if not (requested and request):
            return found
        found.notes += filter(None, [requested.tokenisation_note])
        if lacking := [f"input.{name}" for name in requested.left_out]:
            found.notes.append(f"the trace lacks {', '.join(lacking)}, so the oracle took the processor's")
        elif request.pictures and requested.failures():
            found.notes.append(f"the inputs match neither backend; {PICTURE_LIBRARIES[requested.library]} is nearer")
        elif request.pictures:
            found.backend = PICTURE_LIBRARIES[requested.library]
            found.notes.append(f"the inputs match the processor's {found.backend} backend")
        return found

    def touched_by(self, narrow: set[str]) -> set[Stage]:
        """The stages that are stored in 16 bits or computed from one that is, in that step or through the cache."""
        script, touched = self._script, set[Stage]()
        through_cache: set[Place] = set()
        for names, step in zip(script.names, self.steps, strict=False):
            stored: set[Any] = {place for place, name in names.items() if name.text in narrow}
            for reached in step.reached:
                if stored.intersection(reached.follows):
                    through_cache.add(reached.place)
                if reached.place in names and (reached.place in stored or reached.place in through_cache):
                    touched.add(script.stage(names[reached.place]))
        return touched
