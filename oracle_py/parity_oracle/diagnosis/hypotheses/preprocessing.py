"""Hypotheses about the stages within a processor, which only a built-in port shows: pixels and patches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...backends.transformers.processing import media_processor
from ...backends.transformers.towers import grid_of
from ...engine.change import Change
from ...protocol.stages import Holds
from ...scripts.family import FamilyScript
from ..context import StageContext
from ..hypothesis import Hypothesis
from .pixels import Variant, constants, resizes


def _script(context: StageContext) -> FamilyScript:
    assert isinstance(context.script, FamilyScript), "only a family has these stages"
    return context.script


def _reprocessed(context: StageContext, variant: Variant) -> Hypothesis:
    """Runs the processor again."""

    @contextmanager
    def applied() -> Iterator[None]:
        with variant.applied(), patch.dict(vars(_script(context)), processed=_script(context).process()):
            yield

    return Hypothesis(variant.name, variant.detail, Change(patches=[applied]))


def _media(context: StageContext) -> Any:
    return media_processor(_script(context).family.processor, _script(context).request)


def pixels(context: StageContext) -> Iterator[Hypothesis]:
    if context.stage.holds != Holds.RESIZED:
        return
    yield Hypothesis(
        "channel-order",
        "the channels are BGR; the reference has RGB",
        Change(output=lambda reference: reference.flip(-1)),
    )
    yield from (_reprocessed(context, variant) for variant in resizes(_media(context)))


def patches(context: StageContext) -> Iterator[Hypothesis]:
    if context.stage.holds != Holds.PATCHES:
        return
    media = _media(context)
    yield from (_reprocessed(context, variant) for variant in constants(media))

    grid = grid_of(_script(context).processed.inputs)
    if grid is None:
        return
    for detail, shape in {
        "last; the reference has it first": (3, -1),
        "first; the reference has it last": (-1, 3),
    }.items():
        turned = partial(lambda reference, shape: reference.unflatten(1, shape).transpose(1, 2).flatten(1), shape=shape)
        yield Hypothesis("patch-channel-order", f"within a patch the channel is {detail}", Change(output=turned))

    def in_raster_order(reference: Tensor) -> Tensor:
        merge, parts = getattr(media, "merge_size", 2), reference.split(grid.prod(-1).tolist())
        groups = [
            part.reshape(-1, width // merge, merge, merge, reference.shape[-1])
            for part, width in zip(parts, grid[:, 2].tolist(), strict=True)
        ]
        return torch.cat([part.transpose(1, 2).flatten(0, 3) for part in groups])

    yield Hypothesis(
        "patch-row-order",
        "patches are in raster order; the reference keeps merge groups together",
        Change(output=in_raster_order),
    )


HYPOTHESES = [pixels, patches]
