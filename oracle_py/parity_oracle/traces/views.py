"""How a trace's tensor lines up with the model's: which rows it has, and which of those are padding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..taps import View


@dataclass
class Padded(View):
    """All rows."""

    port_shape: tuple[int, ...]
    # `[batch, tokens]` so far, where there is padding; and how many of those tokens are this call's.
    mask: Tensor | None
    length: int

    def masked_rows(self, own: Tensor) -> Tensor | None:
        if self.mask is None:
            return None
        padding, rows = self.mask[:, -self.length :] == 0, self.show(own).shape[:-1]
        for axis in range(len(rows) - 1):
            if rows[axis : axis + 2] == padding.shape:
                return padding.reshape(*padding.shape, *[1] * (len(rows) - axis - 2)).expand(rows)
        if len(rows) == 3 and (rows[0], rows[2]) == padding.shape:
            return padding[:, None].expand(rows)
        return padding.flatten() if rows == (padding.numel(),) else None


@dataclass
class LastRows(Padded):
    """The last tokens only, as many as the port gave."""

    def _count(self, own: Tensor) -> int:
        if own.ndim != 3 or not own.numel():
            return 0
        count, rest = divmod(torch.Size(self.port_shape).numel(), own[:, 0].numel())
        return count if not rest and count <= own.shape[1] else 0

    def _places(self, own: Tensor, count: int) -> Tensor:
        """`[batch, count]`, counted back from the end."""
        return torch.arange(-count, 0).expand(len(own), -1)

    def show(self, own: Tensor) -> Tensor:
        count = self._count(own)
        if not count:
            return own
        rows = own if count == own.shape[1] else own[torch.arange(len(own))[:, None], self._places(own, count)]
        return rows.reshape(self.port_shape) if count == 1 and self.port_shape[-1] == own.shape[2] else rows

    def restore(self, own: Tensor, port: Tensor) -> Tensor:
        count = self._count(own)
        if count in (0, own.shape[1] if count else 0):
            return port.reshape(own.shape)
        places = torch.arange(len(own))[:, None], self._places(own, count)
        return own.index_put(places, port.reshape(len(own), count, -1))

    def masked_rows(self, own: Tensor) -> Tensor | None:
        count = self._count(own)
        if not count or self.mask is None or len(self.mask) != len(own) or count > self.mask.shape[1]:
            return super().masked_rows(own)
        padding = self.mask[torch.arange(len(own))[:, None], self._places(own, count)] == 0
        return padding.reshape(self.show(own).shape[:-1])


@dataclass
class Logits(LastRows):
    """One row is that of the last token that is not padding."""

    def _places(self, own: Tensor, count: int) -> Tensor:
        tokens = own.shape[1]
        if count > 1 or self.mask is None or len(self.mask) != len(own) or tokens > self.mask.shape[1]:
            return super()._places(own, count)
        return self.mask[:, -tokens:].cumsum(-1).argmax(-1, keepdim=True) - tokens


@dataclass
class CacheRows(Padded):
    """Rows are matched by position. Fewer than the tokens so far are the last; more are a static cache's room."""

    def _room(self, own: Tensor) -> int:
        return self.port_shape[-2] if len(self.port_shape) > 1 and self.port_shape[-2] else own.shape[-2]

    def show(self, own: Tensor) -> Tensor:
        spare = self._room(own) - own.shape[-2]
        return torch.nn.functional.pad(own, (0, 0, 0, spare)) if spare > 0 else own[..., -self._room(own) :, :]

    def restore(self, own: Tensor, port: Tensor) -> Tensor:
        rows = port.reshape(self.show(own).shape)[..., : own.shape[-2], :]
        return torch.cat([own[..., : -rows.shape[-2], :], rows], dim=-2)

    def masked_rows(self, own: Tensor) -> Tensor | None:
        room, held = self._room(own), min(self._room(own), own.shape[-2])
        has_mask = self.mask is not None and len(self.mask) == len(own) and held <= self.mask.shape[1]
        if own.ndim != 4 or not (has_mask or room > held):
            return None
        padding = torch.ones(len(own), room, dtype=torch.bool)
        padding[:, :held] = self.mask[:, -held:] == 0 if has_mask and self.mask is not None else False
        return padding[:, None].expand(-1, own.shape[1], -1)
