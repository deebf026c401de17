"""Fits fields at several matrices at once, as for an adapter on queries and values, or for their biases."""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from ...engine.change import Change
from .descent import Fitted
from .fields import Field, LowRankField, Shape
from .objective import Objective

FIRST_RUNS, LATER_RUNS = 32, (48, 64, 96)
# A matrix is a lead if a low-rank change of it alone leaves this part of the error, within a factor of the least.
LEAD, ALIKE = 0.8, 1.2
# A joint fit stays in the race if it leaves this part of what the best lead does.
PROMISING = 0.6
# Several fields can mimic much, so they must leave no more than this part of the squared error.
UNFITTED = 0.01
# A few wrong rows have a low rank too. A changed weight has at least this part of its effect in the others.
IN_OTHER_ROWS = 0.1


def _is_in_few_rows(field: Field, numbers: Tensor) -> bool:
    by_row = (field.reach * numbers.square()).sum(1).sort(descending=True).values
    return isinstance(field, LowRankField) and bool(by_row[field.rank :].sum() < IN_OTHER_ROWS * by_row.sum())


class Joint(Fitted):
    """Its fields have one shape, and as many rows each."""

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.fields = fields

    def start(self, objective: Objective) -> list[Tensor]:
        return [variable for field in self.fields for variable in field.start(objective)]

    def numbers_of(self, variables: list[Tensor], objective: Objective) -> Tensor:
        each = len(variables) // len(self.fields)
        parts = (field.numbers_of(variables[at * each :][:each], objective) for at, field in enumerate(self.fields))
        return torch.cat(list(parts), 1)

    def _split(self, numbers: Tensor) -> Iterator[tuple[Field, Tensor]]:
        return zip(self.fields, numbers.split([field.size[1] for field in self.fields], 1), strict=True)

    def change(self, numbers: Tensor) -> Change:
        return reduce(Change.together_with, (field.change(part) for field, part in self._split(numbers)))

    def holds(self, objective: Objective) -> bool:
        fits = self.left**2 - 1 <= UNFITTED * (objective.unfitted**2 - 1)
        return fits and not any(itertools.starmap(_is_in_few_rows, self._split(self.numbers)))


class JointSearch:
    """`fields` have each been fitted alone, and fall short. The best is the first."""

    def __init__(self, fields: list[Field], objective: Objective) -> None:
        self._fields, self._objective = fields, objective
        # Which of these is right the output may not show: a change of the keys can stand in for one of the queries.
        self.fitting: list[Joint] = []

    def _pairs(self) -> list[Joint]:
        low = [field for field in self._fields if field.shape is Shape.LOW_RANK]
        return [
            Joint([first, second])
            for first, second in itertools.combinations(low, 2)
            if first.left <= ALIKE * self._fields[0].left
            and first.size[0] == second.size[0]
            and first.count + second.count < self._objective.equations
        ]

    def _race(self, joints: list[Joint]) -> Iterator[None]:
        for joint in joints:
            joint.fit(self._objective, FIRST_RUNS)
            yield
        promising = [joint for joint in joints if joint.left <= PROMISING * self._fields[0].left]
        promising.sort(key=lambda joint: joint.left)
        for runs, joint in itertools.product(LATER_RUNS, promising[:2]):
            joint.fit(self._objective, runs)
            if joint.holds(self._objective):
                self.fitting = promising
                return
            yield

    def steps(self) -> Iterator[None]:
        """Biases come first, since an offset is the simplest change of low rank."""
        best = self._fields[0]
        if best.shape not in (Shape.OFFSETS, Shape.LOW_RANK) or best.left > LEAD * self._objective.unfitted:
            return
        offsets = [field for field in self._fields if field.shape is Shape.OFFSETS and field.site.is_of_a_matrix]
        if offsets:
            yield from self._race([Joint(offsets)])
        if not self.fitting:
            yield from self._race(self._pairs())
