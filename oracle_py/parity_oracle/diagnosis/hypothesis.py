"""What a source of hypotheses yields: an edit of the reference with its sentence, or one with a number to fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from ..engine.change import Change

# The sizes that a kernel's tiles and a cache's pages are likely to have.
TILES = (8, 16, 32, 64, 128, 256)


class Rank(IntEnum):
    """Several edits may be one function. The lowest rank then gives it its words."""

    KNOWN = 0
    SETTING = 1
    MODULE = 2
    WEIGHT = 3
    # A number that nobody would write, or a mere description.
    ODD = 4


@dataclass
class Hypothesis:
    name: str
    # Completes "Cause: ...".
    detail: str
    change: Change
    rank: Rank = Rank.KNOWN
    # Set where it holds a fitted number.
    fit: "Fit | None" = None
    # Whether that number is one that nobody would write.
    is_odd: bool = False
    # The name of a wider kind of fault, of which this is one case.
    case_of: str | None = None
    # For an edit of some rows or channels: the tensor that they are of.
    site: str | None = None


@dataclass
class Fit:
    """A hypothesis with a number left open."""

    name: str
    reference: float
    change: Callable[[float], Change]
    # Gets the number in words, such as "1e-6" or "between 0.24 and 0.26".
    sentence: Callable[[str], str]
    # The numbers that a port is likely to have.
    likely: Sequence[float] = ()
    # Where to look first, if the stage is far from linear in the number.
    starts: Sequence[float] = ()
    # Where it is given, the number moves by such steps and may reach 0. Otherwise it moves by factors.
    step: float | None = None
    rank: Rank = Rank.KNOWN
    # The rank with an odd number. In one row, any gain on a norm is also some epsilon.
    odd_rank: Rank = Rank.ODD
    spell: Callable[[float], str] | None = None
    # Whether odd numbers are so common that a likely one may fit by chance.
    is_often_odd: bool = False
    # Likely numbers that ports seldom have. One that fits only loosely may do so by chance, and counts as odd.
    rare: Sequence[float] = ()
    site: str | None = None

    def at(self, value: float) -> Hypothesis:
        detail = self.sentence((self.spell or plain)(value))
        return Hypothesis(self.name, detail, self.change(value), self.rank, self, site=self.site)

    def within(self, best: float, low: float, high: float) -> Hypothesis:
        """Names one number only if no other likely one fits as well."""
        likely = {f"{value:.6g}": value for value in self.likely if low <= value <= high}
        between = f"between {_bound(low, high - low, math.floor)} and {_bound(high, high - low, math.ceil)}"
        if len(likely) == 1 and self.is_often_odd and high - low > 0.002 * abs(best):
            (value,) = likely.values()
            return replace(self.at(value), detail=self.sentence(f"{plain(value)} (or else {between})"))
        is_narrow = high - low < 0.02 * abs(best - self.reference)
        if len(likely) == 1:
            (value,) = likely.values()
            return replace(self.at(value), is_odd=value in self.rare and not is_narrow)
        roundest = next((near for digits in range(1, 17) if low <= (near := _rounded(best, digits)) <= high), best)
        is_sharp = not likely and is_narrow
        if is_sharp and roundest == _rounded(roundest, 3):
            return self.at(roundest)
        if is_sharp:
            words = f"about {plain(roundest)}"
        elif self.step and low < high / 2:
            words = f"at most {_bound(high, high, math.ceil)}"
        else:
            words = between
        rank = self.rank if likely else self.odd_rank
        is_odd = all(value in self.rare for value in likely.values())
        return Hypothesis(self.name, self.sentence(words), self.change(best), rank, self, is_odd, site=self.site)


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _bound(number: float, width: float, outwards: Callable[[float], int]) -> str:
    unit = 10.0 ** math.floor(math.log10(max(width / 2, 1e-300)))
    return plain(outwards(number / unit) * unit)


def plain(number: float) -> str:
    """As a config would have it: 500000, 0.125, 1e-6."""
    if abs(number) >= 1e5 and abs(number) < 1e12:
        return f"{number:.0f}"
    return f"{number:g}".replace("e-0", "e-")
