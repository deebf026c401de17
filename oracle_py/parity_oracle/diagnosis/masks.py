"""Hypotheses about who may see whom."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..families.qwen import frame_bounds, grid_of, window_plan
from .attention import argument, attention_sets, with_argument
from .hypothesis import Change, Hypothesis
from .positions import rotary_positions
from .replay import offered
from .scene import Scene, Source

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

    def band(self, radius: int) -> Tensor:
        return (self.behind.abs() <= radius) & self.is_real


def seeing(scene: Scene, paths: list[str], sees: Callable[[Sight], Tensor]) -> Change:
    def mask(own: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
        visible = sees(Sight(own, query, key))
        additive = torch.zeros(visible.shape, dtype=query.dtype).masked_fill(~visible, torch.finfo(query.dtype).min)
        return additive[(None,) * (4 - additive.ndim)]

    return with_argument(scene, paths, "attention_mask", mask)


def window_setting(module: Any) -> tuple[str, int] | None:
    config = getattr(module, "config", None)
    sizes = ((key, getattr(config, key, None)) for key in WINDOW_KEYS)
    return next(((key, size) for key, size in sizes if isinstance(size, int) and size > 0), None)


def other_window(scene: Scene, paths: list[str], key: str, own: int, width: int) -> Hypothesis:
    change = seeing(scene, paths, partial(Sight.window, width=width))
    return Hypothesis("attention-window", f"`{key}` is {width}; the config has {own}", change)


def _sight(scene: Scene, path: str) -> Sight:
    call = scene.attentions[path]
    return Sight(argument(call.args, call.kwargs, "attention_mask"), call.args[1], call.args[2])


def _first_wrong_row(scene: Scene) -> int | None:
    truth = offered(scene.session.offers["truth"])
    if truth.numel() != scene.port.numel() or truth.ndim < 2:
        return None
    errors = (scene.port.reshape(truth.shape).float() - truth.float()).norm(dim=-1).flatten()
    return int((errors > 0.05 * errors.max()).int().argmax())


def masks(scene: Scene) -> Iterator[Hypothesis]:
    for where, paths in attention_sets(scene):
        sight = _sight(scene, paths[0])
        options: dict[tuple[str, str], Callable[[Sight], Tensor]] = {}
        if not sight.sees.all():
            hidden = "later ones" if sight.is_causal() else "what the reference hides from them"
            options["mask-missing", f"no mask is applied, so tokens see {hidden}"] = lambda own: own.sees | True
        if not sight.is_real.all():
            options["mask-missing", "padding is not masked"] = lambda own: own.behind >= 0
        if not sight.is_causal():
            detail = "the mask is causal; the reference lets tokens see later ones"
            options["mask-causal", detail] = lambda own: (own.behind >= 0) & own.sees
        elif sight.query.shape[-2] > 1:
            detail = "the causal mask lets each token see the next one"
            options["mask-shifted", detail] = lambda own: own.sees | ((own.behind == -1) & own.is_real)
            if sight.key.shape[-2] > sight.query.shape[-2]:
                detail = "the causal mask starts at the first key; the reference starts it after the cached ones"
                options["mask-shifted", detail] = lambda own: own.behind >= own.behind[0, 0]
        for (name, detail), sees in options.items():
            yield Hypothesis(name, where + detail, seeing(scene, paths, sees))


def windows(scene: Scene) -> Iterator[Hypothesis]:
    for where, paths in attention_sets(scene):
        sight, setting = _sight(scene, paths[0]), window_setting(scene.modules[paths[0]])
        key, size = setting or ("the window", 0)
        reach, keys = sight.reach(), sight.key.shape[-2]
        is_windowed = not torch.equal(*torch.broadcast_tensors(sight.window(torch.inf), sight.sees))
        if is_windowed:
            is_band = not sight.is_causal() and torch.equal(*torch.broadcast_tensors(sight.band(reach - 1), sight.sees))
            unbounded = partial(Sight.band, radius=keys) if is_band else partial(Sight.window, width=torch.inf)
            detail = f"{where}`{key}` is ignored" if setting else f"{where}the window is ignored"
            yield Hypothesis("attention-window", detail, seeing(scene, paths, unbounded))
            for radius in {reach - 2, reach, 2 * (reach - 1), (reach - 1) // 2} if is_band else ():
                detail = f"{where}the window reaches {radius} tokens each way; the reference's reaches {reach - 1}"
                yield Hypothesis("attention-window", detail, seeing(scene, paths, partial(Sight.band, radius=radius)))
        near = [reach - 1, reach + 1, reach + 2, reach // 2, 2 * reach] if is_windowed or reach == size else []
        # A window first shows in the row that is as far in as it is wide.
        for width in dict.fromkeys([*near, size, _first_wrong_row(scene) or 0]):
            if not 0 < width < keys:
                continue
            if near and reach == size and key == "sliding_window":
                yield other_window(scene, paths, key, size, width)
                continue
            own = f"`{key}` {size}" if is_windowed and setting else f"{reach}" if is_windowed else "none here"
            detail = f"{where}attention has a sliding window of {width} tokens; the reference has {own}"
            yield Hypothesis("attention-window", detail, seeing(scene, paths, partial(Sight.window, width=width)))


def mask_from_positions(scene: Scene) -> Iterator[Hypothesis]:
    for positions in rotary_positions(scene).values() if scene.attentions and scene.step == 0 else ():
        if positions.ndim == 3 and not torch.equal(positions[0], positions[-1]):
            times = positions[0][:, None]
            sees = partial(lambda times, _: times[..., None, :] <= times[..., :, None], times)
            detail = "the causal mask compares M-RoPE positions; the reference compares places in the sequence"
            if times.shape[-1] == _sight(scene, [*scene.attentions][-1]).key.shape[-2]:
                yield Hypothesis("mask-from-positions", detail, seeing(scene, [*scene.attentions], sees))


def _bounded(paths: list[str], bounds: Tensor) -> Change:
    return Change(
        dict.fromkeys(paths, lambda forward, *args, **kwargs: forward(*args, **kwargs | {"cu_seqlens": bounds}))
    )


def segments(scene: Scene) -> Iterator[Hypothesis]:
    """For towers that pack all pictures into one sequence and attend within segments of it."""
    grid = grid_of(scene.inputs)
    paths = [path for path in scene.span if path in scene.calls and "cu_seqlens" in scene.calls[path].kwargs]
    if grid is None or not paths:
        return
    frames = frame_bounds(grid)
    own, everything = scene.calls[paths[0]].kwargs["cu_seqlens"], frames[[0, -1]]
    if torch.equal(own, frames):
        name, joined = ("images-not-isolated", "pictures") if len(grid) > 1 else ("frames-not-isolated", "frames")
        detail = f"{joined} attend to each other; the reference keeps them apart"
        yield Hypothesis(name, detail, _bounded(paths, everything))
        detail = "the block attends within windows; the reference attends to the whole picture"
        for tower in (module for module in scene.modules.values() if hasattr(module, "fullatt_block_indexes")):
            yield Hypothesis("window-attention-everywhere", detail, _bounded(paths, window_plan(tower, grid)[1]))
        return
    for extent, bounds in {"picture": frames, "request": everything}.items():
        detail = f"the block attends to the whole {extent}; the reference attends within windows"
        yield Hypothesis("full-attention-everywhere", detail, _bounded(paths, bounds))
    longest = int(own.diff().max())
    for radius in (longest // 2, longest // 2 - 1, longest - 1, longest):
        band = seeing(scene, [*scene.attentions], partial(Sight.band, radius=radius))
        detail = f"the block attends within a band of {radius} patches each way; the reference attends within windows"
        yield Hypothesis("attention-window", detail, _bounded(paths, everything).together_with(band))


HYPOTHESES: list[Source] = [segments, mask_from_positions, masks, windows]
