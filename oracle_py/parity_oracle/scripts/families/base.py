from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backends.transformers import loading
from ...backends.transformers.backend import TransformersBackend
from ...backends.transformers.processors import Processors
from ...engine.instrument import InstrumentedModel
from ...engine.taps import Rows, Tap
from ...protocol.request import Request
from ...protocol.stages import Holds, Stage


@dataclass
class Options:
    dtype: torch.dtype
    trust_remote_code: bool = False
    max_patches: int | None = None


class Family:
    """A family loads its model, and lists its taps. The defaults suit a model with no window plan."""

    model_class: str
    processor_class = "AutoProcessor"
    text_layers: str
    vision_layers: str
    head = "lm_head"
    plan_stages: tuple[Stage, ...] = ()

    def __init__(self, folder: str, options: Options) -> None:
        self.options = options
        loading.quieten()
        self.processor = self.load_processor(folder)
        processors = Processors(folder, False, self.processor)
        self.oracle = InstrumentedModel(TransformersBackend(self.load_model(folder), processors))

    def load_model(self, folder: str) -> Any:
        return loading.load(loading.named_class(self.model_class), folder, self.options.dtype)

    def load_processor(self, folder: str) -> Any:
        return loading.named_class(self.processor_class).from_pretrained(folder, trust_remote_code=False)

    def views_per_medium(self, request: Request) -> list[int]:
        """How many of the processor's normalising calls belong to each picture."""
        return [1] * (len(request.pictures) + bool(request.video))

    def plan(self, inputs: dict[str, Any]) -> list[Tensor]:
        """One tensor for each of `plan_stages`."""
        return []

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        raise TypeError("a text-only model has no vision stages")

    def taps_after_layer(self, layer: int) -> list[Tap]:
        """The stages between a decoder layer and the next, in a prompt that has pictures."""
        return []

    def depth(self, layers: str) -> int:
        return len(self.oracle.modules[layers])

    def tile_taps(self, norm: str | None, merger: str) -> list[Tap]:
        """The stages of a tower that has no plan and no rotary table."""
        layers = self.vision_layers
        return [
            Tap(Stage(Holds.VISION_EMBED), f"{layers}.0", "input", view=Rows()),
            *(Tap(Stage(Holds.VISION_LAYER, at), f"{layers}.{at}", view=Rows()) for at in range(self.depth(layers))),
            *([Tap(Stage(Holds.VISION_NORM), norm, view=Rows())] if norm else []),
            Tap(Stage(Holds.MERGER), merger, view=Rows()),
            Tap(Stage(Holds.FEATURES), merger, view=Rows()),
        ]
