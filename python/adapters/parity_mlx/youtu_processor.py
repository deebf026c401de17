"""Stands in for the processor that ships with Youtu-VL as remote code. Nothing here is mlx-vlm's."""

import json
import math
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import transformers
from mlx_vlm.utils import load_image
from parity_child import InputError
from torchvision.transforms.v2 import functional

from .job import Request

DEFAULT_PATCH_CAP = 36864
SCALE_STEP = 0.02


class StandInProcessor:
    def __init__(self, folder: Path, config: Any, cap: int | None) -> None:
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        self.mean, self.std = (np.float32(settings.get(name, 0.5)) for name in ("image_mean", "image_std"))
        self.resample = settings.get("resample", 2)
        self.patch, self.merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
        self.cap = cap or DEFAULT_PATCH_CAP
        self.image_id, self.video_id = config.image_token_id, config.video_token_id
        self.tokenizer = transformers.TokenizersBackend.from_pretrained(folder)

    def resize(self, picture: Any, cap: int) -> Any:
        """`[3, height, width]`, in whole merge groups."""
        if cap < self.merge**2:
            raise InputError(f"a cap of {cap} patches holds no merge group. Give at least {self.merge**2}.")
        group, scale = self.patch * self.merge, 1.0
        while True:
            size = [group * max(1, math.ceil(edge * scale / group)) for edge in (picture.height, picture.width)]
            if math.prod(size) <= cap * self.patch**2:
                return functional.resize(functional.pil_to_tensor(picture), size, self.resample).numpy()
            scale -= SCALE_STEP

    def patches(self, pixels: Any) -> Any:
        values = (np.moveaxis(pixels, 0, -1).astype(np.float32) / 255 - self.mean) / self.std
        group = (self.merge, self.patch)
        values = values.reshape(len(values) // math.prod(group), *group, -1, *group, 3)
        return values.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, self.patch**2 * 3)

    def expand(self, ids: list[int], grids: list[list[int]]) -> list[int]:
        placeholder = self.image_id if self.image_id in ids else self.video_id
        if ids.count(placeholder) != len(grids):
            raise InputError(
                f"the prompt has {ids.count(placeholder)} placeholders for {len(grids)} pictures. Give one for each."
            )
        counts = (math.prod(grid) // self.merge**2 for grid in grids)
        return [token for token in ids for _ in range(next(counts) if token == placeholder else 1)]

    def inputs(self, prompt: str, request: Request) -> dict[str, Any]:
        if request.video:
            raise InputError("Youtu-VL takes no video. Give its frames as pictures.")
        begun = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
        ids = self.tokenizer.encode(prompt, add_special_tokens=not begun)
        if not request.pictures:
            return {"input_ids": mx.array([ids])}
        pictures = [self.resize(load_image(file), request.patch_cap or self.cap) for file in request.pictures]
        grids = [[edge // self.patch for edge in pixels.shape[1:]] for pixels in pictures]
        return {
            "input_ids": mx.array([self.expand(ids, grids)]),
            "pixel_values": mx.array(np.concatenate([self.patches(pixels) for pixels in pictures])),
            "spatial_shapes": mx.array(grids),
        }
