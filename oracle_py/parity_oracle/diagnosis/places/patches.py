"""Turns a field of gains into an exact edit: one gain, on the rows and channels of a rule."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ...engine.change import Change
from ..hypotheses.modules import GAINS as USUAL_GAINS
from ..hypothesis import Fit, Hypothesis, Rank
from . import rules
from .fields import Field, Shape
from .rules import Rule
from .sites import Kind, Site

ROUNDS = 4
# A list is given as whole only if leaving out any other member has this much evidence.
CLEAR = 9.0


@dataclass(eq=False)
class Patch:
    sites: list[Site]
    rows: Rule
    channels: Rule
    # As the field has it, which is only roughly.
    gain: float
    # Whether a list may lack members that were too faint to tell.
    is_open: bool = False

    @property
    def is_a_list(self) -> bool:
        return self.rows.is_a_list or self.channels.is_a_list

    @property
    def title(self) -> str:
        first, *others = (site.title for site in self.sites)
        names = [title.rpartition(" of ")[2] for title in others]
        return f"{', '.join([first, *names[:-1]])} and {names[-1]}" if others else first

    @property
    def words(self) -> str:
        what = f"{self.channels.words} of {self.title}" if self.channels.words else self.title
        if self.sites[0].kind is Kind.ROUTING and self.channels.words:
            what = f"the output of {self.channels.words} in {self.title.rpartition(' in ')[2]}"
        rows = f", in {self.rows.words}" if self.rows.words else ""
        return what + rows + (" (and perhaps others, too faint to tell)" if self.is_open else "")

    def _edited(self, value: Tensor, gain: float) -> Tensor:
        return value * gain

    def change(self, gain: float) -> Change:
        def edit(value: Tensor) -> Tensor:
            return torch.where(self.rows.members[:, None] & self.channels.members, self._edited(value, gain), value)

        return reduce(Change.together_with, (site.change(edit) for site in self.sites))

    def likeliest_gain(self) -> float:
        return -1.0 if self.gain < -0.5 else 0.0 if self.gain < 0.5 else self.gain

    def lost(self) -> Hypothesis:
        return Hypothesis("part-lost", f"the port loses {self.words}", self.change(0), Rank.WEIGHT, site=self.title)

    def ideas(self) -> list[Hypothesis | Fit]:
        if self.gain < -0.5:
            detail = f"the port has the wrong sign in {self.words}"
            return [Hypothesis("part-sign", detail, self.change(-1), Rank.WEIGHT, site=self.title)]
        sentence = f"the port scales {self.words}: it has {{}} times the reference's".format
        starts = [abs(self.gain) or 0.5]
        fit = Fit("part-gain", 1.0, self.change, sentence, USUAL_GAINS, starts, is_often_odd=True, site=self.title)
        fit.rank = Rank.WEIGHT
        return [self.lost(), fit] if self.gain < 0.7 else [fit]

    def moved_to(self, sites: list[Site]) -> "Patch | None":
        """The same rule at other sites, where it means something there."""
        own = self.sites[0]
        has_rows = self.rows.words is None or all(site.labels is own.labels for site in sites)
        has_channels = self.channels.words is None or all(
            (site.width, site.noun) == (own.width, own.noun) for site in sites
        )
        is_whole_sight = sites[0].kind is Kind.SIGHT and self.rows.words is None
        if not (has_rows and has_channels) or is_whole_sight or len({len(site.labels) for site in sites}) > 1:
            return None
        rows = self.rows if self.rows.words else rules.everything(len(sites[0].labels))
        channels = self.channels if self.channels.words else rules.everything(sites[0].width)
        if channels.words and sites[0].head and not own.head:
            channels = rules.of_members(channels.members, own.noun, sites[0].head)
        return replace(self, sites=sites, rows=rows, channels=channels)


def _two_levels(numbers: Tensor, reach: Tensor, noise: float) -> tuple[float, Tensor]:
    """The one number that the wrong members share, and each member's evidence for having it."""
    level = float(numbers.flatten()[(reach * numbers.square()).argmax()])
    for _ in range(ROUNDS):
        weights = reach * (numbers / level > 0.5)
        level = float((weights * numbers).sum() / weights.sum())
    right, wrong = reach * numbers.square(), reach * (numbers - level).square()
    scatter = float(torch.minimum(right, wrong).sum()) / max(1, int((reach > 0).sum()))
    return level, (right - wrong) / max(scatter, noise**2, 1e-30)


def lost_pages(field: Field) -> list[Patch]:
    """For a gain on each cached key."""
    benefits = (field.reach * (field.numbers.square() - (field.numbers + 1).square())).sum(1).double()
    site, channels = field.site, rules.everything(field.site.width)
    return [Patch([site], rule, channels, 0) for rule in rules.pages(benefits, site.labels)]


def patch_of(field: Field, noise: float) -> Patch | None:
    """`noise` is one element's. None where every row and channel has the gain: other hypotheses hold that."""
    site, numbers, reach = field.site, field.numbers.double(), field.reach.double()
    if not (reach * numbers).any():
        return None
    if site.kind is Kind.SIGHT:
        # A softmax hides a factor that all keys share.
        numbers = (1 + numbers).abs() / (1 + numbers[reach > 0]).abs().quantile(0.6) - 1
    level, benefits = _two_levels(numbers, reach, noise)
    repeats = site.width // field.size[1]
    rows, channels = field.rows, rules.everything(site.width)
    chosen = (benefits > 0).any(1)
    by_row = by_channel = torch.zeros(0)
    for _ in range(2):
        if field.shape is not Shape.ROW_GAINS:
            by_channel = benefits[chosen].sum(0).repeat_interleave(repeats) / repeats
            channels = rules.for_channels(by_channel, site.noun, site.head)
        if field.shape is not Shape.CHANNEL_GAINS:
            by_row = benefits[:, channels.members[::repeats]].sum(1)
            rows = rules.for_rows(by_row, site.labels)
            chosen = rows.members
    if rows.words is None and channels.words is None:
        return None
    # A lone channel is a list too, though it is stated as a range.
    are_lists = (
        (rows, by_row, rows.is_a_list),
        (channels, by_channel, channels.is_a_list or channels.members.sum() == 1),
    )
    lists = [(rule, by) for rule, by, is_a_list in are_lists if is_a_list and len(by)]
    is_open = any(bool(((by > -CLEAR) & (by != 0) & ~rule.members).any()) for rule, by in lists)
    return Patch([site], rows, channels, 1 + level, is_open)
