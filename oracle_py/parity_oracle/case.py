"""The script of a built-in family's request: from picture files to the last decode step."""

import inspect
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .families.base import Family
from .passes import Pass, cache_argument
from .precision import all_in_f64
from .processing import Processed, Request, process
from .taps import NewCacheRows, Rows, Step, Tap, View

TEXT_PLANS = ("input_ids", "position_ids")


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
        self.request = request
        self.media = len(request.pictures) + bool(request.video)
        # The port's tokens so far: each step is judged on the port's own prefix.
        self.tokens: list[int] = []

    @cached_property
    def processed(self) -> Processed:
        return self.process()

    def process(self, resized: list[Tensor] | None = None) -> Processed:
        return process(self.family.processor, self.request, self.family.run_processor, resized)

    def stage_names(self) -> list[str]:
        """Those of the prompt. Each decode step repeats the layers, their caches and the logits."""
        names = [f"image.{at}.resized" for at in range(self.media)]
        if self.media:
            names += ["patches", *self.family.plan_stages]
        names += TEXT_PLANS
        step = self._text_step({}, 0, 1)
        taps = [*(self.family.vision_taps({}) if self.media else ()), *step.taps]
        for layer, cached in reversed(step.cache_taps.items()):
            after = next(at for at, tap in enumerate(taps) if tap.stage == f"text.layer.{layer}") + 1
            taps[after:after] = cached
        return names + [tap.stage for tap in taps]

    def prepare(self, run: Pass) -> dict[str, Any]:
        own = self.processed.inputs
        inputs = dict(own)
        if self.media:
            inputs[pixels_name(own)] = self._patches(run)
            for name, plan in zip(self.family.plan_stages, self.family.plan(own), strict=True):
                run.offer(Tap(name, "", substitute=False, depends=("grid",)), plan)
        run.offer(Tap("input_ids", "", substitute=False, depends=("grid",)), own["input_ids"][0])
        run.offer(Tap("position_ids", "", substitute=False, depends=("grid", "input_ids")), self.family.positions(own))
        return inputs

    def _patches(self, run: Pass) -> Tensor:
        calls, resized = iter(self.processed.resized), list[Tensor]()
        changed = False
        for at, count in enumerate(self.family.views_per_medium(self.request)):
            own = torch.cat([_as_views(next(calls)) for _ in range(count)])
            kept = run.offer(Tap(f"image.{at}.resized", "", view=Pixels()), own)
            changed |= not torch.equal(kept, own)
            resized += kept.chunk(count)
        # Patches are f32 whatever the port's dtype, so their truth is always f64.
        with all_in_f64() if run.is_truth else nullcontext():
            inputs = (self.process(resized) if changed or run.is_truth else self.processed).inputs
        return run.offer(Tap("patches", "", dtype=torch.float32), inputs[pixels_name(inputs)])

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
        family, prefix = self.family, f"decode.{index - 1}." if index else ""
        layers = family.text_layers
        step = Step({name: value for name, value in inputs.items() if name != "cache"}, [])
        step.inputs |= {"use_cache": True, cache_argument(family.model) or "cache": inputs.get("cache")}
        if "logits_to_keep" in inspect.signature(family.model.forward).parameters:
            step.inputs["logits_to_keep"] = 1
        if index == 0:
            step.taps.append(Tap("embeddings", f"{layers}.0", "input", view=Rows(), depends=("input_ids",)))
        for at in range(family.depth(layers)):
            stage = f"{prefix}layer.{at}" if index else f"text.layer.{at}"
            step.taps.append(Tap(stage, f"{layers}.{at}", view=Rows(), depends=TEXT_PLANS))
            step.cache_taps[at] = [
                Tap(f"{prefix}kv.{at}.{name}", "", f"{name}s", view=NewCacheRows(length), depends=TEXT_PLANS)
                for name in ("key", "value")
            ]
        step.taps.append(Tap(f"{prefix}logits", family.head, view=LastRow(), substitute=False))
        return step


def _as_views(pixels: Tensor) -> Tensor:
    return pixels.reshape(-1, *pixels.shape[-3:])
