"""Youtu-VL. transformers has no such model, so the oracle is assembled, or is the checkpoint's own code."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...backends.transformers import loading
from ...backends.transformers.hooks import IS_OLDER
from ...backends.transformers.towers import frame_bounds, window_plan
from ...backends.transformers.youtu import older
from ...backends.transformers.youtu.assembly import assemble
from ...backends.transformers.youtu.processor import ProcessorOfOwnCode, YoutuProcessor
from ...engine.taps import Tap, View
from ...protocol.errors import InputError
from ...protocol.stages import VISION_ROPE, Holds, Stage
from .base import Family, Options
from .qwen import PackedTower, rope_tap


class YoutuVL(PackedTower):
    tower = "visual"
    vision_layers = "visual.blocks"
    text_layers = "text.model.layers"
    head = "text.lm_head"

    def __new__(cls, folder: str, options: Options) -> Any:
        remote = options.trust_remote_code and loading.read_config(folder).get("auto_map")
        return RemoteYoutuVL(folder, options) if remote else super().__new__(cls)

    def load_model(self, folder: str) -> Any:
        return assemble(folder)

    def load_processor(self, folder: str) -> Any:
        return YoutuProcessor(folder, self.options.max_patches)

    def merger_taps(self) -> list[Tap]:
        return [
            Tap(Stage(Holds.VISION_NORM), "visual.merger.post_layernorm"),
            Tap(Stage(Holds.MERGER), "visual.merger"),
        ]


@dataclass
class InWindowOrder(View):
    """The published code restores the order before its last norm; the stages are in window order."""

    window_index: Tensor | None = None

    def show(self, reference: Tensor) -> Tensor:
        rows = reference.reshape(-1, reference.shape[-1])
        if self.window_index is None:
            return rows
        return rows.reshape(len(self.window_index), -1)[self.window_index].reshape(rows.shape)

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        if self.window_index is not None:
            port = port.reshape(len(self.window_index), -1)[self.window_index.argsort()]
        return port.reshape(reference.shape)


class RemoteYoutuVL(Family):
    """Finds its stages by the paths that the published weight names give."""

    vision_layers = "siglip2.vision_model.encoder.layers"
    text_layers = "model.layers"
    plan_stages = PackedTower.plan_stages

    def load_model(self, folder: str) -> Any:
        config = loading.read_config(folder)["vision_config"]
        sizes = {name: config[name] for name in ("window_size", "patch_size")}
        self.geometry = SimpleNamespace(spatial_merge_size=config.get("spatial_merge_size", 2), **sizes)
        model_class = loading.own_model_class(folder, trust_remote_code=True)
        try:
            model = loading.load(model_class, folder, self.options.dtype, trust_remote_code=True)
        except (ImportError, AttributeError, KeyError, TypeError) as error:
            if IS_OLDER:
                raise
            raise InputError(
                f"its own code does not load in this version of transformers ({error!r}). The published code needs "
                "4.56 or 4.57: name such an environment with --python. `./dev older-oracle FOLDER` makes one."
            ) from error
        return older.cache_latents(model)

    def load_processor(self, folder: str) -> Any:
        return ProcessorOfOwnCode(folder, self.options.max_patches)

    def plan(self, inputs: dict[str, Any]) -> list[Tensor]:
        grid = torch.nn.functional.pad(inputs["spatial_shapes"], (1, 0), value=1)
        if IS_OLDER:
            return [grid, *older.window_plan(self.geometry, grid), older.frame_bounds(grid)]
        return [grid, *window_plan(self.geometry, grid), frame_bounds(grid)]

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        layers, depends = self.vision_layers, (*self.plan_stages, VISION_ROPE)
        rows, ordered = InWindowOrder(), InWindowOrder(self.plan(inputs)[1] if inputs else None)
        return [
            rope_tap(layers),
            Tap(Stage(Holds.VISION_EMBED), f"{layers}.0", "input", view=rows, depends=depends[:2]),
            *(
                Tap(Stage(Holds.VISION_LAYER, at), f"{layers}.{at}", view=rows, depends=depends)
                for at in range(self.depth(layers))
            ),
            Tap(Stage(Holds.VISION_NORM), "siglip2.vision_model.post_layernorm", view=ordered, depends=depends[:2]),
            Tap(Stage(Holds.MERGER), "merger", view=ordered, depends=depends[:2]),
            Tap(Stage(Holds.FEATURES), "merger", view=rows, depends=depends[:2]),
        ]
