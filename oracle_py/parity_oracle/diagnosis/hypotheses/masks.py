"""Hypotheses about who may see whom."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ...backends.transformers.towers import frame_bounds, grid_of, window_plan
from ...engine.change import Change
from ..context import Source, StageContext
from ..hypothesis import TILES, Hypothesis
from .attention import argument, attention_sets, with_argument
from .positions import rotary_positions

# An additive mask hides a key with a value below this.
HIDING = -1e4
WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")


@dataclass
class Sight:
    """What each query of one call of attention sees."""

    mask: Tensor | None
    query: Tensor
    key: Tensor

    @cached_property
    def behind(self) -> Tensor:
        """How far each key is behind each query. The queries are the last of the keys."""
        keys = torch.arange(self.key.shape[-2])
        return torch.arange(len(keys) - self.query.shape[-2], len(keys))[:, None] - keys

    @cached_property
    def sees(self) -> Tensor:
        if self.mask is None:
            return torch.ones_like(self.behind, dtype=torch.bool)
        return self.mask[..., : self.key.shape[-2]] > HIDING

    @cached_property
    def is_real(self) -> Tensor:
        """Padding is what no query sees. A lone query tells nothing of that."""
        return self.sees.any(-2, keepdim=True) if self.query.shape[-2] > 1 else torch.tensor(True)

    def reach(self) -> int:
        """How many keys back the furthest sight goes, with the query's own."""
        return int((self.behind * self.sees).max()) + 1

    def is_causal(self) -> bool:
        return not bool((self.sees & (self.behind < 0)).any())

    def window(self, width: float) -> Tensor:
        return torch.where(self.behind >= 0, (self.behind < width) & self.is_real, self.sees)

    def in_one_tile(self, size: int) -> Tensor:
        keys = torch.arange(self.key.shape[-2])
        return (self.behind + keys) // size == keys // size

    def band(self, radius: int) -> Tensor:
        return (self.behind.abs() <= radius) & self.is_real


def seeing(context: StageContext, paths: list[str], sees: Callable[[Sight], Tensor]) -> Change:
    def mask(reference: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        visible = sees(Sight(reference, query, key))
        additive = torch.zeros(visible.shape, dtype=query.dtype).masked_fill(~visible, torch.finfo(query.dtype).min)
        return additive[(None,) * (4 - additive.ndim)]

    return with_argument(context, paths, "attention_mask", mask)


def window_setting(module: Any) -> tuple[str, int] | None:
    config = getattr(module, "config", None)
    sizes = ((key, getattr(config, key, None)) for key in WINDOW_KEYS)
    return next(((key, size) for key, size in sizes if isinstance(size, int) and size > 0), None)


def other_window(context: StageContext, paths: list[str], key: str, reference: int, width: int) -> Hypothesis:
    change = seeing(context, paths, partial(Sight.window, width=width))
    return Hypothesis("attention-window", f"`{key}` is {width}; the config has {reference}", change)


def _sight(context: StageContext, path: str) -> Sight:
    call = context.attentions[path]
    return Sight(argument(call.args, call.kwargs, "attention_mask"), call.args[1], call.args[2])


def masks(context: StageContext) -> Iterator[Hypothesis]:
    for where, paths in attention_sets(context):
        sight = _sight(context, paths[0])
        options: dict[tuple[str, str], Callable[[Sight], Tensor]] = {}
        if not sight.sees.all():
            hidden = "later ones" if sight.is_causal() else "what the reference hides from them"
            options["mask-missing", f"no mask is applied, so tokens see {hidden}"] = lambda reference: (
                reference.sees | True
            )
        if not sight.is_real.all():
            options["mask-missing", "padding is not masked"] = lambda reference: reference.behind >= 0
        if not sight.is_causal():
            detail = "the mask is causal; the reference lets tokens see later ones"
            options["mask-causal", detail] = lambda reference: (reference.behind >= 0) & reference.sees
        elif sight.query.shape[-2] > 1:
            detail = "the causal mask lets each token see the next one"
            options["mask-shifted", detail] = lambda reference: (
                reference.sees | ((reference.behind == -1) & reference.is_real)
            )
            if sight.key.shape[-2] > sight.query.shape[-2]:
                detail = "the causal mask starts at the first key; the reference starts it after the cached ones"
                options["mask-shifted", detail] = lambda reference: reference.behind >= reference.behind[0, 0]
        for (name, detail), sees in options.items():
            yield Hypothesis(name, where + detail, seeing(context, paths, sees))


def windows(context: StageContext) -> Iterator[Hypothesis]:
    for where, paths in attention_sets(context):
        sight, setting = _sight(context, paths[0]), window_setting(context.modules[paths[0]])
        key, size = setting or ("the window", 0)
        reach, keys = sight.reach(), sight.key.shape[-2]
        is_windowed = not torch.equal(*torch.broadcast_tensors(sight.window(torch.inf), sight.sees))
        if is_windowed:
            is_band = not sight.is_causal() and torch.equal(*torch.broadcast_tensors(sight.band(reach - 1), sight.sees))
            unbounded = partial(Sight.band, radius=keys) if is_band else partial(Sight.window, width=torch.inf)
            detail = f"{where}`{key}` is ignored" if setting else f"{where}the window is ignored"
            yield Hypothesis("attention-window", detail, seeing(context, paths, unbounded))
            for radius in {reach - 2, reach, 2 * (reach - 1), (reach - 1) // 2} if is_band else ():
                detail = f"{where}the window reaches {radius} tokens each way; the reference's reaches {reach - 1}"
                yield Hypothesis("attention-window", detail, seeing(context, paths, partial(Sight.band, radius=radius)))
        near = [reach - 1, reach + 1, reach + 2, reach // 2, 2 * reach] if is_windowed or reach == size else []
        # A window first shows in the row that is as far in as it is wide.
        for width in dict.fromkeys([*near, size, context.first_wrong_row or 0]):
            if not 0 < width < keys:
                continue
            if near and reach == size and key == "sliding_window":
                yield other_window(context, paths, key, size, width)
                continue
            reference = f"`{key}` {size}" if is_windowed and setting else f"{reach}" if is_windowed else "none here"
            detail = f"{where}attention has a sliding window of {width} tokens; the reference has {reference}"
            yield Hypothesis("attention-window", detail, seeing(context, paths, partial(Sight.window, width=width)))


def tiled_masks(context: StageContext) -> Iterator[Hypothesis]:
    """What a kernel gets wrong at its diagonal, and a prompt in chunks at their edges."""

    def all_but_its_own(sight: Sight) -> Tensor:
        return sight.sees & ((sight.behind > 0) | (sight.sees.sum(-1, keepdim=True) == 1))

    def all_of_its_tile(size: int, sight: Sight) -> Tensor:
        return sight.sees | (sight.in_one_tile(size) & sight.is_real)

    def only_its_tile(size: int, sight: Sight) -> Tensor:
        return sight.sees & sight.in_one_tile(size)

    for where, paths in attention_sets(context):
        sight = _sight(context, paths[0])
        sizes = [size for size in TILES if size < sight.key.shape[-2]]
        if sight.query.shape[-2] == 1:
            continue
        if not sight.is_causal():
            for size in sizes:
                detail = f"each tile of {size} tokens sees only itself"
                yield Hypothesis("mask-tiled", where + detail, seeing(context, paths, partial(only_its_tile, size)))
            continue
        detail = "the causal mask hides each token's own key"
        yield Hypothesis("mask-shifted", where + detail, seeing(context, paths, all_but_its_own))
        for size in sizes:
            detail = f"the causal mask is not applied within the diagonal's tiles of {size} tokens"
            yield Hypothesis("mask-tiled", where + detail, seeing(context, paths, partial(all_of_its_tile, size)))
        if (size := context.first_wrong_row or 0) > 1:
            detail = f"each chunk of {size} tokens sees none of the earlier ones"
            yield Hypothesis("mask-tiled", where + detail, seeing(context, paths, partial(only_its_tile, size)))


def mask_from_positions(context: StageContext) -> Iterator[Hypothesis]:
    for positions in rotary_positions(context).values() if context.attentions and context.step == 0 else ():
        if positions.ndim == 3 and not torch.equal(positions[0], positions[-1]):
            times = positions[0][:, None]
            sees = partial(lambda times, _: times[..., None, :] <= times[..., :, None], times)
            detail = "the causal mask compares M-RoPE positions; the reference compares places in the sequence"
            if times.shape[-1] == _sight(context, [*context.attentions][-1]).key.shape[-2]:
                yield Hypothesis("mask-from-positions", detail, seeing(context, [*context.attentions], sees))


def _bounded(paths: list[str], bounds: Tensor) -> Change:
    return Change(
        dict.fromkeys(paths, lambda forward, *args, **kwargs: forward(*args, **kwargs | {"cu_seqlens": bounds}))
    )


def segments(context: StageContext) -> Iterator[Hypothesis]:
    """For towers that pack all pictures into one sequence and attend within segments of it."""
    grid = grid_of(context.inputs)
    paths = [path for path in context.span if path in context.calls and "cu_seqlens" in context.calls[path].kwargs]
    if grid is None or not paths:
        return
    frames = frame_bounds(grid)
    reference, everything = context.calls[paths[0]].kwargs["cu_seqlens"], frames[[0, -1]]
    if torch.equal(reference, frames):
        name, joined = ("images-not-isolated", "pictures") if len(grid) > 1 else ("frames-not-isolated", "frames")
        detail = f"{joined} attend to each other; the reference keeps them apart"
        yield Hypothesis(name, detail, _bounded(paths, everything))
        detail = "the block attends within windows; the reference attends to the whole picture"
        for tower in (module for module in context.modules.values() if hasattr(module, "fullatt_block_indexes")):
            yield Hypothesis("window-attention-everywhere", detail, _bounded(paths, window_plan(tower, grid)[1]))
        return
    for extent, bounds in {"picture": frames, "request": everything}.items():
        detail = f"the block attends to the whole {extent}; the reference attends within windows"
        yield Hypothesis("full-attention-everywhere", detail, _bounded(paths, bounds))
    longest = int(reference.diff().max())
    for radius in (longest // 2, longest // 2 - 1, longest - 1, longest):
        band = seeing(context, [*context.attentions], partial(Sight.band, radius=radius))
        detail = f"the block attends within a band of {radius} patches each way; the reference attends within windows"
        yield Hypothesis("attention-window", detail, _bounded(paths, everything).together_with(band))


HYPOTHESES: list[Source] = [segments, mask_from_positions, masks, windows, tiled_masks]
