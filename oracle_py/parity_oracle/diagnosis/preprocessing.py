"""Hypotheses about the stages before the model: pixels, patches, ids and positions."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..families.qwen import grid_of
from ..processing import media_processor
from ..stages import Holds
from .hypothesis import Change, Hypothesis
from .pixels import Variant, constants, resizes
from .scene import Scene


def _reprocessed(scene: Scene, variant: Variant) -> Hypothesis:
    """Runs the processor again."""

    @contextmanager
    def applied() -> Iterator[None]:
        with variant.applied(), patch.dict(vars(scene.script), processed=scene.script.process()):
            yield

    return Hypothesis(variant.name, variant.detail, Change(patches=[applied]))


def _media(scene: Scene) -> Any:
    return media_processor(scene.script.family.processor, scene.script.request)


def pixels(scene: Scene) -> Iterator[Hypothesis]:
    if scene.stage.holds != Holds.RESIZED:
        return
    yield Hypothesis(
        "channel-order", "the channels are BGR; the reference has RGB", Change(output=lambda own: own.flip(-1))
    )
    yield from (_reprocessed(scene, variant) for variant in resizes(_media(scene), scene.script.request))


def patches(scene: Scene) -> Iterator[Hypothesis]:
    if scene.stage.holds != Holds.PATCHES:
        return
    media = _media(scene)
    yield from (_reprocessed(scene, variant) for variant in constants(media))

    grid = grid_of(scene.script.processed.inputs)
    if grid is None:
        return
    for detail, shape in {
        "last; the reference has it first": (3, -1),
        "first; the reference has it last": (-1, 3),
    }.items():
        turned = partial(lambda own, shape: own.unflatten(1, shape).transpose(1, 2).flatten(1), shape=shape)
        yield Hypothesis("patch-channel-order", f"within a patch the channel is {detail}", Change(output=turned))

    def in_raster_order(own: Tensor) -> Tensor:
        merge, parts = getattr(media, "merge_size", 2), own.split(grid.prod(-1).tolist())
        groups = [
            part.reshape(-1, width // merge, merge, merge, own.shape[-1])
            for part, width in zip(parts, grid[:, 2].tolist(), strict=True)
        ]
        return torch.cat([part.transpose(1, 2).flatten(0, 3) for part in groups])

    yield Hypothesis(
        "patch-row-order",
        "patches are in raster order; the reference keeps merge groups together",
        Change(output=in_raster_order),
    )


def _runs(scene: Scene) -> list[tuple[bool, list[int]]]:
    """The prompt in runs of placeholders and of other tokens."""
    ids, config = scene.script.processed.inputs["input_ids"][0].tolist(), scene.model.config
    placeholders = {getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")}
    return [(is_feature, list(run)) for is_feature, run in itertools.groupby(ids, placeholders.__contains__)]


def placeholders(scene: Scene) -> Iterator[Hypothesis]:
    if scene.stage.holds != Holds.INPUT_IDS:
        return
    views = scene.script.family.views_per_medium(scene.script.request)
    kept = iter([view == 0 for count in views for view in range(count)])
    ids = [token for is_feature, run in _runs(scene) if not is_feature or next(kept, True) for token in run]
    yield Hypothesis(
        "placeholder-count",
        "a split picture has placeholders for one tile only",
        Change(output=lambda _: torch.tensor(ids)),
    )


def position_ids(scene: Scene) -> Iterator[Hypothesis]:
    def sequential(own: Tensor) -> Tensor:
        return torch.arange(own.shape[-1]).expand_as(own)

    def spatial(own: Tensor) -> Tensor:
        """M-RoPE's time axis: a picture stands still, and takes up its longer edge."""
        grid = grid_of(scene.script.processed.inputs)
        grids, times, now = iter([] if grid is None else grid.tolist()), [], 0
        for is_feature, run in _runs(scene):
            _, height, width = next(grids, (1, 1, 1)) if is_feature else (1, 1, 1)
            times += [now] * len(run) if is_feature else list(range(now, now + len(run)))
            now += round(math.sqrt(len(run) * max(height, width) / min(height, width))) if is_feature else len(run)
        return torch.tensor([times]).expand_as(own)

    options: dict[str, Callable[[Tensor], Tensor]] = {
        "positions count 0, 1, 2; the reference uses M-RoPE's": sequential,
        "positions are M-RoPE's; the reference counts 0, 1, 2": spatial,
    }
    for detail, change in options.items() if scene.stage.holds == Holds.POSITION_IDS else ():
        yield Hypothesis("position-routing", detail, Change(output=change))


HYPOTHESES = [pixels, patches, placeholders, position_ids]
