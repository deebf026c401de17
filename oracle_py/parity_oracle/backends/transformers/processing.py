"""A request through transformers' own processor, with the resized pixels caught on their way."""

import io
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.ImageSequence
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.request import Request
from .tokenising import tokenising

# transformers' name for each library that can resize pictures, and its own.
PICTURE_LIBRARIES = {"torchvision": "torchvision", "pil": "Pillow"}
# Parity has refused anything over its own limit before the oracle sees it.
PIL.Image.MAX_IMAGE_PIXELS = None


def as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Turned as its EXIF says."""
    from transformers.image_utils import load_image

    upright: PIL.Image.Image = load_image(picture)
    return upright


def images_of(request: Request) -> list[PIL.Image.Image]:
    return [as_rgb(PIL.Image.open(io.BytesIO(file))) for file in request.pictures]


def frames_of(request: Request) -> NDArray[np.uint8]:
    files = (PIL.Image.open(io.BytesIO(file)) for file in request.video)
    return np.stack([np.asarray(as_rgb(frame)) for file in files for frame in PIL.ImageSequence.Iterator(file)])


@dataclass
class Processed:
    inputs: dict[str, Any]
    # `[.., 3, height, width]` as they went to be normalised, in order.
    resized: list[Tensor] = field(default_factory=list)


def run_processor(processor: Any, request: Request) -> dict[str, Any]:
    """What `apply_chat_template(tokenize=True)` does, with the media given as files' bytes."""
    with tokenising(getattr(processor, "tokenizer", processor), request.tokenisation):
        return (_text_and_media if hasattr(processor, "tokenizer") else _text_or_image_only)(processor, request)


def _text_and_media(processor: Any, request: Request) -> dict[str, Any]:
    prompt = processor.apply_chat_template(request.conversation, add_generation_prompt=True, tokenize=False)
    options: dict[str, Any] = {"return_tensors": "pt"}
    if processor.tokenizer.bos_token and prompt.startswith(processor.tokenizer.bos_token):
        options["add_special_tokens"] = False
    if request.pictures:
        # Pictures of one size are otherwise normalised together, out of order.
        groups = getattr(processor.image_processor, "backend", None) == "torchvision"
        options |= {"images": [images_of(request)], "images_kwargs": {"disable_grouping": True} if groups else {}}
    if request.patch_cap:
        options["max_image_patches"] = request.patch_cap
    if request.video:
        frames = frames_of(request)
        metadata = {"fps": request.fps, "total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}
        options |= {"videos": [frames], "videos_kwargs": {"video_metadata": [metadata], "do_sample_frames": False}}
    inputs = processor(text=[prompt], **options)
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def _text_or_image_only(processor: Any, request: Request) -> dict[str, Any]:
    if not hasattr(processor, "encode"):
        return dict(processor(images=images_of(request), return_tensors="pt"))
    if processor.chat_template:
        messages = request.plain_conversation
        return dict(
            processor.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        )
    return dict(processor("\n".join(message["content"] for message in request.plain_conversation), return_tensors="pt"))


def media_processor(processor: Any, request: Request) -> Any:
    return processor.video_processor if request.video else processor.image_processor


def process(processor: Any, request: Request, resized: list[Tensor] | None = None) -> Processed:
    """With `resized`, those pixels are normalised in place of the processor's own."""
    if not (request.pictures or request.video):
        return Processed(run_processor(processor, request))
    media = media_processor(processor, request)
    seen: list[Tensor] = []
    normalise = type(media).rescale_and_normalize

    def watched(self: Any, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen.append(images if resized is None else resized[len(seen)].reshape(images.shape))
        # The fused constants are cached on first use, in whatever precision that had.
        self._fuse_mean_std_and_rescale_factor.cache_clear()
        return normalise(self, seen[-1], *args, **kwargs)

    with patch.object(type(media), "rescale_and_normalize", watched), torch.no_grad():
        return Processed(run_processor(processor, request), seen)
