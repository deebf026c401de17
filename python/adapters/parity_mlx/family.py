"""Where a family's stages are found in mlx-vlm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm import prompt_utils, utils
from PIL import Image, ImageSequence

from .job import Job, Request
from .watch import Call, Watch

Stages = dict[str, Any]
# Called once the request has run, when the watched calls have been made.
Reader = Callable[[], Stages]


def rows(values: Any) -> Any:
    return values.reshape(-1, values.shape[-1])


def layer_stages(layers: list[list[Call]]) -> Stages:
    outputs = {f"vision.layer.{at}": rows(calls[0].result) for at, calls in enumerate(layers)}
    return {"vision.embed": rows(layers[0][0].input), **outputs}


def resized_stages(pictures: list[Any]) -> Stages:
    """Each is `[3, height, width]`, or `[frames, 3, height, width]`."""
    channels_last = (np.moveaxis(np.asarray(pixels), -3, -1) for pixels in pictures)
    return {
        f"image.{at}.resized": mx.array(pixels[0] if len(pixels.shape) == 4 and len(pixels) == 1 else pixels)
        for at, pixels in enumerate(channels_last)
    }


def _frames(files: list[str]) -> list[Any]:
    frames = []
    for file in files:
        with Image.open(file) as picture:
            frames += [utils.load_image(frame) for frame in ImageSequence.Iterator(picture)]
    return frames


class Family(ABC):
    """The defaults suit a model with a processor in mlx-vlm, 1D positions and a plain cache."""

    # Sentences for the report, on the stages that are not mlx-vlm's own work.
    caveats: tuple[str, ...] = ()

    def __init__(self, folder: Path, job: Job) -> None:
        self.model = utils.load_model(folder, lazy=True)
        self.model.set_dtype({"f32": mx.float32, "bf16": mx.bfloat16, "f16": mx.float16}[job.dtype])
        mx.eval(self.model.parameters())
        self.processor = self.load_processor(folder, job)

    def load_processor(self, folder: Path, job: Job) -> Any:
        # Left unsaid, mlx-vlm trusts the checkpoint's code.
        return utils.load_processor(folder, add_detokenizer=False, trust_remote_code=False)

    def prompt(self, request: Request) -> str:
        return str(prompt_utils.get_chat_template(self.processor, request.conversation, add_generation_prompt=True))

    def inputs(self, request: Request) -> dict[str, Any]:
        """What `mlx_vlm.generate` would hand to the model."""
        video = {"videos": [_frames(request.video)], "fps": request.fps} if request.video else {}
        inputs: dict[str, Any] = utils.prepare_inputs(
            self.processor,
            images=request.pictures or None,
            prompts=self.prompt(request),
            add_special_tokens=utils.should_add_special_tokens(self.model.config.model_type, self.processor),
            **video,
        )
        return inputs

    @abstractmethod
    def watch_pixels(self, watch: Watch) -> Reader:
        """`image.N.resized`."""

    @abstractmethod
    def watch_tower(self, watch: Watch) -> Reader:
        """The plans and the `vision.*` stages."""

    def watch_positions(self, watch: Watch) -> Reader:
        """MLX's rotary kernel takes no positions: it counts its rows from an offset."""
        rotations = watch.calls(self.model.layers[0].self_attn.rope)

        def read() -> Stages:
            first = rotations[0]
            return {"position_ids": (first.arguments["offset"] + mx.arange(first.input.shape[-2]))[None]}

        return read

    def cached(self, cache: Any) -> tuple[Any, Any]:
        """One layer's keys and values, each `[1, heads, tokens, width]`."""
        return cache.keys, cache.values
