"""LLaVA, with a CLIP or a SigLIP tower."""

from typing import Any

from mlx_vlm.utils import load_image
from parity_child import InputError

from .family import Family, Reader, layer_stages, resized_stages, rows
from .job import Request
from .watch import Watch


class Llava(Family):
    caveats = (
        "image.N.resized and patches come from transformers' Pillow image processor, which mlx-vlm calls for LLaVA.",
        "mlx-vlm's LLaVA processor was called directly: prepare_inputs gives it a padding argument that it passes on "
        "to transformers' image processor, which refuses it.",
    )

    def inputs(self, request: Request) -> dict[str, Any]:
        if request.video:
            raise InputError("LLaVA takes no video. Give its frames as pictures.")
        if not request.pictures:
            return super().inputs(request)
        return dict(self.processor(images=[load_image(file) for file in request.pictures], text=self.prompt(request)))

    def watch_pixels(self, watch: Watch) -> Reader:
        rescales = watch.calls(self.processor.image_processor, "rescale")
        return lambda: resized_stages([call.input for call in rescales])

    def watch_tower(self, watch: Watch) -> Reader:
        layers = [watch.calls(layer) for layer in self.model.vision_tower.vision_model.encoder.layers]
        projector = watch.calls(self.model.multi_modal_projector)
        merge = watch.calls(self.model, "_merge_input_ids_with_image_features")
        return lambda: {
            **layer_stages(layers),
            "vision.merger": rows(projector[0].result),
            "vision.features": rows(merge[0].arguments["image_features"]),
        }
