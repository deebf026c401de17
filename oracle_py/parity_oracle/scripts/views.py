"""How a trace's tensor lines up with the model's: which rows it has, and which of those are padding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.taps import View


@dataclass
class Padded(View):
    """All rows."""

    port_shape: tuple[int, ...]
    # `[batch, tokens]` so far, where there is padding; and how many of those tokens are this call's.
    mask: Tensor | None
    length: int

    def masked_rows(self, reference: Tensor) -> Tensor | None:
        if self.mask is None:
            return None
        padding, rows = self.mask[:, -self.length :] == 0, self.show(reference).shape[:-1]
        for axis in range(len(rows) - 1):
            if rows[axis : axis + 2] == padding.shape:
                return padding.reshape(*padding.shape, *[1] * (len(rows) - axis - 2)).expand(rows)
        if len(rows) == 3 and (rows[0], rows[2]) == padding.shape:
            return padding[:, None].expand(rows)
        return padding.flatten() if rows == (padding.numel(),) else None


@dataclass
class LastRows(Padded):
    """The last tokens only, as many as the port gave."""

    def _count(self, reference: Tensor) -> int:
        if reference.ndim != 3 or not reference.numel():
            return 0
        count, rest = divmod(torch.Size(self.port_shape).numel(), reference[:, 0].numel())
        return count if not rest and count <= reference.shape[1] else 0

    def _places(self, reference: Tensor, count: int) -> Tensor:
        """`[batch, count]`, counted back from the end."""
        return torch.arange(-count, 0).expand(len(reference), -1)

    def show(self, reference: Tensor) -> Tensor:
        count = self._count(reference)
        if not count:
            return reference
        rows = (
            reference
            if count == reference.shape[1]
            else reference[torch.arange(len(reference))[:, None], self._places(reference, count)]
        )
        return rows.reshape(self.port_shape) if count == 1 and self.port_shape[-1] == reference.shape[2] else rows

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        count = self._count(reference)
        if count in (0, reference.shape[1] if count else 0):
            return port.reshape(reference.shape)
        places = torch.arange(len(reference))[:, None], self._places(reference, count)
        return reference.index_put(places, port.reshape(len(reference), count, -1))

    def masked_rows(self, reference: Tensor) -> Tensor | None:
        count = self._count(reference)
        if not count or self.mask is None or len(self.mask) != len(reference) or count > self.mask.shape[1]:
            return super().masked_rows(reference)
        padding = self.mask[torch.arange(len(reference))[:, None], self._places(reference, count)] == 0
        return padding.reshape(self.show(reference).shape[:-1])


@dataclass
class Logits(LastRows):
    """One row is that of the last token that is not padding."""

    def _places(self, reference: Tensor, count: int) -> Tensor:
        tokens = reference.shape[1]
        if count > 1 or self.mask is None or len(self.mask) != len(reference) or tokens > self.mask.shape[1]:
            return super()._places(reference, count)
        return self.mask[:, -tokens:].cumsum(-1).argmax(-1, keepdim=True) - tokens


@dataclass
class CacheRows(Padded):
    """Rows are matched by position. Fewer than the tokens so far are the last; more are a static cache's room."""

    def _room(self, reference: Tensor) -> int:
        return self.port_shape[-2] if len(self.port_shape) > 1 and self.port_shape[-2] else reference.shape[-2]

    def show(self, reference: Tensor) -> Tensor:
        spare = self._room(reference) - reference.shape[-2]
        return (
            torch.nn.functional.pad(reference, (0, 0, 0, spare))
            if spare > 0
            else reference[..., -self._room(reference) :, :]
        )

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        rows = port.reshape(self.show(reference).shape)[..., : reference.shape[-2], :]
        return torch.cat([reference[..., : -rows.shape[-2], :], rows], dim=-2)

    def masked_rows(self, reference: Tensor) -> Tensor | None:
        room, held = self._room(reference), min(self._room(reference), reference.shape[-2])
        has_mask = self.mask is not None and len(self.mask) == len(reference) and held <= self.mask.shape[1]
        if reference.ndim != 4 or not (has_mask or room > held):
            return None
        padding = torch.ones(len(reference), room, dtype=torch.bool)
        padding[:, :held] = self.mask[:, -held:] == 0 if has_mask and self.mask is not None else False
        return padding[:, None].expand(-1, reference.shape[1], -1)


@dataclass
class ChosenRows(View):
    """Those of one sequence's `length` tokens that are at `places`."""

    length: int
    places: list[int]

    def _by_token(self, reference: Tensor) -> Tensor | None:
        """None if every row is chosen, or if the tensor has none for each token."""
        rows = reference[0] if reference.shape[:2] == (1, self.length) else reference
        return rows if len(self.places) < self.length and rows.shape[:1] == (self.length,) else None

    def show(self, reference: Tensor) -> Tensor:
        rows = self._by_token(reference)
        return reference if rows is None else rows[self.places]

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        rows = self._by_token(reference)
        if rows is not None:
            port = rows.index_put((torch.tensor(self.places),), port.reshape(-1, *rows.shape[1:]))
        return port.reshape(reference.shape)


@dataclass
class NewestCacheRows(View):
    """The same, of the tokens that one sequence has just cached. Each row has its heads apart or side by side."""

    port_shape: tuple[int, ...]
    length: int
    places: list[int]

    def _indexes(self, reference: Tensor) -> Tensor:
        return torch.tensor(self.places) + reference.shape[2] - self.length

    def show(self, reference: Tensor) -> Tensor:
        rows = reference[0, :, self._indexes(reference)].transpose(0, 1)
        return rows.flatten(1) if len(self.port_shape) == 2 else rows

    def restore(self, reference: Tensor, port: Tensor) -> Tensor:
        rows = port.reshape(len(self.places), reference.shape[1], -1).transpose(0, 1)[None]
        return reference.index_copy(2, self._indexes(reference), rows)
