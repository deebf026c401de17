"""Tensors that are made of a trace's own when they are read. `src/ports/recorded.rs` makes the same for the judge."""

from typing import Any

import torch
from torch import Tensor

from ..protocol.tensors import HeldTensor, read


def _bytes(tensor: Tensor) -> Any:
    return tensor.flatten().contiguous().view(torch.uint8).numpy()


class Sum:
    def __init__(self, first: HeldTensor, second: HeldTensor) -> None:
        self._first, self._second, self.shape = first, second, first.shape
        self.dtype = first.dtype if first.dtype == second.dtype else "float32"

    def bytes(self) -> Any:
        return _bytes((read(self._first).double() + read(self._second).double()).to(getattr(torch, self.dtype)))


class Rows:
    def __init__(self, whole: HeldTensor, axis: int, rows: list[int]) -> None:
        self._whole, self._axis, self._rows = whole, axis, rows
        self.dtype, self.shape = whole.dtype, [len(rows), *whole.shape[axis + 1 :]]

    def bytes(self) -> Any:
        whole = read(self._whole)
        return _bytes((whole[0] if self._axis else torch.atleast_1d(whole))[self._rows])
