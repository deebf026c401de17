"""Which rows and channels of the stage's own output are wrong. That needs no fit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...evidence.shares import NoiseMetric
from . import rules
from .labels import RowLabels
from .rules import Rule

# A member is wrong from this many times an honest error, and right up to the second.
WRONG, RIGHT = 2.5, 1.5
# What one clear member is worth, in bits.
WEIGHT = 6.0
# A rule is stated if its members are typically this many times as far off as the others.
CONTRAST = 3.0


@dataclass
class Extent:
    # In floors.
    by_row: Tensor
    rows: Rule
    channels: Rule
    # The rows in which the fault may lie. A first token's output is blind to its own query and key.
    suspect_rows: Rule


def _benefits(floors: Tensor, honest: float) -> Tensor:
    signs = (floors > WRONG * honest).double() - (floors < RIGHT * honest).double()
    return signs * WEIGHT * rules.PRICE_OF_A_BIT


def _checked(rule: Rule, floors: Tensor, is_real: Tensor, honest: float) -> Rule:
    """It must hold every member that is wrong, and the others must look like an honest port's."""
    inside, outside = floors[rule.members & is_real], floors[~rule.members & is_real]
    if not len(inside) or not len(outside):
        return rules.everything(len(floors))
    is_clean = outside.max() <= 1.5 * WRONG * honest and outside.median() <= RIGHT * honest
    stands_out = inside.median() >= CONTRAST * max(1.0, float(outside.median()))
    return rule if is_clean and stands_out else rules.everything(len(floors))


def extent_of(metric: NoiseMetric, truth: Tensor, labels: RowLabels, honest: float) -> Extent:
    """`honest` is the most floors that an honest port's error has."""
    squares = (metric.between(metric.port, truth) / metric.element_noise).square().nan_to_num(1e30, 1e30).double()
    kept = metric.kept_rows(len(labels))
    by_row = torch.zeros(len(labels), dtype=torch.float64).index_copy(0, kept, squares.mean(1).sqrt())
    is_real = torch.zeros_like(labels.is_real).index_fill(0, kept, True) & labels.is_real
    rows = _checked(rules.for_rows(_benefits(by_row, honest) * is_real, labels), by_row, is_real, honest)
    by_channel, channels = squares[(rows.members & is_real)[kept]].mean(0).sqrt(), rules.everything(truth.shape[-1])
    # In a few rows, a wrong channel is too often near the truth by chance.
    if len(by_channel) == truth.shape[-1] and int((rows.members & is_real).sum()) >= 4:
        every = torch.ones_like(channels.members)
        channels = _checked(rules.for_channels(_benefits(by_channel, honest)), by_channel, every, honest)
    can_tell = is_real & ((labels.position > 0) | (by_row > WRONG * honest))
    suspects = _checked(rules.for_rows(_benefits(by_row, honest) * can_tell, labels), by_row, can_tell, honest)
    return Extent(by_row, rows, channels, suspects)
