"""Decides which of the fitted fields may be stated."""

from ...protocol.limits import CauseLimits
from .fields import Field, Shape, is_checkable, is_in_few_members
from .objective import Objective
from .sites import Kind

# A fit stops short of f32's rounding, so it also holds if it leaves this part of the error.
UNFITTED = 0.05
# Unknown keys are found only roughly.
UNFITTED_KEYS = 0.25
# Weights of tiles can mimic much of any fault in the keys, so they may leave only this part of the squared error.
UNEXPLAINED_BY_TILES = 0.02
# Fields that leave within this factor of each other fit alike.
ALIKE = 1.5


def _may_leave(field: Field) -> float:
    return UNFITTED_KEYS if (field.shape, field.site.kind) == (Shape.FREE, Kind.CACHE) else UNFITTED


def holding(fields: list[Field], objective: Objective, limits: CauseLimits, honest_floors: float) -> list[Field]:
    """The smallest first, and then those that fit alike with not many more numbers."""
    # The rows that a fit may leave to a router's near-ties can be all that is wrong.
    if objective.unfitted <= honest_floors:
        return []

    def honest(field: Field) -> float:
        """Numbers that are fitted to rounding add to the error of what was held out."""
        return float(honest_floors / (1 - min(0.75, field.count / objective.equations)) ** 0.5)

    def holds(field: Field) -> bool:
        is_small = field.left <= max(honest(field), _may_leave(field) * objective.unfitted)
        unexplained = UNEXPLAINED_BY_TILES if field.site.kind is Kind.TILES else limits.unexplained
        explains = field.left**2 - 1 <= unexplained * (objective.unfitted**2 - 1)
        return is_small and explains and is_checkable(field, objective) and not is_in_few_members(field, field.numbers)

    held = list(filter(holds, fields))
    least = max(min((field.left for field in held), default=0), UNFITTED / 4 * objective.unfitted)
    alike = sorted((one for one in held if one.left <= ALIKE * least), key=lambda one: (one.count, one.left))
    if not objective.metric.is_f32:
        nearest = min((one.left / honest(one) for one in alike), default=0)
        alike = [one for one in alike if one.left / honest(one) <= 1.1 * nearest]
    return [field for field in alike if field.count <= 2 * alike[0].count]
