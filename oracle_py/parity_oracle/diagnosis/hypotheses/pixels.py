"""Other ways to make a model's pixel values from the same processor and pictures."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import PIL.Image
import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from ...backends.transformers import processing
from ...backends.transformers.processing import media_processor, run_processor
from ...protocol.request import Request

FILTERS = {0: "nearest", 1: "Lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
# torch's modes that sample without smoothing first, and who else does so.
UNSMOOTHED = {
    "bicubic": "bicubic with a = -0.75 and no antialiasing, as OpenCV's is",
    "bilinear": "bilinear with no antialiasing, as OpenCV's is",
    "nearest": "nearest, from each cell's corner, as OpenCV's is",
    "area": "an average over each cell",
}
CONSTANTS = [([0.5] * 3, [0.5] * 3), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), ([0.0] * 3, [1.0] * 3)]

# An attribute to set while the processor runs: its owner, its name and its value.
Setting = tuple[Any, str, Any]


@dataclass
class Variant:
    name: str
    # Completes "Cause: ...".
    detail: str
    settings: list[Setting]

    def applied(self) -> ExitStack:
        stack = ExitStack()
        for owner, name, value in self.settings:
            stack.enter_context(patch.object(owner, name, value, create=True))
        return stack

    def process(self, processor: Any, request: Request) -> dict[str, Tensor]:
        with self.applied():
            return run_processor(processor, request)


def _with_pillow(images: Tensor, size: list[int], interpolation: Any, resample: int | None = None, **_: Any) -> Tensor:
    pictures = [functional.to_pil_image(image) for image in images.reshape(-1, *images.shape[-3:])]
    chosen = PIL.Image.Resampling[interpolation.name.removesuffix("_EXACT")] if resample is None else resample
    resized = [functional.pil_to_tensor(picture.resize((size[1], size[0]), chosen)) for picture in pictures]
    return torch.stack(resized).reshape(*images.shape[:-2], *size)


def _unsmoothed(images: Tensor, size: list[int], mode: str, align_corners: bool | None = None, **_: Any) -> Tensor:
    batch = images.reshape(-1, *images.shape[-3:]).float()
    resized = nn.functional.interpolate(batch, list(size), mode=mode, align_corners=align_corners)
    return resized.round().clamp(0, 255).to(images.dtype).reshape(*images.shape[:-2], *size)


def _keeping_shape(resize: Any, is_padded: bool, is_centred: bool, images: Tensor, size: list[int], **how: Any) -> Any:
    """Scales both sides alike, and pads or crops what is left over."""
    scale = (min if is_padded else max)(size[0] / images.shape[-2], size[1] / images.shape[-1])
    scaled = resize(images, [max(1, round(side * scale)) for side in images.shape[-2:]], **how)
    return _fitted(is_centred, scaled, size)


def _fitted(is_centred: bool, images: Tensor, size: list[int], **_: Any) -> Tensor:
    rows, columns = size[0] - images.shape[-2], size[1] - images.shape[-1]
    top, left = (int(rows / 2), int(columns / 2)) if is_centred else (0, 0)
    return nn.functional.pad(images, (left, columns - left, top, rows - top))


def _resizing(name: str, detail: str, resize: Callable[..., Tensor]) -> Variant:
    return Variant(name, detail, [(functional, "resize", resize)])


def resizes(media: Any) -> Iterator[Variant]:
    """Those that change the resized picture. `media` must have the torchvision backend."""
    own_filter, resize = FILTERS.get(int(getattr(media, "resample", -1)), "another filter"), functional.resize
    yield Variant(
        "exif-ignored",
        "the EXIF orientation is not applied",
        [(processing, "as_rgb", lambda picture: picture.convert("RGB"))],
    )
    half_up = (sys.modules[type(media).__module__], "round", lambda number: math.floor(number + 0.5))
    yield Variant("resize-rounding", "a tie in the size is rounded up; the reference rounds it to even", [half_up])
    detail = "the resize is Pillow's; the reference uses torchvision's, which rounds differently"
    yield _resizing("resize-library", detail, _with_pillow)
    for number, title in FILTERS.items():
        if title != own_filter:
            detail = f"the resize is {title}; the reference uses {own_filter}"
            yield Variant("resize-filter", detail, [(media, "resample", number)])
            detail = f"the resize is Pillow's {title}; the reference uses {own_filter}"
            yield _resizing("resize-filter", detail, partial(_with_pillow, resample=number))
    for mode, title in UNSMOOTHED.items():
        detail = f"the resize is {title}; the reference uses {own_filter} with antialiasing"
        yield _resizing("resize-filter", detail, partial(_unsmoothed, mode=mode))
    for mode in ("bilinear", "bicubic"):
        detail = f"the resize is {mode} with its corners aligned; the reference aligns the cells' centres"
        yield _resizing("resize-filter", detail, partial(_unsmoothed, mode=mode, align_corners=True))

    for is_centred, place in ((True, "about its centre"), (False, "at the right and the bottom")):
        for is_padded, verb in ((True, "padded"), (False, "cropped")):
            detail = f"the resize keeps the picture's shape, and it is {verb} {place}; the reference stretches it"
            yield _resizing("resize-shape", detail, partial(_keeping_shape, resize, is_padded, is_centred))
        detail = f"the picture is padded or cropped {place}; the reference resizes it"
        yield _resizing("resize-shape", detail, partial(_fitted, is_centred))
    if getattr(media, "do_center_crop", False):
        stretch = (functional, "resize", lambda images, _, **how: resize(images, _crop_size(media), **how))
        yield Variant("resize-shape", "the resize stretches the picture; the reference crops its centre", [stretch])
    if getattr(media, "do_pad", False):
        yield Variant("resize-shape", "the picture is not padded; the reference pads it", [(media, "do_pad", False)])
    detail = "the resize has its height and width swapped"
    yield _resizing("resize-sides", detail, lambda images, size, **how: resize(images, size[::-1], **how))


def _crop_size(media: Any) -> list[int]:
    return [media.crop_size["height"], media.crop_size["width"]]


def constants(media: Any) -> Iterator[Variant]:
    """Those that change what becomes of the resized picture's values."""
    if getattr(media, "image_mean", None) is None:
        return
    own = f"{list(media.image_mean)} and {list(media.image_std)}"
    known = [(type(media).image_mean or [0.0] * 3, type(media).image_std or [1.0] * 3), *CONSTANTS]
    for mean, std in dict.fromkeys((tuple(mean), tuple(std)) for mean, std in known):
        detail = f"the mean is {list(mean)} and the std {list(std)}; the checkpoint says {own}"
        yield Variant("normalise-constants", detail, [(media, "image_mean", mean), (media, "image_std", std)])
    yield Variant("normalise-constants", "the pixels are not divided by 255", [(media, "rescale_factor", 1.0)])


def pixel_variants(processor: Any, request: Request) -> Iterator[Variant]:
    """Every variant, for a port that gives only the processor's last tensor. `Variant.process` makes each."""
    has_parts = hasattr(processor, "image_processor")
    media, rgb = media_processor(processor, request) if has_parts else processor, processing.as_rgb

    def turned(picture: Any) -> Any:
        return rgb(picture).transpose(PIL.Image.Transpose.TRANSPOSE)

    def bgr(picture: Any) -> Any:
        return PIL.Image.merge("RGB", rgb(picture).split()[::-1])

    yield Variant("channel-order", "the channels are BGR; the reference has RGB", [(processing, "as_rgb", bgr)])
    yield Variant("resize-sides", "the picture's rows and columns are swapped", [(processing, "as_rgb", turned)])
    yield from constants(media)
    yield from resizes(media)


def grey_level(processor: Any) -> float:
    """The most that one step of a byte moves a pixel value."""
    media = getattr(processor, "image_processor", processor)
    return float(getattr(media, "rescale_factor", 1 / 255) / min(getattr(media, "image_std", None) or [1.0]))
