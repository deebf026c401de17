"""Youtu-VL's processor: its own size rule round SigLIP2's resize and normalisation."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import image_utils

from .. import loading
from ..hooks import IS_OLDER

DEFAULT_PATCH_CAP = 36864


class YoutuProcessor:
    def __init__(self, folder: str, cap: int | None) -> None:
        config = loading.read_config(folder)
        self.cap = cap or DEFAULT_PATCH_CAP
        self.merge = config["vision_config"].get("spatial_merge_size") or 2
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        # In either version, the class that resizes with torchvision.
        images = getattr(transformers, "Siglip2ImageProcessorFast" if IS_OLDER else "Siglip2ImageProcessor")
        self.image_processor = images.from_pretrained(folder)
        ids = [config.get("image_token_id", 128264), config.get("video_token_id", 128265)]
        self.placeholders = self.tokenizer.convert_ids_to_tokens(ids)

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        return self.tokenizer.apply_chat_template(*args, **kwargs)

    def grid(self, height: int, width: int, cap: int) -> tuple[int, int]:
        group, scale = self.image_processor.patch_size * self.merge, 1.0
        while True:
            rows, columns = (max(1, math.ceil(edge * scale / group)) * self.merge for edge in (height, width))
            if rows * columns <= cap:
                return rows, columns
            scale -= 0.02

    def patches(self, image: Any, cap: int) -> Tensor:
        """`[rows of groups, columns of groups, patches in a group, dy * dx * channel]`."""
        images, merge = self.image_processor, self.merge
        patch, (rows, columns) = images.patch_size, self.grid(image.height, image.width, cap)
        as_tensor = images._process_image if IS_OLDER else images.process_image
        pixels = images.resize(
            as_tensor(image, do_convert_rgb=images.do_convert_rgb is not False),
            image_utils.SizeDict(height=rows * patch, width=columns * patch),
            image_utils.pil_torch_interpolation_mapping[images.resample] if IS_OLDER else images.resample,
        )
        constants = (tuple(images.image_mean), tuple(images.image_std))
        values: Tensor = images.rescale_and_normalize(
            pixels, images.do_rescale, images.rescale_factor, images.do_normalize, *constants
        )
        values = values.reshape(3, rows // merge, merge, patch, columns // merge, merge, patch)
        return values.permute(1, 4, 2, 5, 3, 6, 0).flatten(4).flatten(2, 3)

    def __call__(self, text: list[str], images: Any = ((),), images_kwargs: Any = None, **options: Any) -> Any:
        cap = options.pop("max_image_patches", self.cap)
        patches = [self.patches(image, cap) for image in images[0]]
        if not patches:
            return self.tokenizer(text, return_token_type_ids=False, **options)
        placeholder = self.placeholders[self.placeholders[0] not in text[0]]
        before, *after = text[0].split(placeholder)
        for values, piece in zip(patches, after, strict=True):
            before += placeholder * values.shape[:2].numel() + piece
        grids = [[1, values.shape[0] * self.merge, values.shape[1] * self.merge] for values in patches]
        return {
            **self.tokenizer([before], return_token_type_ids=False, **options),
            "pixel_values": torch.cat([values.flatten(0, 2) for values in patches]),
            "image_grid_thw": torch.tensor(grids),
        }


class ProcessorOfOwnCode(YoutuProcessor):
    """The published forward takes SigLIP2's arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(super().__call__(*args, **kwargs))
        if "image_grid_thw" in inputs:
            inputs["spatial_shapes"] = inputs.pop("image_grid_thw")[:, 1:]
            inputs["pixel_values"] = inputs["pixel_values"][None]
            inputs["pixel_attention_mask"] = torch.ones(inputs["pixel_values"].shape[:2], dtype=torch.int32)
        return inputs
