"""Decides what may be said, given the hypotheses against which the port meets the contract.

Passing is not enough, since the contract leaves room. A wrong confirmed cause is worse than none.
"""

from dataclasses import dataclass

from torch import Tensor

from .hypothesis import Hypothesis
from .shares import Gauge, dot

# A cause must remove all but this part of the squared error that rounding does not account for.
UNEXPLAINED = 0.15
# One explanation beats another when the port is this many standard errors nearer to it.
STANDARD_ERRORS = 3
# Explanations nearer to each other than this many floors may differ by an honest port's habits, in f32 and in 16 bits.
HABITS = {True: 1.5, False: 0.1}
# Nearer than this, in floors or as the sine of the angle between them, they are one function.
SAME = 0.02
SPELT_RIVALS = 3


@dataclass
class Cause:
    name: str
    detail: str
    confirmed: bool


@dataclass
class Candidate:
    hypothesis: Hypothesis
    # The stage's truth under it.
    truth: Tensor
    faults: int = 1


class Verdicts:
    def __init__(self, gauge: Gauge, truth: Tensor) -> None:
        self._gauge, self._truth = gauge, truth

    def explains(self, candidate: Candidate) -> bool:
        if self._gauge.is_exact:
            return True
        error, left = self._gauge.distance(self._truth), self._gauge.distance(candidate.truth)
        return left**2 - 1 <= UNEXPLAINED * (error**2 - 1) and left < error

    def beats(self, one: Candidate, other: Candidate) -> bool:
        gauge = self._gauge
        if gauge.is_exact:
            return False
        step = gauge.between(one.truth, other.truth)
        if gauge.floors(step) < HABITS[gauge.roundoff < 1e-6] or self.is_same(one, other):
            return False
        share = gauge.share(gauge.between(gauge.port, other.truth), step)
        return share.value - 0.5 > STANDARD_ERRORS * share.standard_error

    def is_same(self, one: Candidate, other: Candidate) -> bool:
        gauge = self._gauge
        if gauge.is_exact or gauge.floors(gauge.between(one.truth, other.truth)) < SAME:
            return True
        if not (one.hypothesis.fit or other.hypothesis.fit):
            return False
        # A fitted number is only near its value, so the two are compared by direction.
        first, second = gauge.between(one.truth, self._truth), gauge.between(other.truth, self._truth)
        return dot(first, second) ** 2 > (1 - (SAME / 4) ** 2) * dot(first, first) * dot(second, second)

    def holding(self, passing: list[Candidate]) -> list[Candidate]:
        """The best wording first."""
        explaining = [candidate for candidate in passing if self.explains(candidate)]
        fewest = min((candidate.faults for candidate in explaining), default=1)
        simplest = [candidate for candidate in explaining if candidate.faults == fewest]
        if fewest > 1 and self._gauge.roundoff > 1e-6:
            # Two free numbers can mimic much, and 16 bits leave too little room to tell.
            simplest = [candidate for candidate in simplest if not candidate.hypothesis.is_odd]
        unbeaten = [one for one in simplest if not any(self.beats(other, one) for other in simplest)]
        return sorted(unbeaten, key=lambda candidate: candidate.hypothesis.rank)

    def cause(self, holding: list[Candidate]) -> Cause | None:
        distinct: list[Candidate] = []
        for candidate in holding:
            if not any(self.is_same(earlier, candidate) for earlier in distinct):
                distinct.append(candidate)
        # A number fitted to the error is no rival for an edit that matched it unaided.
        rivals = [one.hypothesis for one in distinct if not one.hypothesis.is_odd]
        rivals = rivals or [one.hypothesis for one in distinct]
        if not rivals:
            return None
        if len({rival.name for rival in rivals}) > 1:
            return Cause(rivals[0].name, rivals[0].detail, confirmed=False)
        return Cause(rivals[0].name, in_common([rival.detail for rival in rivals]), confirmed=True)


def _shared_start(sentences: list[list[str]]) -> int:
    columns = list(zip(*sentences, strict=False))
    return next((at for at, words in enumerate(columns) if len(set(words)) > 1), len(columns))


def in_common(sentences: list[str]) -> str:
    """One sentence that is true if any of these is: what they share, around their alternatives."""
    split = [sentence.replace(";", " ;").split(" ") for sentence in dict.fromkeys(sentences)]
    if len(split) == 1:
        return sentences[0]
    room = min(map(len, split)) - 1
    start = min(_shared_start(split), room)
    end = min(_shared_start([words[::-1] for words in split]), room - start)
    middles = [" ".join(words[start : len(words) - end]) for words in split]
    if len(middles) > SPELT_RIVALS:
        middles[SPELT_RIVALS:] = [f"one of {len(middles) - SPELT_RIVALS} more like these"]
    joined = [*split[0][:start], f"either {' or '.join(middles)}", *split[0][len(split[0]) - end :]]
    return " ".join(joined).replace(" ;", ";")
