"""A tensor that is too large to hold, and is made a part at a time when it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

# A larger matrix is converted a slice at a time. For a few rows, the slice should stay in cache.
SLICE_ELEMENTS = 1 << 19

# Makes the rows from the first index up to the second.
Part = Callable[[int, int], Tensor]


class Deferred(Tensor):
    """Any use that is not a run of rows makes the whole tensor, so no model can tell it from a plain one."""

    # The axis that `part` cuts.
    axis = 0
    part: Part

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Any, dtype: torch.dtype, part: Part) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))

    def __init__(self, shape: Any, dtype: torch.dtype, part: Part) -> None:
        self.part = part

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"

    def whole(self) -> Tensor:
        return self.part(0, self.shape[self.axis])

    def shortcut(self, operation: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """The operation's result, if it can be had without the whole tensor."""
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = args[0].shortcut(func, *args[1:], **kwargs) if isinstance(args[0], Deferred) else None
        if result is not None:
            return result
        args, kwargs = tree_map_only(Deferred, lambda tensor: tensor.whole(), (args, kwargs))
        return func(*args, **kwargs)


class DeferredWeight(Deferred):
    """Nothing made of it is kept."""

    def shortcut(self, operation: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        if operation in (aten.detach.default, aten.alias.default):
            return DeferredWeight(self.shape, self.dtype, self.part)
        if operation is aten._to_copy.default and kwargs.get("device") in (None, self.device):
            return converted(self, kwargs.get("dtype") or self.dtype)
        if operation is aten.select.int and args[0] == 0:
            row = range(len(self))[args[1]]
            return self.part(row, row + 1)[0]
        if operation is aten.slice.Tensor and len(args) >= 3 and args[0] == 0 and args[3:] in ((), (1,)):
            rows = range(len(self))[args[1] : args[2]]
            return self.part(rows.start, rows.stop) if rows else None
        if operation is aten.transpose.int and self.ndim == 3 and {axis % 3 for axis in args} == {1, 2}:
            shape = (self.shape[0], self.shape[2], self.shape[1])
            return DeferredWeight(shape, self.dtype, lambda start, stop: self.part(start, stop).mT)
        if operation is aten.embedding.default and args[0].numel():
            ids, places = args[0].unique(return_inverse=True)
            if ids[0] >= 0 and ids[-1] < len(self):
                return torch.cat([self.part(row, row + 1) for row in ids.tolist()])[places]
        return None


def converted(source: Tensor, dtype: torch.dtype) -> Tensor:
    def part(start: int, stop: int) -> Tensor:
        rows = source.part(start, stop) if isinstance(source, Deferred) else source.detach()[start:stop]
        return rows.to(dtype)

    return DeferredWeight(source.shape, dtype, part)


class DeferredMask(Deferred):
    """`[batch, heads, queries, keys]`. A model may write into its mask, so once made whole it stays so."""

    axis = 2
    _whole: Tensor | None = None

    def whole(self) -> Tensor:
        if self._whole is None:
            whole = self._whole = super().whole()
            self.part = lambda start, stop: whole[:, :, start:stop]
        return self._whole
