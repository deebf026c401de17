"""Has transformers make a large attention mask a block of queries at a time."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from ..deferred import DeferredMask

MakeMask = Callable[..., Tensor | None]


def _deferring(make: MakeMask, should_defer: Callable[[int], bool]) -> MakeMask:
    def deferred(*args: Any, **kwargs: Any) -> Tensor | None:
        queries, keys = kwargs.get("q_length", 0), kwargs.get("kv_length", 0)
        if not should_defer(queries * keys):
            return make(*args, **kwargs)
        offset = int(kwargs.get("q_offset", 0))

        def part(start: int, stop: int) -> Any:
            return make(*args, **kwargs | {"q_length": stop - start, "q_offset": offset + start})

        row = part(0, 1)
        return None if row is None else DeferredMask((*row.shape[:2], queries, keys), row.dtype, part)

    deferred.__dict__["is_deferring"] = True
    return deferred


def defer_masks(should_defer: Callable[[int], bool]) -> None:
    masks = getattr(transformers, "AttentionMaskInterface", None)
    if masks and not hasattr(masks()["eager"], "is_deferring"):
        masks.register("eager", _deferring(masks()["eager"], should_defer))
