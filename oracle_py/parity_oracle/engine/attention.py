"""Runs a model's own eager attention in memory that is linear in tokens, or a fused kernel where that is the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..backends.deferred import DeferredMask
from . import products
from .precision import active, cast_floats

Attend = Callable[..., Any]

# Up to this many scores, attention runs just as it was written.
SMALL_SCORES = 1 << 22
# Beyond that it gets blocks of queries whose scores stay in cache.
SCORES_PER_BLOCK = 1 << 20
FEWEST_QUERIES = 64
# A fused kernel must reproduce this many of the model's own queries, as they are and enlarged.
PROBED_QUERIES = 4
ENLARGED = 16


def _block(value: Any, query: Tensor, batch: slice, rows: slice) -> Any:
    """The part of an argument that belongs to some of the queries."""
    if not isinstance(value, Tensor) or value.ndim != 4:
        return value
    if value.shape[2] == query.shape[2]:
        stop = min(rows.stop, query.shape[2])
        value = value.part(rows.start, stop) if isinstance(value, DeferredMask) else value[:, :, rows]
    return value[batch] if len(value) == len(query) else value


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    working = products.working_dtype(query)
    operands = [tensor.to(working) for tensor in (query, key, value)]
    mask = None if mask is None else mask.to(working)
    attend = products.on_device(functional.scaled_dot_product_attention)
    return attend(*operands, mask, scale=scale, enable_gqa=True).transpose(1, 2).to(query.dtype)


class _AttentionCall:
    def __init__(self, attend: Attend, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._attend, self._module, self._kwargs = attend, module, kwargs
        self.query, self.key, self.value, *self._rest = args
        self.mask = self._rest[0] if self._rest else kwargs.get("attention_mask")

    def eager(self, batch: slice, rows: slice, operands: list[Tensor] | None = None) -> Tensor:
        operands = operands or [self.query[batch, :, rows], self.key[batch], self.value[batch]]
        rest = [_block(value, self.query, batch, rows) for value in self._rest]
        kwargs = {name: _block(value, self.query, batch, rows) for name, value in self._kwargs.items()}
        return self._attend(self._module, *operands, *rest, **kwargs)[0]

    def fused(self, batch: slice, rows: slice, operands: list[Tensor] | None = None) -> Tensor:
        query, key, value = operands or [self.query[batch, :, rows], self.key[batch], self.value[batch]]
        return _fused(query, key, value, _block(self.mask, self.query, batch, rows), self._kwargs.get("scaling"))

    def is_plain(self) -> bool:
        """Whether the model's function is softmax attention and no more. Large scores expose a soft cap."""
        extras = [value for value in (*self._rest, *self._kwargs.values()) if value is not self.mask]
        if any(isinstance(value, Tensor) and value.is_floating_point() for value in extras):
            return False
        is_additive = self.mask is None or (self.mask.ndim == 4 and self.mask.is_floating_point())
        if not is_additive or self.query.shape[1] % self.key.shape[1] or self.key.shape[1] != self.value.shape[1]:
            return False
        dtype = torch.promote_types(self.query.dtype, torch.float32)
        batch, count = slice(0, 1), self.query.shape[2]
        key, value = cast_floats([self.key[batch], self.value[batch]], dtype)
        first, last = slice(0, PROBED_QUERIES), slice(max(0, count - PROBED_QUERIES), count)
        for rows, factor in ((first, 1), (last, 1), (last, ENLARGED)):
            operands = [self.query[batch, :, rows].to(dtype) * factor, key, value]
            own, fused = self.eager(batch, rows, operands), self.fused(batch, rows, operands)
            allowed = 64 * factor * torch.finfo(dtype).eps * own.norm()
            if own.shape != fused.shape or not (own - fused).norm() <= allowed:
                return False
        return True

    def in_blocks(self, run: Callable[[slice, slice], Tensor], scores_per_query: int) -> Tensor:
        batches, _, queries, _ = self.query.shape
        rows = max(FEWEST_QUERIES, SCORES_PER_BLOCK // scores_per_query)
        together = max(1, rows // queries)
        output = None
        for first in range(0, batches, together):
            for start in range(0, queries, rows):
                place = (slice(first, first + together), slice(start, start + rows))
                block = run(*place)
                # Blocks that were kept to be joined would pin the freed scores between them.
                output = block.new_empty(batches, queries, *block.shape[2:]) if output is None else output
                output[place] = block
        assert output is not None
        return output


def in_linear_memory(attend: Attend) -> Attend:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 or args[0].ndim != 4 or args[0].shape[:-1].numel() * args[1].shape[-2] <= SMALL_SCORES:
            return attend(module, *args, **kwargs)
        whole, precision = _AttentionCall(attend, module, args, kwargs), active.precision
        batches, heads, queries, _ = whole.query.shape
        keys = whole.key.shape[-2]
        if precision and precision.fill is not None:
            return products.filled((batches, queries, heads, whole.value.shape[-1]), precision.fill, args[:3]), None
        if precision and precision.fused and whole.is_plain():
            # The kernel holds no scores, so only a mask's rows need a bound.
            return whole.in_blocks(whole.fused, 1 if whole.mask is None else max(1, keys // 4)), None
        return whole.in_blocks(whole.eager, heads * keys), None

    return call


def is_mask_deferred(scores: int) -> bool:
    """Within a pass, a large mask is made a block of queries at a time."""
    return active.precision is not None and scores > SMALL_SCORES
