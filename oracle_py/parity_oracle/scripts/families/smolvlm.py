from typing import Any

from ...backends.transformers import loading
from ...backends.transformers.processing import images_of
from ...engine.taps import Tap
from ...protocol.request import Request
from .base import Family


class SmolVLM(Family):
    text_layers = "model.text_model.layers"
    vision_layers = "model.vision_model.encoder.layers"

    def load_model(self, folder: str) -> Any:
        has_video = loading.read_config(folder)["model_type"] == "smolvlm"
        self.model_class = "SmolVLMForConditionalGeneration" if has_video else "Idefics3ForConditionalGeneration"
        return super().load_model(folder)

    def views_per_medium(self, request: Request) -> list[int]:
        if request.video:
            return [1]
        count = self.processor.image_processor.get_number_of_image_patches
        return [max(1, count(image.height, image.width)[0]) for image in images_of(request)]

    def vision_taps(self, inputs: dict[str, Any]) -> list[Tap]:
        return self.tile_taps("model.vision_model.post_layernorm", "model.connector")
