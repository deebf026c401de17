from typing import Any

from ...engine.taps import Tap
from .base import Family


class Llava(Family):
    model_class = "LlavaForConditionalGeneration"
    text_layers = "model.language_model.layers"
    vision_layers = "model.vision_tower.encoder.layers"

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        return self.tile_taps(None, "model.multi_modal_projector")
