"""Hypotheses about a trace's inputs, where those differ from what they should have been."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .hypothesis import Change, Hypothesis
from .inputs import describe_ids, describe_positions
from .pixels import Variant, grey_level, pixel_variants
from .replay import offered
from .scene import Scene

# Libraries round one filter differently, so it may match only to a grey level. It must then be this many times nearer.
NEARER = 3


def _argument(scene: Scene) -> str:
    texts: dict[str, str] = scene.script.calls[scene.step].texts
    return next((argument for argument, text in texts.items() if text == scene.stage.name), "")


def _is_requested(scene: Scene) -> bool:
    return bool(scene.script.requested) and (scene.step, _argument(scene)) in scene.script.requested.checks


def integers(scene: Scene) -> Iterator[Hypothesis]:
    """These are exact, so a description that is true of them needs no other proof."""
    argument, expected, difference = _argument(scene), offered(scene.session.offers["truth"]), None
    if argument.endswith("position_ids"):
        difference = describe_positions(scene.port, expected)
    elif argument.endswith("input_ids") and _is_requested(scene):
        difference = describe_ids(scene.port, expected, scene.script.processors.tokenizer)
    if difference:
        yield Hypothesis(difference.name, difference.detail, Change(output=lambda _: scene.port))


def _made(scene: Scene, processor: Any, variant: Variant, own: Tensor) -> Tensor:
    made = variant.process(processor, scene.script.dumped.request)[_argument(scene)]
    return made.reshape(scene.port.shape) if made.numel() == scene.port.numel() else made


def _roughly(scene: Scene, processor: Any, variant: Variant, own: Tensor) -> Tensor:
    made, port = _made(scene, processor, variant, own), scene.port.float()
    if made.shape != port.shape or own.numel() != port.numel():
        return own
    slack = 1.01 * grey_level(processor) + torch.finfo(scene.port.dtype).eps * port.abs()
    is_near = NEARER * (port - made).norm() < (port - own.reshape(port.shape)).norm()
    return port if is_near and ((port - made).abs() <= slack).all() else own


def _variants(scene: Scene) -> Iterator[tuple[Any, Variant]]:
    if _is_requested(scene) and scene.script.dumped.request.pictures and not _argument(scene).endswith("ids"):
        processor = scene.script.processors.load("torchvision")
        yield from ((processor, variant) for variant in pixel_variants(processor, scene.script.dumped.request))


def pixels(scene: Scene) -> Iterator[Hypothesis]:
    for processor, variant in _variants(scene):
        yield Hypothesis(variant.name, variant.detail, Change(output=partial(_made, scene, processor, variant)))


def pixels_to_a_grey_level(scene: Scene) -> Iterator[Hypothesis]:
    for processor, variant in _variants(scene) if scene.port.is_floating_point() else ():
        detail = f"to within one grey level, {variant.detail}"
        yield Hypothesis(variant.name, detail, Change(output=partial(_roughly, scene, processor, variant)))


HYPOTHESES = [integers, pixels, pixels_to_a_grey_level]
