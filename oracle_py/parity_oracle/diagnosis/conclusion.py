"""Decides what may be said, given the hypotheses against which the port meets the contract.

Passing is not enough, since the contract leaves room. A wrong confirmed cause is worse than none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from ..evidence.shares import NoiseMetric, dot
from ..protocol.limits import Limits
from .hypothesis import Hypothesis

SPELT_RIVALS = 3


class Ending(Enum):
    """Why a search ended."""

    EXHAUSTED = auto()
    # An edit with no odd number left only rounding, of an error many times as large.
    DECIDED = auto()
    OUT_OF_TIME = auto()
    # Every listed fault had been tried by then, but not every place and pair.
    OUT_OF_TIME_FOR_PAIRS = auto()
    # It kept some rivals from being tried or judged.
    EXCEPTION = auto()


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
    """`suspects` are the faults that made the stage a breach below the floor, and `tried` all that were judged.

    Outside the model, as in its inputs, edits that give one result are still different causes.
    """

    def __init__(
        self,
        metric: NoiseMetric,
        truth: Tensor,
        limits: Limits,
        *,
        is_end_to_end: bool,
        is_in_the_model: bool,
        suspects: Sequence[Candidate] = (),
        tried: Sequence[Candidate] = (),
    ) -> None:
        self._metric, self._truth, self._limits, self._is_in_the_model = metric, truth, limits, is_in_the_model
        self._suspects, self._tried = suspects, tried
        self._habits = limits.causes.habits_f32 if metric.is_f32 else limits.causes.habits_half
        if is_end_to_end:
            self._habits = limits.end_to_end.least_floors

    def _direction(self, candidate: Candidate) -> Tensor:
        return self._metric.between(candidate.truth, self._truth)

    def explains(self, candidate: Candidate) -> bool:
        metric, causes = self._metric, self._limits.causes
        if metric.is_exact:
            return True
        error, left = metric.distance(self._truth), metric.distance(candidate.truth)
        removes_most = left**2 - 1 <= causes.unexplained * (error**2 - 1) and left < error
        if not self._suspects:
            return removes_most
        # Below the floor a norm cannot tell what is left from rounding, but a share can.
        if not self._has_the_evidence(candidate) or self._leaves_another_fault(candidate):
            return False
        is_honest = left <= (causes.honest_f32 if metric.is_f32 else causes.honest_half)
        return not candidate.hypothesis.is_odd or ((removes_most or is_honest) and not self._is_uneven(candidate))

    def _has_the_evidence(self, candidate: Candidate) -> bool:
        """A suspect's evidence may come from many stages. It speaks as well for any fault that would have given it."""
        reference, suspects = self._direction(candidate), map(self._direction, self._suspects)
        if any(abs(dot(reference, one) - dot(one, one)) <= self._limits.misfit * dot(one, one) for one in suspects):
            return True
        return self._limits.shows(self._metric.share(self._metric.between(self._metric.port, self._truth), reference))

    def _matters(self, energy: float, reference: Tensor) -> bool:
        """Whether so much squared error is too much for the fault `reference` to leave."""
        return energy > max(
            self._limits.causes.unexplained * dot(reference, reference), (self._habits * self._metric.noise) ** 2
        )

    def _leaves_another_fault(self, candidate: Candidate) -> bool:
        reference, rest = self._direction(candidate), self._metric.between(self._metric.port, candidate.truth)
        for other in map(self._direction, self._tried):
            share = self._metric.share(
                rest, other - reference * (dot(other, reference) / max(dot(reference, reference), 1e-30))
            )
            is_clear = abs(share.value) >= self._limits.standard_errors * share.standard_error
            if is_clear and self._matters(share.value * share.along, reference):
                return True
        return False

    def _is_uneven(self, candidate: Candidate) -> bool:
        """A fitted number is only a mean, if rows or channels each want their own more than the baseline's do."""
        metric = self._metric
        reference, rest = self._direction(candidate), metric.between(metric.port, candidate.truth)
        for axis in (0, 1):
            energies = reference.square().sum(axis).clamp(min=1e-30)
            port, honest = (
                (error * reference).sum(axis).square() / energies for error in (rest, metric.baseline_error)
            )
            excess = port - honest * max(1.0, metric.floors(rest)) ** 2
            total = float(excess.sum())
            if total > self._limits.causes.standard_errors * float(excess.norm()) and self._matters(total, reference):
                return True
        return False

    def beats(self, one: Candidate, other: Candidate) -> bool:
        metric = self._metric
        if metric.is_exact:
            return False
        step = metric.between(one.truth, other.truth)
        if metric.floors(step) < self._habits or self.is_same(one, other):
            return False
        share = metric.share(metric.between(metric.port, other.truth), step)
        return share.value - 0.5 > self._limits.causes.standard_errors * share.standard_error

    def is_same(self, one: Candidate, other: Candidate) -> bool:
        metric, causes = self._metric, self._limits.causes
        if metric.is_exact or not self._is_in_the_model:
            return one.hypothesis.detail == other.hypothesis.detail
        if metric.floors(metric.between(one.truth, other.truth)) < causes.same_floors:
            return True
        if not (one.hypothesis.fit or other.hypothesis.fit):
            return False
        # A fitted number is only near its value, so the two are compared by direction.
        first, second = self._direction(one), self._direction(other)
        return dot(first, second) ** 2 > (1 - causes.same_sine**2) * dot(first, first) * dot(second, second)

    def holding(self, passing: list[Candidate]) -> list[Candidate]:
        """The best wording first."""
        explaining = [candidate for candidate in passing if self.explains(candidate)]
        fewest = min((candidate.faults for candidate in explaining), default=1)
        simplest = [candidate for candidate in explaining if candidate.faults == fewest]
        if fewest > 1 and not self._metric.is_f32:
            # Two free numbers can mimic much, and 16 bits leave too little room to tell.
            simplest = [candidate for candidate in simplest if not candidate.hypothesis.is_odd]
        # Below the floor, an edit that explains too little still refutes one that fits worse.
        beaters = [one for one in passing if one.faults == fewest] if self._suspects else simplest
        unbeaten = [one for one in simplest if not any(self.beats(other, one) for other in beaters)]
        return sorted(unbeaten, key=lambda candidate: candidate.hypothesis.rank)

    def cause(self, holding: list[Candidate], ending: Ending) -> Cause | None:
        """Nothing else in the oracle confirms a cause."""
        distinct: list[Candidate] = []
        for candidate in holding:
            if not any(self.is_same(earlier, candidate) for earlier in distinct):
                distinct.append(candidate)
        # A number fitted to the error is no rival for an edit that matched it unaided.
        rivals = [one.hypothesis for one in distinct if not one.hypothesis.is_odd]
        rivals = rivals or [one.hypothesis for one in distinct]
        if not rivals:
            return None
        has_met_every_rival = ending in (Ending.EXHAUSTED, Ending.DECIDED) or (
            ending is Ending.OUT_OF_TIME_FOR_PAIRS and holding[0].faults == 1 and not holding[0].hypothesis.site
        )
        names = {rival.name for rival in rivals}
        names = names if len(names) == 1 else {rival.case_of or rival.name for rival in rivals}
        if not has_met_every_rival or len(names) > 1:
            return Cause(rivals[0].name, rivals[0].detail, confirmed=False)
        # Which of these tensors the port gets wrong, its output cannot show.
        same = dict.fromkeys(one.site for one in self._same_as_the_first(holding) if rivals[0].site)
        sites = [site for site in same if site and site != rivals[0].site]
        others = f". The same in {' or in '.join(sites[:SPELT_RIVALS])} is equivalent" * bool(
            sites and len(rivals) == 1
        )
        return Cause(names.pop(), in_common([rival.detail for rival in rivals]) + others, confirmed=True)

    def _same_as_the_first(self, holding: list[Candidate]) -> list[Hypothesis]:
        return [one.hypothesis for one in holding[1:] if self.is_same(holding[0], one)]

    def equivalents(self, holding: list[Candidate]) -> list[str]:
        """The other words for a confirmed cause."""
        return list(dict.fromkeys(one.detail for one in self._same_as_the_first(holding) if not one.site))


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
    start -= start > 0 and split[0][start - 1] == "the"
    end = min(_shared_start([words[::-1] for words in split]), room - start)
    middles = [" ".join(words[start : len(words) - end]) for words in split]
    if len(middles) > SPELT_RIVALS:
        middles[SPELT_RIVALS:] = [f"one of {len(middles) - SPELT_RIVALS} more like these"]
    joined = [*split[0][:start], f"either {' or '.join(middles)}", *split[0][len(split[0]) - end :]]
    return " ".join(joined).replace(" ;", ";")
