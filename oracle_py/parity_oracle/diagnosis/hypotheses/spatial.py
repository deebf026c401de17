"""Slips where libraries' conventions differ: padding, resizing, pooling, and norms of groups and batches."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..own_code import Slip, Step, with_arguments

PADDINGS = {
    "constant": "with zeros",
    "reflect": "by reflection",
    "replicate": "by repeating the edge",
    "circular": "by wrapping around",
}
SMOOTH_MODES = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}
USUAL_GROUPS = 32


def _each_axis(value: int | Sequence[int], axes: int) -> list[int]:
    return [value] * axes if isinstance(value, int) else list(value) * (axes // len(value))


def _padded(sides: list[int], mode: str, fill: float, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    padded = functional.pad(x, sides, mode, fill if mode == "constant" else None)
    return with_arguments({"padding": 0}, function, padded, *args, **kwargs)


def _window_padding(step: Step) -> Iterator[Slip]:
    """Of a convolution or a pool, which pads both sides alike."""
    shape, padding = step.operands[0].shape or (), step.arguments.get("padding", 0)
    is_convolution = step.kind == "convolution"
    kernel = (step.operands[1].shape or ())[2:] if is_convolution else (0, 0)
    if padding == "same" and all(size % 2 for size in kernel):
        spacings = _each_axis(step.arguments.get("dilation", 1), len(kernel))
        padding = [size // 2 * spacing for size, spacing in zip(kernel, spacings, strict=True)]
    pads = [] if isinstance(padding, str) else _each_axis(padding, len(kernel))
    if not any(pads):
        return

    def padding_with(befores: list[int], mode: str = "constant") -> Any:
        pairs = [(before, 2 * pad - before) for before, pad in zip(befores, pads, strict=True)]
        sides = [side for pair in reversed(pairs) for side in pair]
        return partial(_padded, sides, mode, -torch.inf if step.kind == "max_pool2d" else 0.0)

    most = max(pads)
    # With a stride, "SAME" in TensorFlow and JAX starts one later than torch. A causal window pads only before.
    for before in sorted({most - 1, 0, most // 2, 2 * most} - {most}):
        words, edit = f"by {before} before the first element", padding_with([before if pad else 0 for pad in pads])
        yield Slip(step.site, "padding", "pad", words, edit, ending=f"; the reference pads by {most}")
    for mode, words in PADDINGS.items() if is_convolution and most < min(shape[-len(pads) :]) else ():
        if mode != "constant":
            edit = padding_with(pads, mode)
            yield Slip(step.site, "padding", "pad", words, edit, ending="; the reference pads with zeros")


def _on_the_other_side(pad: Any, x: Tensor, sides: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    return pad(x, [sides[at ^ 1] for at in range(len(sides))], *args, **kwargs)


def _explicit_padding(step: Step) -> Iterator[Slip]:
    shape, sides = step.operands[0].shape or (), list(step.arguments.get("pad", ()))
    if not any(sides) or min(sides) < 0:
        return
    if sides[0::2] != sides[1::2]:
        yield Slip(step.site, "padding", "pad", "on the other side", _on_the_other_side)
    axes, own = len(sides) // 2, step.arguments.get("mode", "constant")
    if axes == len(shape) - 2 and max(sides) < min(shape[-axes:]) and not step.arguments.get("value"):
        for mode, words in PADDINGS.items():
            if mode != own:
                edit, ending = partial(with_arguments, {"mode": mode}), f"; the reference pads {PADDINGS[own]}"
                yield Slip(step.site, "padding", "pad", words, edit, ending=ending)


def _resizing_words(mode: str, align_corners: bool | None, antialias: bool) -> str:
    return " and ".join([f"mode `{mode}`", *["`align_corners`"] * bool(align_corners), *["`antialias`"] * antialias])


def _resizing(step: Step) -> Iterator[Slip]:
    keys, axes = ("mode", "align_corners", "antialias"), len(step.shape)
    own = _resizing_words(*(step.arguments[key] for key in keys))
    options: list[tuple[str, bool | None, bool]] = [("nearest", None, False), ("nearest-exact", None, False)]
    options += product(SMOOTH_MODES.get(axes, []), [False, True], [False, True] if axes == 4 else [False])
    for option in options if step.operands[0].shape != step.shape else ():
        if (words := _resizing_words(*option)) != own:
            edit = partial(with_arguments, dict(zip(keys, option, strict=True)))
            yield Slip(step.site, "interpolation", "resize", f"with {words}", edit, ending=f"; the reference has {own}")


def _averages(step: Step) -> Iterator[Slip]:
    yield from _window_padding(step)
    if any(_each_axis(step.arguments.get("padding", 0), 2)):
        counts = step.arguments.get("count_include_pad", True)
        verb, words = ("leave", "the padding out of each mean") if counts else ("count", "the padding in each mean")
        yield Slip(step.site, "padding", verb, words, partial(with_arguments, {"count_include_pad": not counts}))


def _groups(step: Step) -> Iterator[Slip]:
    """Some libraries ask for the size of a group, and others for their number."""
    channels, own = step.shape[1], step.arguments["num_groups"]
    for groups in sorted({1, channels // own, own // 2, 2 * own, USUAL_GROUPS, channels} - {0, own}):
        if channels % groups == 0 and step.shape[1:].numel() > groups:
            words = "1 group" if groups == 1 else f"{groups} groups"
            edit = partial(with_arguments, {"num_groups": groups})
            yield Slip(step.site, "norm-extent", "use", words, edit, ending=f"; the reference uses {own}")


def _statistics(step: Step) -> Iterator[Slip]:
    if not step.arguments.get("training") and step.shape.numel() > step.shape[1]:
        edit = partial(with_arguments, {"running_mean": None, "running_var": None, "training": True})
        words, ending = "the batch's own statistics, as in training", "; the reference uses the stored ones"
        yield Slip(step.site, "norm-kind", "use", words, edit, ending=ending)


OF_KIND = {
    "convolution": _window_padding,
    "max_pool2d": _window_padding,
    "avg_pool2d": _averages,
    "pad": _explicit_padding,
    "interpolate": _resizing,
    "group_norm": _groups,
    "batch_norm": _statistics,
}


def slips(step: Step) -> Iterator[Slip]:
    return OF_KIND[step.kind](step) if step.kind in OF_KIND else iter(())
