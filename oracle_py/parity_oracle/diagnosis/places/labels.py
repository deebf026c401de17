"""What each row of a tensor is, in the porter's terms: whose token, and at which position."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...scripts.calls import Call


@dataclass(eq=False)
class RowLabels:
    """One entry for each row."""

    sequence: Tensor
    position: Tensor
    is_real: Tensor
    # "position" for tokens. Other rows, such as patches, are only counted.
    unit: str
    # `[rows, k]`: the experts that the reference's router gave each row to.
    experts: Tensor | None = None
    ids: Tensor | None = None

    def __len__(self) -> int:
        return len(self.sequence)

    @cached_property
    def sequences(self) -> int:
        return int(self.sequence.max()) + 1


class Grids:
    """Gives tensors whose rows are the same tokens the same labels."""

    def __init__(self, call: Call, stage_shape: torch.Size) -> None:
        self._call = call
        self._known: dict[tuple[int, int, bool], RowLabels] = {}
        rows = stage_shape[:-1]
        self._own = (rows[0], rows[1]) if len(rows) == 2 else (1, math.prod(rows))
        self.stage = self.of_rows(math.prod(rows))

    def of(self, batch: int, length: int, are_keys: bool = False) -> RowLabels:
        """Keys reach back into the cache."""
        call = self._call
        is_recent = length == call.length or (are_keys and call.length < length <= call.past + call.length)
        key = (batch, length, batch == call.batch and is_recent)
        if key not in self._known:
            self._known[key] = self._made(*key)
        return self._known[key]

    def of_rows(self, count: int) -> RowLabels:
        call = self._call
        if count == call.batch * call.length:
            return self.of(call.batch, call.length)
        return self.of(*self._own) if count == math.prod(self._own) else self.of(1, count)

    def _made(self, batch: int, length: int, are_tokens: bool) -> RowLabels:
        call = self._call
        is_real = torch.ones(batch, call.past + call.length if are_tokens else length, dtype=torch.bool)
        if are_tokens and call.mask is not None and call.mask.shape == is_real.shape:
            is_real = call.mask != 0
        position = (is_real.cumsum(1) - 1).clamp(min=0)[:, -length:]
        sequence = torch.arange(batch).repeat_interleave(length)
        ids = call.ids.flatten() if are_tokens and call.ids is not None and call.ids.shape == (batch, length) else None
        unit = "position" if are_tokens else "row"
        return RowLabels(sequence, position.flatten(), is_real[:, -length:].flatten(), unit, ids=ids)
