"""Fits fields at several modules at once: an adapter on queries and values, their biases, or one kernel's norms."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from ...engine.change import Change
from .descent import Fitted
from .fields import Field, Shape, is_in_few_members
from .objective import Objective
from .sites import Kind

FIRST_RUNS, LATER_RUNS = 32, (48, 64, 96)
# A field is a lead if alone it leaves this part of the error, and within this factor of the least.
LEAD, NEAR_THE_LEAD = 0.8, 1.2
# A matrix that leaves less than this has only not been fitted to the end, and any second would mend that.
ROOM = 0.3
# A joint fit stays in the race if it leaves this part of what the best lead does.
PROMISING = 0.6
# Several fields can mimic much, so they must leave no more than this part of the squared error.
UNEXPLAINED_BY_SEVERAL = 0.01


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
        fits = self.left**2 - 1 <= UNEXPLAINED_BY_SEVERAL * (objective.unfitted**2 - 1)
        return fits and not any(itertools.starmap(is_in_few_members, self._split(self.numbers)))


class JointSearch:
    """`fields` have each been fitted alone, and fall short. The best is the first."""

    def __init__(self, fields: list[Field], objective: Objective, modules: Mapping[str, nn.Module]) -> None:
        self._objective, self._modules = objective, modules
        self._fields = [one for one in fields if one.shape in (Shape.ROW_GAINS, Shape.OFFSETS, Shape.LOW_RANK)]
        # Which of these is right the output may not show: a change of the keys can stand in for one of the queries.
        self.fitting: list[Joint] = []

    def _pairs(self) -> list[Joint]:
        is_room_for_a_second = self._fields[0].left >= ROOM * self._objective.unfitted
        low = [field for field in self._fields if field.shape is Shape.LOW_RANK and is_room_for_a_second]
        return [
            Joint([first, second])
            for first, second in itertools.combinations(low, 2)
            if first.left <= NEAR_THE_LEAD * self._fields[0].left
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

    def _of_one_kernel(self) -> list[Joint]:
        by_class = defaultdict(list)
        for field in self._fields:
            if field.shape is Shape.ROW_GAINS and field.site.kind is Kind.OUTPUT and not field.site.is_of_a_matrix:
                by_class[type(self._modules[field.site.path]), field.size].append(field)
        return [Joint(fields) for fields in by_class.values() if len(fields) > 1]

    def steps(self) -> Iterator[None]:
        """Biases come before pairs, since an offset is the simplest change of low rank."""
        best = next(iter(self._fields), None)
        if not best or best.left > LEAD * self._objective.unfitted:
            return
        offsets = [field for field in self._fields if field.shape is Shape.OFFSETS and field.site.is_of_a_matrix]
        races = [self._of_one_kernel()]
        if best.shape in (Shape.OFFSETS, Shape.LOW_RANK):
            races += [[Joint(offsets)] if offsets else [], self._pairs()]
        for joints in races:
            if not self.fitting:
                yield from self._race(joints)
