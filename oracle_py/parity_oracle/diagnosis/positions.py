"""Hypotheses about rotary embeddings and the positions that feed them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..precision import is_rotary
from .replay import Change
from .scene import Hypothesis, Scene

THETAS = (1e4, 1e5, 5e5, 1e6)


def rotary_positions(scene: Scene) -> dict[str, Tensor]:
    """The positions that each rotary module of this step was given."""
    calls = {path: call for path, call in scene.calls.items() if is_rotary(scene.modules[path])}
    given = {
        path: call.kwargs.get("position_ids", call.args[-1] if call.args else None) for path, call in calls.items()
    }
    return {path: value for path, value in given.items() if isinstance(value, Tensor) and not value.is_floating_point()}


def _with_positions(path: str, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    def moved(forward: Any, *args: Any, **kwargs: Any) -> Any:
        if "position_ids" in kwargs:
            return forward(*args, **{**kwargs, "position_ids": change(kwargs["position_ids"])})
        return forward(*args[:-1], change(args[-1]), **kwargs)

    return {path: moved}


@contextmanager
def _frequencies(module: Any, exact: Tensor) -> Iterator[None]:
    buffers = module._buffers
    stored, stored_exact = buffers["inv_freq"], dict(buffers.exact)
    buffers["inv_freq"] = exact.float()
    buffers.exact["inv_freq"] = exact
    try:
        yield
    finally:
        buffers["inv_freq"], buffers.exact = stored, stored_exact


def rotation(scene: Scene) -> Iterator[Hypothesis]:
    def unrotated(rotate: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        return query, key

    def paired(order: Callable[[int], Tensor], keeps_places: bool) -> Any:
        def rotated(rotate: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
            index = order(query.shape[-1])
            turned = rotate(query[..., index], key[..., index], *args, **kwargs)
            return tuple(side[..., index.argsort()] if keeps_places else side for side in turned)

        return rotated

    def evens_first(width: int) -> Tensor:
        return torch.arange(width).reshape(-1, 2).T.flatten()

    if "rotation" not in scene.functions:
        return
    options = [
        ("rope-missing", "queries and keys are not rotated", unrotated),
        ("rope-pairing", "RoPE turns adjacent channels; the reference pairs the two halves", paired(evens_first, True)),
        (
            "rope-pairing",
            "RoPE pairs the two halves; the reference turns adjacent channels",
            paired(lambda width: evens_first(width).argsort(), False),
        ),
    ]
    for name, detail, around in options:
        yield Hypothesis(name, detail, Change(functions={"rotation": around}))


def frequencies(scene: Scene) -> Iterator[Hypothesis]:
    for path in rotary_positions(scene):
        module = scene.modules[path]
        own = module._buffers.get("inv_freq")
        if own is None or len(own) < 2:
            continue
        for theta in THETAS:
            exact = theta ** -(torch.arange(len(own), dtype=torch.float64) / len(own))
            detail = f"RoPE's theta is {theta:.0f}; the reference uses {float(own[1]) ** -len(own):.3g}"
            if not torch.allclose(exact.float(), own):
                yield Hypothesis("rope-theta", detail, Change(patches=[partial(_frequencies, module, exact)]))
        rounded: list[Callable[[], Any]] = [partial(_frequencies, module, own.bfloat16().double())]
        coarse = _with_positions(path, lambda positions: positions.bfloat16().long())
        yield Hypothesis("rope-low-precision", "RoPE's frequencies are rounded to bf16", Change(patches=rounded))
        yield Hypothesis("rope-low-precision", "RoPE's positions are rounded to bf16", Change(coarse))
        yield Hypothesis(
            "rope-low-precision",
            "RoPE's positions and frequencies are rounded to bf16",
            Change(coarse, patches=rounded),
        )


def sequential_positions(scene: Scene) -> Iterator[Hypothesis]:
    if "attention" not in scene.functions:
        return
    seen = scene.functions["attention"].args[2].shape[-2]
    for path, positions in rotary_positions(scene).items():
        if positions.ndim == 3:
            plain = _with_positions(path, lambda own: torch.arange(seen - own.shape[-1], seen).expand_as(own))
            if scene.step == 0:
                yield Hypothesis(
                    "position-routing", "positions count 0, 1, 2; the reference uses M-RoPE's", Change(plain)
                )
            else:
                yield Hypothesis(
                    "mrope-delta-lost", "the position is the cache's length, without the M-RoPE delta", Change(plain)
                )


HYPOTHESES = [rotation, frequencies, sequential_positions]
