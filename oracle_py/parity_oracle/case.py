"""The script of a built-in family's request: from picture files to the last decode step."""

import inspect
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .exercise import too_few_pictures
from .families.base import Family
from .passes import Pass, cache_argument
from .precision import all_in_f64
from .processing import Processed, Request, process
from .stages import GRID, INPUT_IDS, POSITION_IDS, Gaps, Holds, PlannedStage, RequestPlan, Stage
from .taps import NewCacheRows, Rows, Step, Tap, View
from .tokenising import Tokenisation

TEXT_PLANS = (INPUT_IDS, POSITION_IDS)
PATCHES_TAP = Tap(Stage(Holds.PATCHES), "", dtype=torch.float32)
IDS_TAP = Tap(INPUT_IDS, "", substitute=False, depends=(GRID,))
POSITIONS_TAP = Tap(POSITION_IDS, "", substitute=False, depends=(GRID, INPUT_IDS))


class Pixels(View):
    """`[height, width, 3]`, with a first axis where a picture has several tiles or frames."""

    def show(self, own: Tensor) -> Tensor:
        return own.permute(0, 2, 3, 1).squeeze(0)

    def restore(self, own: Tensor, port: Tensor) -> Tensor:
        return port.reshape(-1, *port.shape[-3:]).permute(0, 3, 1, 2)


class LastRow(View):
    def show(self, own: Tensor) -> Tensor:
        return own[:, -1]


def pixels_name(inputs: dict[str, Any]) -> str:
    return "pixel_values" if "pixel_values" in inputs else "pixel_values_videos"


class CaseScript:
    exact_rotary = True

    def __init__(self, family: Family, request: Request) -> None:
        self.family = family
        self.oracle = family.oracle
        # Until the port's ids say otherwise. Goldens keep this one, which the built-in port has too.
        self.request = replace(request, tokenisation=Tokenisation.AS_FILED)
        self.media = len(request.pictures) + bool(request.video)
        # The port's tokens so far: each step is judged on the port's own prefix.
        self.tokens: list[int] = []

    @cached_property
    def processed(self) -> Processed:
        return self.process()

    def process(self, resized: list[Tensor] | None = None) -> Processed:
        return process(self.family.processor, self.request, self.family.run_processor, resized)

    def tokenise_by(self, tokenisation: Tokenisation) -> None:
        if tokenisation is not self.request.tokenisation:
            self.request = replace(self.request, tokenisation=tokenisation)
            self.processed = self.process()

    def plan(self) -> RequestPlan:
        """The stages of the prompt. Each decode step repeats the layers, their caches and the logits."""
        taps = [self._resized_tap(at) for at in range(self.media)]
        if self.media:
            taps += [PATCHES_TAP, *self._plan_taps()]
        taps += [IDS_TAP, POSITIONS_TAP, *(self.family.vision_taps({}) if self.media else ())]
        step = self._text_step({}, 0, 1)
        for tap in step.taps:
            taps += [tap, *(step.cache_taps[tap.stage.index] if tap.stage.holds == Holds.LAYER else ())]
        stages = [PlannedStage(tap.stage, tap.depends, [tap.module] if tap.module else []) for tap in taps]
        # The families refuse sliding windows and RoPE switches, so the prompt's length leaves no gap.
        gaps = too_few_pictures(self.family.model.config, len(self.request.pictures))
        return RequestPlan(stages, Gaps(unexercised=gaps, can_decode=True))

    def _resized_tap(self, medium: int) -> Tap:
        return Tap(Stage(Holds.RESIZED, medium), "", view=Pixels())

    def _plan_taps(self) -> list[Tap]:
        return [Tap(stage, "", substitute=False, depends=(GRID,)) for stage in self.family.plan_stages]

    def prepare(self, run: Pass) -> dict[str, Any]:
        own = self.processed.inputs
        patches = {}
        if self.media:
            patches[pixels_name(own)] = self._patches(run)
            for tap, plan in zip(self._plan_taps(), self.family.plan(own), strict=True):
                run.offer(tap, plan)
        run.offer(IDS_TAP, own["input_ids"][0])
        # The port's ids may have picked the other tokenisation.
        own = self.processed.inputs
        run.offer(POSITIONS_TAP, self.family.positions(own))
        return own | patches

    def _patches(self, run: Pass) -> Tensor:
        calls, resized = iter(self.processed.resized), list[Tensor]()
        changed = False
        for at, count in enumerate(self.family.views_per_medium(self.request)):
            own = torch.cat([_as_views(next(calls)) for _ in range(count)])
            kept = run.offer(self._resized_tap(at), own)
            changed |= not torch.equal(kept, own)
            resized += kept.chunk(count)
        # Patches are f32 whatever the port's dtype, so their truth is always f64.
        with all_in_f64() if run.is_truth else nullcontext():
            inputs = (self.process(resized) if changed or run.is_truth else self.processed).inputs
        return run.offer(PATCHES_TAP, inputs[pixels_name(inputs)])

    def step(self, index: int, carried: dict[str, Any]) -> Step | None:
        if index > len(self.tokens):
            return None
        self.family.before_step(self.processed.inputs)
        if index == 0:
            step = self._text_step({**carried, "cache": None}, 0, carried["input_ids"].shape[1])
            step.taps += self.family.vision_taps(carried) if self.media else []
            return step
        return self._text_step(
            {"input_ids": torch.tensor([[self.tokens[index - 1]]]), "cache": carried["cache"]}, index, 1
        )

    def _text_step(self, inputs: dict[str, Any], index: int, length: int) -> Step:
        family, layers = self.family, self.family.text_layers
        step = Step({name: value for name, value in inputs.items() if name != "cache"}, [])
        step.inputs |= {"use_cache": True, cache_argument(family.model) or "cache": inputs.get("cache")}
        if "logits_to_keep" in inspect.signature(family.model.forward).parameters:
            step.inputs["logits_to_keep"] = 1
        if index == 0:
            step.taps.append(Tap(Stage(Holds.EMBEDDINGS), f"{layers}.0", "input", view=Rows(), depends=(INPUT_IDS,)))
        for at in range(family.depth(layers)):
            stage = Stage(Holds.LAYER, at, index)
            step.taps.append(Tap(stage, f"{layers}.{at}", view=Rows(), depends=TEXT_PLANS))
            step.cache_taps[at] = [
                Tap(Stage(holds, at, index), "", select, view=NewCacheRows(length), depends=TEXT_PLANS)
                for holds, select in ((Holds.CACHED_KEY, "keys"), (Holds.CACHED_VALUE, "values"))
            ]
            if index == 0 and self.media:
                step.taps += family.taps_after_layer(at)
        step.taps.append(Tap(Stage(Holds.LOGITS, step=index), family.head, view=LastRow(), substitute=False))
        return step


def _as_views(pixels: Tensor) -> Tensor:
    return pixels.reshape(-1, *pixels.shape[-3:])
