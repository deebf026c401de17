"""The tensors that Rust hands over."""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


@runtime_checkable
class HeldTensor(Protocol):
    """A tensor that Rust holds, and copies only when it is read."""

    dtype: str
    shape: list[int]

    def bytes(self) -> Any: ...


def read(held: HeldTensor) -> Tensor:
    dtype, raw = getattr(torch, held.dtype), held.bytes()
    if not len(raw):
        return torch.empty(held.shape, dtype=dtype)
    return torch.from_numpy(raw).view(dtype).reshape(held.shape)
