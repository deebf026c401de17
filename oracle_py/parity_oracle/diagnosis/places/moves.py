"""Finds rows or channels that hold the values of others, as after a wrong index, stride or page."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ..hypothesis import Fit, Hypothesis, Rank
from . import rules
from .fields import Field, Shape
from .objective import Slopes
from .patches import Patch
from .sites import Kind, Site

ROWS, CHANNELS = 0, 1
# Moves are looked for at so many sites: those where the most of the reference's own values seems to be missing.
SCREENED_SITES = 8


@dataclass(eq=False)
class Move:
    axis: int
    # The member that each is read from. One past the last gives zeros.
    sources: Tensor
    words: str
    # How far it reaches, in positions, sequences, heads or channels.
    step: int

    def of(self, value: Tensor) -> Tensor:
        padded = functional.pad(value, (0, 1) if self.axis == CHANNELS else (0, 0, 0, 1))
        return padded.index_select(self.axis, self.sources)


class MovedField(Field):
    """Each row or channel has a number: 0 for its own values, and 1 for those that the move gives it."""

    def __init__(self, site: Site, slopes: Slopes, move: Move) -> None:
        self.move = move
        shape, parts = (Shape.ROW_GAINS, 1) if move.axis == ROWS else (Shape.CHANNEL_GAINS, site.width)
        super().__init__(site, slopes, shape, parts, rules.everything(len(site.labels)))

    def _direction(self, value: Tensor) -> Tensor:
        return (self.move.of(value) - value).nan_to_num(0, 0, 0)


@dataclass(eq=False, kw_only=True)
class MovedPatch(Patch):
    move: Move

    @property
    def words(self) -> str:
        return f"{super().words}{',' if self.rows.words else ''} from {self.move.words}"

    def _edited(self, value: Tensor, gain: float) -> Tensor:
        return self.move.of(value)

    def ideas(self) -> list[Hypothesis | Fit]:
        return [Hypothesis("part-moved", f"the port takes {self.words}", self.change(1), Rank.WEIGHT, site=self.title)]

    def moved_to(self, sites: list[Site]) -> Patch | None:
        own, is_of_rows = self.sites[0], self.move.axis == ROWS
        is_alike = all(site.labels is own.labels if is_of_rows else site.width == own.width for site in sites)
        return super().moved_to(sites) if is_alike and _holds_values(sites[0]) else None


def _patch(site: Site, rows: rules.Rule, move: Move) -> MovedPatch:
    return MovedPatch([site], rows, rules.everything(site.width), 1, move=move)


def with_move(field: MovedField, rule: Patch | None) -> MovedPatch:
    """Without a rule, every row and channel moves."""
    whole = _patch(field.site, field.rows, field.move)
    return replace(whole, rows=rule.rows, channels=rule.channels, is_open=rule.is_open) if rule else whole


def _holds_values(site: Site) -> bool:
    return site.kind not in (Kind.SIGHT, Kind.TILES, Kind.ROUTING, Kind.PRODUCT)


def _reorderings(count: int, steps: set[int], noun: str) -> Iterator[tuple[Tensor, str, int]]:
    """Of `count` members in a line."""
    places = torch.arange(count)
    for step in sorted(step for step in steps if 0 < step < count):
        far = f"1 {noun}" if step == 1 else f"{step} {noun}s"
        yield (places - step) % count, f"{far} earlier", step
        if 2 * step != count:
            yield (places + step) % count, f"{far} later", step
        yield places % step, f"the first {noun}" if step == 1 else f"the same place among the first {far}", step
    yield torch.where(places > 0, places - 1, count), f"1 {noun} earlier, with zeros for the first", 1
    yield places + 1, f"1 {noun} later, with zeros for the last", 1


def _moves_within(axis: int, grid: Tensor, along: int, steps: set[int], noun: str) -> Iterator[Move]:
    """`grid` has the members' numbers, and they move along one of its two axes."""
    padded = functional.pad(grid, (0, 1) if along else (0, 0, 0, 1), value=grid.numel())
    for sources, words, step in _reorderings(grid.shape[along], steps, noun) if grid.shape[along] > 1 else ():
        yield Move(axis, padded.index_select(along, sources).flatten(), words, step)


def _moves_at(site: Site) -> Iterator[Move]:
    labels, width = site.labels, site.width
    rows, channels = torch.arange(len(labels)).reshape(labels.sequences, -1), torch.arange(width)
    yield from _moves_within(ROWS, rows, 1, {1, 2, *rules.PERIODS}, labels.unit)
    yield from _moves_within(ROWS, rows, 0, {1}, "sequence")
    if site.head:
        heads = channels.reshape(-1, site.head[0])
        yield from _moves_within(CHANNELS, heads, 0, {1, 2, len(heads) // 2}, site.head[1])
    shards = {width // parts for parts in rules.SHARDS if width % parts == 0}
    yield from _moves_within(CHANNELS, channels[None], 1, {1, *rules.PERIODS, *shards}, "channel")


def moves_of_a_cache(site: Site, pages: dict[int, rules.Rule], new_tokens: int) -> Iterator[MovedPatch]:
    """Other keys change attention too much for a gradient to tell which. So the likeliest moves each get a run."""
    count = len(site.labels) // site.labels.sequences
    earlier = rules.Rule("the rows from earlier steps", torch.arange(len(site.labels)) % count < count - new_tokens)
    extents = [rules.everything(len(site.labels)), *([earlier] if earlier.members.any() else [])]
    for move in _moves_at(site):
        if move.step == 1:
            yield from (_patch(site, rows, move) for rows in extents)
        elif move.axis == ROWS:
            yield from (_patch(site, page, move) for size, page in pages.items() if move.step in (size, 2 * size))


def _missing(slopes: Slopes, axis: int) -> tuple[Tensor, Tensor]:
    """The part of each member's own values that the error takes away, and the squared effect of all of them."""
    energy = (slopes.reach * slopes.value.square()).sum(1 - axis)
    return (-(slopes.whole * slopes.value).sum(1 - axis) / energy.clamp(min=1e-30)).clamp(min=0), energy


def _evidence(slopes: Slopes, move: Move, missing: Tensor) -> float:
    """How far the error lies along the other values, in the members that lack their own."""
    value, other, across = slopes.value, move.of(slopes.value), 1 - move.axis
    shared = (other * value).sum(across, keepdim=True) / value.square().sum(across, keepdim=True).clamp(min=1e-30)
    return slopes.along((other - shared * value) * missing.unsqueeze(across))


def likeliest_moves(slopes: dict[Site, Slopes]) -> list[tuple[float, Site, Move]]:
    """The best first, each with the size of the error that lies along it. It takes no run."""
    missing = {
        site: [_missing(own, axis) for axis in (ROWS, CHANNELS)] for site, own in slopes.items() if _holds_values(site)
    }
    sites = sorted(missing, key=lambda site: -max(float(part.square() @ energy) for part, energy in missing[site]))
    found = [
        (_evidence(slopes[site], move, missing[site][move.axis][0]), site, move)
        for site in sites[:SCREENED_SITES]
        for move in _moves_at(site)
    ]
    return sorted(found, key=lambda one: -one[0])
