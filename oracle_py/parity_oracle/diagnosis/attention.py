"""Hypotheses about attention: its scale, its heads, and who may see whom."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..families.qwen import frame_bounds, grid_of, window_plan
from .positions import rotary_positions
from .replay import Change
from .scene import Hypothesis, Scene


def _attention(name: str, detail: str, around: Any) -> Hypothesis:
    return Hypothesis(name, detail, Change(functions={"attention": around}))


def attention_scale(scene: Scene) -> Iterator[Hypothesis]:
    if "attention" not in scene.functions:
        return
    call = scene.functions["attention"]
    module, query, _, value = call.args[:4]
    heads, head = query.shape[1], query.shape[-1]
    own = call.kwargs.get("scaling") or head**-0.5
    widths = {head, heads * head, value.shape[-1], 2 * head, head // 2, head * head, 1, heads}
    widths.add(getattr(getattr(module, "config", None), "hidden_size", head))
    for width in sorted(widths - {0}):

        def scaled(attend: Any, *args: Any, scale: float = width**-0.5, **kwargs: Any) -> Any:
            return attend(*args, **{**kwargs, "scaling": scale})

        yield _attention(
            "attention-scale", f"scores are scaled by 1/sqrt({width}); the reference uses 1/sqrt({own**-2:.4g})", scaled
        )


def gqa_order(scene: Scene) -> Iterator[Hypothesis]:
    def tiled(attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        times = query.shape[1] // key.shape[1]
        with patch.object(module, "num_key_value_groups", 1, create=True):
            return attend(module, query, key.repeat(1, times, 1, 1), value.repeat(1, times, 1, 1), *args, **kwargs)

    if "attention" in scene.functions:
        yield _attention("gqa-order", "KV heads are tiled (0, 1, 0, 1); the reference repeats them (0, 0, 1, 1)", tiled)


def masks(scene: Scene) -> Iterator[Hypothesis]:
    def with_mask(hidden: Tensor | None) -> Any:
        def masked(attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> Any:
            mask = (
                None if hidden is None else torch.zeros(hidden.shape, dtype=query.dtype).masked_fill(hidden, -torch.inf)
            )
            kwargs.pop("attention_mask", None)
            return attend(module, query, key, value, mask, **kwargs)

        return masked

    if "attention" not in scene.functions or scene.step > 0:
        return
    yield _attention("mask-missing", "no mask is applied, so tokens see later ones or padding", with_mask(None))
    for positions in rotary_positions(scene).values():
        if positions.ndim == 3 and not torch.equal(positions[0], positions[-1]):
            times = positions[0][:, None]
            detail = "the causal mask compares M-RoPE positions; the reference compares places in the sequence"
            yield _attention("mask-from-positions", detail, with_mask(times[..., None, :] > times[..., :, None]))


def segments(scene: Scene) -> Iterator[Hypothesis]:
    """For towers that pack all pictures into one sequence and attend within segments of it."""
    grid = grid_of(scene.inputs)
    paths = [path for path in scene.span if path in scene.calls and "cu_seqlens" in scene.calls[path].kwargs]
    if grid is None or not paths:
        return
    frames = frame_bounds(grid)
    own, everything = scene.calls[paths[0]].kwargs["cu_seqlens"], frames[[0, -1]]
    towers = [module for module in scene.modules.values() if hasattr(module, "fullatt_block_indexes")]
    if not torch.equal(own, frames):
        options = [
            (
                "full-attention-everywhere",
                "the block attends to the whole picture; the reference attends within windows",
                frames,
            ),
            (
                "full-attention-everywhere",
                "the block attends to the whole request; the reference attends within windows",
                everything,
            ),
        ]
    else:
        joined = ("images-not-isolated", "pictures") if len(grid) > 1 else ("frames-not-isolated", "frames")
        options = [(joined[0], f"{joined[1]} attend to each other; the reference keeps them apart", everything)]
        detail = "the block attends within windows; the reference attends to the whole picture"
        options += [("window-attention-everywhere", detail, window_plan(tower, grid)[1]) for tower in towers]
    for name, detail, bounds in options:

        def bounded(forward: Any, *args: Any, bounds: Tensor = bounds, **kwargs: Any) -> Any:
            return forward(*args, **{**kwargs, "cu_seqlens": bounds})

        yield Hypothesis(name, detail, Change(dict.fromkeys(paths, bounded)))


HYPOTHESES = [attention_scale, gqa_order, masks, segments]
