from typing import Any

from ..processing import Request
from ..taps import Tap
from .base import Family


class SmolVLM(Family):
    model_class = "Idefics3ForConditionalGeneration"
    text_layers = "model.text_model.layers"
    vision_layers = "model.vision_model.encoder.layers"

    def views_per_medium(self, request: Request) -> list[int]:
        count = self.processor.image_processor.get_number_of_image_patches
        return [max(1, count(image.height, image.width)[0]) for image in request.images()]

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        return self.tile_taps("model.vision_model.post_layernorm", "model.connector")
