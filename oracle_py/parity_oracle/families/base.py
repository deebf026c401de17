from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from .. import loading
from ..instrument import Instrumented
from ..processing import Request, run_processor
from ..stages import Holds, Stage
from ..taps import Rows, Tap


@dataclass
class Options:
    dtype: torch.dtype
    trust_remote_code: bool = False
    max_patches: int | None = None
    attention: str = "eager"


class Family:
    """The defaults suit a model with 1D positions and no window plan."""

    model_class: str
    text_layers: str
    vision_layers: str
    head = "lm_head"
    plan_stages: tuple[Stage, ...] = ()
    # How the oracle came to be: "native", "assembled" or "remote code".
    origin = "native"

    def __init__(self, folder: str, options: Options) -> None:
        self.options = options
        self.processor = self.load_processor(folder)
        self.oracle = Instrumented(self.load_model(folder))
        self.model = self.oracle.model

    def load_model(self, folder: str) -> Any:
        model_class = getattr(transformers, self.model_class)
        return loading.load(model_class, folder, self.options.dtype, attn_implementation=self.options.attention)

    def load_processor(self, folder: str) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def run_processor(self, processor: Any, request: Request) -> dict[str, Any]:
        return run_processor(processor, request)

    def views_per_medium(self, request: Request) -> list[int]:
        """How many of the processor's normalising calls belong to each picture."""
        return [1] * (len(request.pictures) + bool(request.video))

    def plan(self, inputs: dict[str, Any]) -> list[Tensor]:
        """One tensor for each of `plan_stages`."""
        return []

    def positions(self, inputs: dict[str, Any]) -> Tensor:
        """`[axes, tokens]`."""
        return torch.arange(inputs["input_ids"].shape[1])[None]

    def before_step(self, inputs: dict[str, Any]) -> None:
        """Restores what the model remembers of this request, since other requests share the model."""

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
