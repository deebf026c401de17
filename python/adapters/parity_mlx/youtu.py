"""Youtu-VL. mlx-vlm has the model, and leaves the processor to the checkpoint's remote code."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from .family import Family, Reader, Stages, layer_stages, resized_stages
from .job import Job, Request
from .packed import segment_stages
from .watch import Watch
from .youtu_processor import StandInProcessor


def _in_window_order(values: Any, window_index: Any) -> Any:
    return values.reshape(len(window_index), -1)[window_index].reshape(values.shape)


class YoutuVL(Family):
    caveats = (
        "mlx-vlm has no Youtu-VL processor and the checkpoint's remote code is not run, so image.N.resized, patches, "
        "grid and input_ids come from parity's stand-in and say nothing about mlx-vlm.",
    )

    processor: StandInProcessor

    def load_processor(self, folder: Path, job: Job) -> StandInProcessor:
        return StandInProcessor(folder, self.model.config, job.max_patches)

    def inputs(self, request: Request) -> dict[str, Any]:
        return self.processor.inputs(self.prompt(request), request)

    def watch_pixels(self, watch: Watch) -> Reader:
        resizes = watch.calls(self.processor, "resize")
        return lambda: resized_stages([call.result for call in resizes])

    def watch_tower(self, watch: Watch) -> Reader:
        tower, encoder = self.model.vision_tower, self.model.vision_tower.encoder
        whole, plans = watch.calls(tower), watch.calls(encoder, "get_window_index")
        layers = [watch.calls(layer) for layer in encoder.layers]
        norm, merger = watch.calls(tower.post_layernorm), watch.calls(tower.merger)

        def read() -> Stages:
            window_index = plans[0].result[0]
            return {
                "grid": mx.pad(whole[0].arguments["spatial_shapes"], [(0, 0), (1, 0)], constant_values=1),
                "window_index": window_index,
                **segment_stages(layers, encoder.fullatt_block_indexes),
                "vision.rope": mx.concatenate(list(layers[0][0].arguments["position_embeddings"]), axis=-1),
                **layer_stages(layers),
                # mlx-vlm restores the order before these two.
                "vision.norm": _in_window_order(norm[0].result, window_index),
                "vision.merger": _in_window_order(merger[0].result, window_index),
                "vision.features": whole[0].result,
            }

        return read

    def cached(self, cache: Any) -> tuple[Any, Any]:
        """The latent, and the rotated key. MLX keeps each rotated pair side by side; HF splits them in halves."""
        latent, key = super().cached(cache)
        if self.model.config.text_config.rope_interleave:
            key = mx.concatenate([key[..., 0::2], key[..., 1::2]], axis=-1)
        return latent, key
