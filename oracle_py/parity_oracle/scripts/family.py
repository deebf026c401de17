"""The taps of a built-in family's request: from picture files to the last decode step."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends.transformers.config import too_few_pictures
from ..backends.transformers.processing import Processed, process
from ..engine.passes import Pass
from ..engine.precision import all_in_f64, is_rotary
from ..engine.structure import is_within
from ..engine.taps import NewCacheRows, Rows, Step, Tap, View
from ..protocol.request import Request, Tokenisation
from ..protocol.stages import GRID, INPUT_IDS, POSITION_IDS, Gaps, Holds, PlannedStage, RequestPlan, Stage
from .base import CallScript
from .calls import Call
from .driver import Driver

if TYPE_CHECKING:
    # It would import transformers, which the diagnosis of a plain module must not.
    from .families.base import Family

TEXT_PLANS = (INPUT_IDS, POSITION_IDS)
PATCHES_TAP = Tap(Stage(Holds.PATCHES), "", dtype=torch.float32)
IDS_TAP = Tap(INPUT_IDS, "", substitute=False, depends=(GRID,))
POSITIONS_TAP = Tap(POSITION_IDS, "", substitute=False, depends=(GRID, INPUT_IDS))


class Pixels(View):
    """`[height, width, 3]`, with a first axis where a picture has several tiles or frames."""

    def show(self, reference: Tensor) -> Tensor:
        return reference.permute(0, 2, 3, 1).squeeze(0)

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        return port.reshape(-1, *port.shape[-3:]).permute(0, 3, 1, 2)


class LastRow(View):
    def show(self, reference: Tensor) -> Tensor:
        return reference[:, -1]


def pixels_name(inputs: dict[str, Any]) -> str:
    return "pixel_values" if "pixel_values" in inputs else "pixel_values_videos"


class FamilyScript(CallScript):
    request: Request

    def __init__(self, family: "Family", request: Request) -> None:
        # Until the port's ids say otherwise. Goldens keep this one, which the built-in port has too.
        super().__init__(family.oracle, replace(request, tokenisation=Tokenisation.AS_FILED))
        self.family = family
        self.media = len(request.pictures) + bool(request.video)
        decoder, modules = family.text_layers.rpartition(".")[0], family.oracle.modules
        # Every port computes a tower's rotary table in f32.
        self.exact_modules = frozenset(
            path for path in modules if is_rotary(modules[path]) and not is_within(path, decoder)
        )
        self._switches = {"logits_to_keep": torch.tensor(1)} if self.backend.takes("logits_to_keep") else {}

    @cached_property
    def processed(self) -> Processed:
        return self.process()

    @cached_property
    def driver(self) -> Driver:  # type: ignore[override]
        return Driver(self.backend, [Call(self.processed.inputs | self._switches)])

    def process(self, resized: list[Tensor] | None = None) -> Processed:
        return process(self.family.processor, self.request, resized)

    def tokenisations(self) -> dict[Tokenisation, Tensor]:
        """The prompt's ids by each that is right for it."""
        made = self.backend.processors.run_each_tokenisation(self.request, made=self.processed.inputs)
        return {tokenisation: inputs["input_ids"][0] for tokenisation, inputs in made.items()}

    def tokenise_by(self, tokenisation: Tokenisation) -> None:
        if tokenisation is not self.request.tokenisation:
            self.request = replace(self.request, tokenisation=tokenisation)
            self.processed = self.process()
            vars(self).pop("driver", None)

    def add_token(self, token: int) -> None:
        """Each step is judged on the port's own prefix."""
        self.add_decode_step(torch.tensor([[token]]), **self._switches)

    def plan(self) -> RequestPlan:
        """The stages of the prompt. Each decode step repeats the layers, their caches and the logits."""
        taps = [self._resized_tap(at) for at in range(self.media)]
        if self.media:
            taps += [PATCHES_TAP, *self._plan_taps()]
        taps += [IDS_TAP, POSITIONS_TAP, *(self.family.vision_taps({}) if self.media else ())]
        for tap in self._text_taps(0):
            taps += [tap, *(_cache_taps(tap.stage.index, 0, 1) if tap.stage.holds == Holds.LAYER else ())]
        stages = [PlannedStage(tap.stage, tap.depends, [tap.module] if tap.module else []) for tap in taps]
        # The families refuse sliding windows and RoPE switches, so the prompt's length leaves no gap.
        gaps = too_few_pictures(self.backend.config, len(self.request.pictures))
        return RequestPlan(stages, Gaps(unexercised=gaps, can_decode=True))

    def _resized_tap(self, medium: int) -> Tap:
        return Tap(Stage(Holds.RESIZED, medium), "", view=Pixels())

    def _plan_taps(self) -> list[Tap]:
        return [Tap(stage, "", substitute=False, depends=(GRID,)) for stage in self.family.plan_stages]

    def prepare(self, run: Pass) -> dict[str, Any]:
        reference = self.processed.inputs
        patches = {}
        if self.media:
            patches[pixels_name(reference)] = self._patches(run)
            for tap, plan in zip(self._plan_taps(), self.family.plan(reference), strict=True):
                run.offer(tap, plan)
        run.offer(IDS_TAP, reference["input_ids"][0])
        run.offer(POSITIONS_TAP, self.driver.positions.of_a_prompt())
        return {"arguments": patches}

    def _patches(self, run: Pass) -> Tensor:
        calls, resized = iter(self.processed.resized), list[Tensor]()
        changed = False
        for at, count in enumerate(self.family.views_per_medium(self.request)):
            reference = torch.cat([_as_views(next(calls)) for _ in range(count)])
            kept = run.offer(self._resized_tap(at), reference)
            changed |= not torch.equal(kept, reference)
            resized += kept.chunk(count)
        # Patches are f32 whatever the port's dtype, so their truth is always f64.
        with all_in_f64() if run.is_truth else nullcontext():
            inputs = (self.process(resized) if changed or run.is_truth else self.processed).inputs
        return run.offer(PATCHES_TAP, inputs[pixels_name(inputs)])

    def add_taps(self, step: Step, index: int, is_truth: bool) -> None:
        step.taps = self._text_taps(index)
        step.taps += self.family.vision_taps(self.processed.inputs) if self.media and index == 0 else []
        length, layers = self.driver.calls[index].length, range(self.family.depth(self.family.text_layers))
        step.cache_taps = {layer: _cache_taps(layer, index, length) for layer in layers}

    def _text_taps(self, index: int) -> list[Tap]:
        family, layers, taps = self.family, self.family.text_layers, list[Tap]()
        if index == 0:
            taps.append(Tap(Stage(Holds.EMBEDDINGS), f"{layers}.0", "input", view=Rows(), depends=(INPUT_IDS,)))
        for at in range(family.depth(layers)):
            taps.append(Tap(Stage(Holds.LAYER, at, index), f"{layers}.{at}", view=Rows(), depends=TEXT_PLANS))
            taps += family.taps_after_layer(at) if index == 0 and self.media else []
        return [*taps, Tap(Stage(Holds.LOGITS, step=index), family.head, view=LastRow(), substitute=False)]


def _cache_taps(layer: int, index: int, length: int) -> list[Tap]:
    return [
        Tap(Stage(holds, layer, index), "", select, view=NewCacheRows(length), depends=TEXT_PLANS)
        for holds, select in ((Holds.CACHED_KEY, "keys"), (Holds.CACHED_VALUE, "values"))
    ]


def _as_views(pixels: Tensor) -> Tensor:
    return pixels.reshape(-1, *pixels.shape[-3:])
