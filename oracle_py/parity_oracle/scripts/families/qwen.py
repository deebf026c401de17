from typing import Any

import torch
from torch import Tensor

from ...backends.transformers.towers import frame_bounds, grid_of, window_plan
from ...engine.taps import Tap
from ...protocol.stages import FRAME_BOUNDS, GRID, VISION_ROPE, WINDOW_BOUNDS, WINDOW_INDEX, Holds, Stage
from .base import Family


def rope_tap(blocks: str) -> Tap:
    select, depends = "argument.position_embeddings", (GRID, WINDOW_INDEX)
    return Tap(VISION_ROPE, f"{blocks}.0", select, substitute=False, depends=depends, dtype=torch.float32)


class PackedTower(Family):
    """A family whose tower is Qwen's: the patches of all pictures in one sequence."""

    tower = "model.visual"
    vision_layers = "model.visual.blocks"
    plan_stages: tuple[Stage, ...] = (GRID, WINDOW_INDEX, WINDOW_BOUNDS, FRAME_BOUNDS)

    def plan(self, inputs: dict[str, Any]) -> list[Tensor]:
        grid = grid_of(inputs)
        assert grid is not None
        windows = window_plan(self.oracle.modules[self.tower], grid) if WINDOW_INDEX in self.plan_stages else ()
        return [grid, *windows, frame_bounds(grid)]

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        blocks, order = self.vision_layers, (GRID, WINDOW_INDEX)
        full = getattr(self.oracle.modules[self.tower], "fullatt_block_indexes", range(self.depth(blocks)))
        taps = [
            rope_tap(blocks),
            Tap(Stage(Holds.VISION_EMBED), f"{blocks}.0", "input", depends=order),
        ]
        for at in range(self.depth(blocks)):
            segments = FRAME_BOUNDS if at in full else WINDOW_BOUNDS
            taps.append(Tap(Stage(Holds.VISION_LAYER, at), f"{blocks}.{at}", depends=(*order, VISION_ROPE, segments)))
        return [*taps, *self.merger_taps(), Tap(Stage(Holds.FEATURES), self.tower, "pooler_output", depends=order)]

    def merger_taps(self) -> list[Tap]:
        return [Tap(Stage(Holds.MERGER), f"{self.tower}.merger")]


class Qwen25(PackedTower):
    model_class = "Qwen2_5_VLForConditionalGeneration"
    text_layers = "model.language_model.layers"


class Qwen2(Qwen25):
    model_class = "Qwen2VLForConditionalGeneration"
    plan_stages = (GRID, FRAME_BOUNDS)
