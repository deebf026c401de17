"""A field is many numbers at one site, such as a gain for each channel."""

import math
from collections.abc import Iterator
from enum import Enum, auto

import torch
from torch import Tensor

from ...engine.change import Change
from .descent import Fitted
from .objective import HELD_OUT, Objective, Slopes
from .rules import Rule, everything
from .sites import Kind, Site

# A field may have at most this many numbers for each that it is fitted to.
MOST_NUMBERS = 0.7
# A row with no heads is cut into the most of these parts that its width allows.
PARTS = (8, 4, 2)
HIGHEST_RANK = 16
# A rank ends where the singular values fall by this factor.
RANK_GAP = 2.0
# A rank is too low if its fit leaves this part of the error, and more than so many floors.
LEFT_AT_A_RANK, ROUNDING_FLOORS = 0.05, 2.0
FEWEST_ROWS_FOR_A_RANK = 16
# A changed weight has at least this part of its effect outside as many rows, or channels, as its rank.
IN_OTHERS = 0.1


class Shape(Enum):
    CHANNEL_GAINS = auto()
    ROW_GAINS = auto()
    # For each row, and each head or part of it.
    PART_GAINS = auto()
    OFFSETS = auto()
    # Any change of some channels.
    FREE = auto()
    LOW_RANK = auto()


GAINS = (Shape.CHANNEL_GAINS, Shape.ROW_GAINS, Shape.PART_GAINS)


class Field(Fitted):
    """It has a number for each of the `parts` of a row, and for each row unless its shape is the same in all.

    Only the `rows` and `channels` given are changed.
    """

    def __init__(
        self, site: Site, slopes: Slopes, shape: Shape, parts: int, rows: Rule, channels: Tensor | None = None
    ) -> None:
        super().__init__()
        self.site, self.slopes, self.shape, self.rows = site, slopes, shape, rows
        self.size = (1 if shape in (Shape.CHANNEL_GAINS, Shape.OFFSETS) else len(site.labels), parts)
        self._mask = rows.members[:, None] & (everything(site.width).members if channels is None else channels)
        carrier = self._mask * self._direction(slopes.value)
        of_noise = torch.stack([self._gathered(carrier * noise) for noise in slopes.noises])
        # The squared size of what each number does to the stage.
        self.reach = self._gathered(carrier.square() * slopes.reach)
        self.reach *= max(1.0, float(of_noise.square().mean(0).sum() / self.reach.sum().clamp(min=1e-30)))
        self.count = int((self.reach > 1e-9 * self.reach.max()).sum())
        self._damped = self.reach + 1e-3 * self.reach.sum() / max(1, self.count) + 1e-30
        self.numbers = self._gathered(carrier * slopes.fitted) / self._damped / (1 - HELD_OUT)
        # How much of the held-out error this first guess would remove, if the stage were linear.
        guess = self.numbers.double()
        along = max(0.0, float((guess * self._gathered(carrier * slopes.held_out)).sum()))
        energies = (guess.square() * self.reach).sum(), (guess * of_noise).sum((1, 2)).square().mean()
        self.promise = along / max(*map(float, energies), 1e-30) ** 0.5

    def _direction(self, value: Tensor) -> Tensor:
        """What a number of 1 adds."""
        return value.nan_to_num(0, 0, 0) if self.shape in GAINS else torch.ones(())

    def _gathered(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (self.size[1], -1)).sum(2).sum_to_size(self.size)

    def change(self, numbers: Tensor) -> Change:
        spread = numbers.repeat_interleave(self.site.width // self.size[1], 1) * self._mask
        return self.site.change(lambda value: value + self._direction(value) * spread)

    def start(self, objective: Objective) -> list[Tensor]:
        return [torch.zeros(self.size)]

    def numbers_of(self, variables: list[Tensor], objective: Objective) -> Tensor:
        return variables[0] * objective.size * self._damped.rsqrt()


class LowRankField(Field):
    """A change of a matrix, whose input is `inputs`. It starts at a high rank, and drops what it does not use."""

    def __init__(self, site: Site, slopes: Slopes, rows: Rule, inputs: Tensor) -> None:
        super().__init__(site, slopes, Shape.LOW_RANK, site.width, rows)
        self._row_scale = self._damped.mean(1, keepdim=True).rsqrt() * self._mask[:, :1]
        scaled = torch.where(self._row_scale > 0, inputs / self._row_scale, 0)
        self._basis = torch.linalg.qr(scaled).Q
        self._span = min(inputs.shape[1], int((rows.members & site.labels.is_real).sum()))
        self._highest, self._lowest = min(HIGHEST_RANK, self._span // 3, site.width // 3), 1
        self._take_rank(self._highest)

    def _take_rank(self, rank: int) -> None:
        self.rank, self._solver = max(1, rank), None
        self.count = self.rank * (self._span + self.site.width - self.rank)

    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        scaled = torch.where(self._row_scale > 0, self.numbers / self._row_scale, 0)
        left, sizes, right = torch.linalg.svd(self._basis.T @ scaled, full_matrices=False)
        return left, sizes, right

    def start(self, objective: Objective) -> list[Tensor]:
        left, sizes, right = self._factors()
        # A term of size zero would have no gradient.
        sizes = sizes[: self.rank].clamp(min=1e-3 * float(sizes[0]))
        roots = (sizes / objective.size * (1 if self.left < math.inf else 0.1)).sqrt()
        return [(left[:, : self.rank] * roots).contiguous(), (roots[:, None] * right[: self.rank]).contiguous()]

    def numbers_of(self, variables: list[Tensor], objective: Objective) -> Tensor:
        return self._basis @ variables[0] @ variables[1] * objective.size * self._row_scale

    def fit(self, objective: Objective, runs: int) -> None:
        super().fit(objective, runs)
        sizes = self._factors()[1][: self.rank]
        is_clear_drop = (sizes[:-1] > RANK_GAP * sizes[1:]) & (sizes[1:] < 0.2 * sizes[0])
        is_clear_drop[: self._lowest - 1] = False
        if is_clear_drop.any():
            self._take_rank(int(is_clear_drop.int().argmax()) + 1)
            self.has_settled = False
        elif self.rank < self._highest and self.left > max(LEFT_AT_A_RANK * objective.unfitted, ROUNDING_FLOORS):
            # A faint term was dropped before the fit had found it.
            self._lowest = self.rank + 1
            self._take_rank(min(self._highest, self.rank + 2))
            self.has_settled = False


def is_in_few_members(field: Field, numbers: Tensor) -> bool:
    """Whether a low rank is only that of a few wrong rows or channels."""
    if not isinstance(field, LowRankField):
        return False
    effects = field.reach * numbers.square()
    by_member = (effects.sum(axis).sort(descending=True).values for axis in (0, 1))
    return any(one[field.rank :].sum() < IN_OTHERS * one.sum() for one in by_member)


def _standing_out(site: Site, slopes: Slopes, most: int) -> Iterator[Tensor]:
    """The heads or channels that feel the error far more than the others do."""
    width = site.head[0] if site.head else 1
    felt, reach = ((one.sum(0).reshape(-1, width).sum(1)) for one in (slopes.fitted.square(), slopes.reach))
    ratios, order = (felt / reach.clamp(min=1e-30)).sort(descending=True)
    limit = min(len(ratios) - 1, most // width)
    if limit > 0:
        widest_gap = int((ratios[:limit] - ratios[1 : limit + 1]).argmax()) + 1
        for count in {widest_gap, *([1] if site.head else [])}:
            yield torch.isin(torch.arange(len(ratios)), order[:count]).repeat_interleave(width)


def _fields_at(site: Site, slopes: Slopes, rows: Rule, stage_width: int) -> Iterator[Field]:
    width, every_row = site.width, everything(len(site.labels))
    if site.kind is Kind.TILES:
        yield Field(site, slopes, Shape.FREE, width, rows)
        return
    if site.kind not in (Kind.SIGHT, Kind.CACHE):
        yield Field(site, slopes, Shape.CHANNEL_GAINS, width, every_row if site.kind is Kind.ROUTING else rows)
    if site.kind is Kind.ROUTING:
        yield Field(site, slopes, Shape.FREE, width, rows)
    if site.kind in (Kind.INPUT, Kind.RESULT):
        for channels in _standing_out(site, slopes, stage_width // 2):
            yield Field(site, slopes, Shape.FREE, width, rows, channels)
    # A gain on a matrix's whole input is one on its output.
    if site.kind is Kind.PRODUCT or (site.kind is Kind.INPUT and not site.head):
        return
    yield Field(site, slopes, Shape.ROW_GAINS, 1, every_row)
    parts = width // site.head[0] if site.head else next((count for count in PARTS if width % count == 0), 1)
    if parts > 1 and site.kind is not Kind.ROUTING:
        yield Field(site, slopes, Shape.PART_GAINS, parts, every_row)
    if site.kind is Kind.OUTPUT:
        yield Field(site, slopes, Shape.OFFSETS, width, rows)


def fields_at(site: Site, slopes: Slopes, rows: Rule, objective: Objective) -> list[Field]:
    """`rows` are the site's rows that can be at fault. Gains with too many numbers may still lead to an exact edit."""
    fields = _fields_at(site, slopes, rows, objective.error.shape[1])
    return [field for field in fields if field.promise > 0 and (field.shape in GAINS or is_checkable(field, objective))]


def low_rank_at(site: Site, slopes: Slopes, rows: Rule, inputs: Tensor) -> list[Field]:
    has_rows = rows.members.sum() >= FEWEST_ROWS_FOR_A_RANK and len(inputs) == len(site.labels)
    return [LowRankField(site, slopes, rows, inputs)] if has_rows else []


def is_checkable(field: Field, objective: Objective) -> bool:
    """Gains for every row are held by the rows that are right, too."""
    is_for_every_row = field.shape in (Shape.ROW_GAINS, Shape.PART_GAINS)
    equations = (1 - HELD_OUT) * objective.error.numel() if is_for_every_row else objective.equations
    return 0 < field.count <= MOST_NUMBERS * equations
