"""What an engine's cache holds besides the current request's own rows, and how attention would read that by mistake."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..engine.passes import Pass, TappedTensor
from ..engine.precision import computing_plainly
from ..engine.session import Session
from ..protocol.tensors import read
from ..scripts.flat.script import FlatScript, Piece

# The calls of the current step that have yet to run are computed, up to this many.
LATER_CALLS = 16
PAGE_SIZES = (16, 32, 8, 4, 64, 128, 256, 2, 1)
MOST_MISREADS = 1 << 16
# Of the running sums over all keys.
MOST_ELEMENTS = 1 << 24
MISREADS_AT_ONCE = 2048


@dataclass(eq=False)
class OtherCache:
    # The rows that were computed last in it.
    piece: Piece
    cache: Any
    # Whether another cache here goes on from it.
    is_outgrown: bool


def other_caches(session: Session, script: FlatScript) -> list[OtherCache]:
    """As the truth has them, the latest first."""
    truth = session.passes["truth"].run
    kept, index = dict(truth.step_start["kept"]), truth.step_index

    def from_the_port(offer: TappedTensor) -> Tensor | None:
        with computing_plainly():
            port = read(script.held(offer.tap.stage.step, offer.tap.stage.name))
        return port if port.numel() == offer.tensor.numel() else None

    for later in range(index + 1, min(index + 1 + LATER_CALLS, len(script.calls))):
        follows = script.calls[later].follows
        if script.pieces[later].segment.step == script.pieces[index].segment.step and follows in (None, *kept):
            run = Pass(script, truth.precision, from_the_port, is_truth=True)
            kept[later] = run.run_step(later, script.resumed(later, kept))
    outgrown = {script.calls[call].follows for call in kept}
    return [OtherCache(script.pieces[call], kept[call]["cache"], call in outgrown) for call in sorted(kept)[::-1]]


@dataclass(frozen=True)
class Misread:
    """Attention lacks a range of its own keys, and has a range of a source's. Past the source's end those are zero."""

    lacks: range
    source: int
    takes: range


def _misreads(lengths: list[int], past: int, total: int) -> Iterator[Tensor]:
    """Rows of a misread's five numbers, the likeliest kinds first."""

    def rows(*columns: Tensor | int) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, columns)), -1).reshape(-1, 5)

    def whole_ranges(source: int, length: int) -> Iterator[Tensor]:
        bounds, own = torch.arange(1, length + 1), torch.arange(min(total, length) + 1)
        yield rows(0, own[1:], source, 0, own[1:])
        yield from (rows(own[:end], end, source, own[:end], end) for end in {past, total})
        yield from (rows(0, lacking, source, 0, bounds) for lacking in {0, past, total})
        yield rows(0, 0, source, total, torch.arange(total + 1, max(length, total) + 3))

    def pages(size: int, source: int, length: int) -> Iterator[Tensor]:
        own, other = torch.arange(0, total, size)[:, None], torch.arange(0, length, size)
        for end in {past, total}:
            # The page that is being written may be wrong in its old rows only.
            starts = own[(own < end) & ((own + size > past) | (end == past))][:, None]
            count = (starts + size).clamp(max=end) - starts
            yield rows(starts, starts + count, source, other, other + count)
        spare = torch.arange(1, -total % size + 1)[:, None]
        yield rows(0, 0, source, other + total % size, other + total % size + spare)

    kinds: list[Callable[[int, int], Iterator[Tensor]]] = [whole_ranges, *(partial(pages, size) for size in PAGE_SIZES)]
    for kind in kinds:
        for source, length in enumerate(lengths):
            yield from kind(source, length)


class LastRow:
    """The last query's attention under very many misreads, each from a few running sums."""

    def __init__(self, query: Tensor, own: list[Tensor], sees: Tensor, sources: list[list[Tensor]], past: int) -> None:
        """`query` is `[heads, width]` and scaled. The others are keys and values: `[heads, tokens, width]`."""
        room = torch.tensor([keys.shape[1] for keys, _ in sources]).cumsum(0) * query.numel() <= MOST_ELEMENTS
        sources = sources[: max(1, int(room.sum()))]
        keys, values = (torch.cat(parts, 1).double() for parts in zip(own, *sources, strict=True))
        scores = (query.double().unflatten(0, (len(keys), -1)) @ keys.mT).flatten(0, 1)
        scores[:, : len(sees)].masked_fill_(~sees, -torch.inf)
        highest = scores[:, : len(sees)].amax(1, keepdim=True)
        # A larger weight would swamp the sums that follow it.
        weights = (scores - highest).clamp(max=20).exp().T[..., None]
        values = values.repeat_interleave(len(query) // len(values), 0).transpose(0, 1)
        terms = torch.cat([weights * values, weights], -1)
        self._sums = torch.cat([torch.zeros_like(terms[:1]), terms.cumsum(0)])
        self._zero_key = (-highest[:, 0]).clamp(max=20).exp()
        self._total, lengths = len(sees), [keys.shape[1] for keys, _ in sources]
        self._lengths, self._starts = torch.tensor(lengths), torch.tensor([self._total, *lengths]).cumsum(0)
        listed, count = [], 0
        for some in _misreads(lengths, past, self._total):
            listed.append(some)
            if (count := count + len(some)) >= MOST_MISREADS:
                break
        self._misreads = torch.cat(listed)[:MOST_MISREADS]
        first, end, source, taken, taken_end = self._misreads.T
        # Keys that are added lie in the slots after the sequence's end.
        bounds = [first, end, torch.where(end > 0, taken, taken - self._total * (taken > 0))]
        bounds.append(torch.where(end > 0, 0, (self._total + taken_end - taken) * (taken_end != self._lengths[source])))
        stacked = torch.stack(bounds).abs()
        stacked = stacked.masked_fill((stacked == past) | (stacked == self._total), 0)
        # For each misread, the largest page size at whose edges it begins and ends.
        self.page_sizes = torch.where(stacked > 0, stacked & -stacked, max(PAGE_SIZES)).amin(0)

    def misread(self, at: int) -> Misread:
        first, end, source, taken, taken_end = self._misreads[at].tolist()
        return Misread(range(first, end), source, range(taken, taken_end))

    def _outputs(self, misreads: Tensor) -> Tensor:
        first, end, source, taken, taken_end = misreads.T
        held, held_end = (bound.minimum(self._lengths[source]) for bound in (taken, taken_end))
        sums, start = self._sums, self._starts[source]
        total = sums[self._total] - sums[end] + sums[first] + sums[start + held_end] - sums[start + held]
        total[..., -1] += (taken_end - taken - held_end + held)[:, None] * self._zero_key
        return (total[..., :-1] / total[..., -1:]).flatten(1).float().nan_to_num(0, 0, 0)

    def changes(self, projection: Tensor) -> Tensor:
        """For each misread, what it adds to attention's output, times `projection`."""
        unchanged = self._outputs(torch.zeros(1, 5, dtype=torch.long))
        return torch.cat(
            [(self._outputs(some) - unchanged) @ projection for some in self._misreads.split(MISREADS_AT_ONCE)]
        )


@cache
def sketch(width: int, most: int = 256) -> Tensor:
    """Takes a row to a shorter one, at nearly the same angles to the others."""
    return torch.eye(width) if width <= most else torch.randn(width, most, generator=torch.Generator().manual_seed(0))
