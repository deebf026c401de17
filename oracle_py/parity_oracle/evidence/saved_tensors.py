"""Holds what a backward pass will need: in memory at first, and on disk for a large model."""

import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

HELD_BYTES = 1 << 30


class _Store:
    def __init__(self) -> None:
        self._held = 0
        self._file: IO[bytes] | None = None

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A copy, since a model may write into its activations. Weights and masks stay as they are."""
        if not tensor.requires_grad:
            return lambda: tensor
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._held += copy.nbytes
        if self._held <= HELD_BYTES or not copy.numel():
            return lambda: copy
        # It has no name, and goes when the graph does.
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start, shape, dtype = file.seek(0, 2), copy.shape, copy.dtype
        size = file.write(copy.flatten().view(torch.uint8).numpy().data)

        def read() -> Tensor:
            file.seek(start)
            return torch.frombuffer(bytearray(file.read(size)), dtype=dtype).reshape(shape)

        return read


def keeping_copies() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(_Store().keep, lambda read: read())
