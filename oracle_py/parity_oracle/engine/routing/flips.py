"""Finds which near-ties a port decided the other way, from its output alone.

A row that is further from the truth than rounding explains is computed again with one near-tie
flipped, and the flip is kept if the row comes nearer. One run tries a flip in every such row.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .chooser import Choice, Chooser, ForcedPicks, Site, choosing, shortfall

# Computes the current stage again: its truth, or with False its baseline.
Again = Callable[[bool], Tensor]

# These steer the search only. What it finds is judged by the contract, like any other stage.
# A row is searched if its squared error is this many times the baseline's.
SUSPICIOUS = 2.0
# A flip is kept if it leaves at most this share of the row's squared error.
IMPROVED = 0.9
# This many of the worst picks are each tried against as many of the best options left out.
CONTENDERS = 3
# A clamp, as in sparse attention's scores, makes many options exactly equal. Up to this many contend then.
EQUAL_CONTENDERS = 12
MOST_RUNS = 64


def under(chooser: Chooser, again: Again, is_truth: bool) -> Tensor:
    with choosing(chooser):
        return again(is_truth)


@dataclass(frozen=True)
class Flip:
    site: Site
    row: int
    dropped: frozenset[int]
    added: frozenset[int]


def _flip_to(choice: Choice, row: int, picks: Tensor) -> Flip | None:
    held, wanted = frozenset(choice.taken[row].tolist()), frozenset(picks.tolist())
    return Flip(choice.site, row, held - wanted, wanted - held) if held != wanted else None


def _contenders(scores: Tensor, nearest_first: Tensor) -> list[int]:
    own = scores[nearest_first[:EQUAL_CONTENDERS]].tolist()
    return [int(nearest_first[at]) for at, score in enumerate(own) if at < CONTENDERS or score == own[CONTENDERS - 1]]


class FlipSearch:
    """A group is the rows of the stage and of its choices that belong together: nearly always one token's."""

    def __init__(
        self, port: Tensor, truth: Tensor, baseline: Tensor, choices: list[Choice], tolerances: dict[Site, float]
    ) -> None:
        self._tolerances = tolerances
        self._choices = {choice.site: choice for choice in choices if choice.site in tolerances}
        self._tokens = math.gcd(*(len(choice.own) for choice in self._choices.values()))
        self._groups = math.gcd(self._tokens, truth.shape[:-1].numel())
        self._port = port.reshape(self._groups, -1, truth.shape[-1]).to(torch.promote_types(truth.dtype, torch.float32))
        # Each row counts by its own noise, as it does in the contract.
        noise = (baseline.to(self._port.dtype) - truth).reshape(self._port.shape).square().sum(2)
        energy = truth.reshape(self._port.shape).square().sum(2)
        self._noise = noise.maximum((noise / energy).nanmedian() * energy).clamp(min=torch.finfo(noise.dtype).tiny)
        self._errors = self._distance(truth)
        # Each group's choices as they stand after the flips that it has kept.
        self._standing = [self._choices] * self._groups
        self._kept: list[list[Flip]] = [[] for _ in range(self._groups)]
        self._tried: set[Flip] = set()

    def _distance(self, tensor: Tensor) -> Tensor:
        return ((self._port - tensor.reshape(self._port.shape)).square().sum(2) / self._noise).mean(1)

    def is_wrong_throughout(self) -> bool:
        """Whether so many rows are off that flips cannot be the reason."""
        return self._groups >= 8 and float((self._errors > SUSPICIOUS).float().mean()) > 0.9

    def _near_ties(self, group: int, choice: Choice) -> Iterator[tuple[tuple[int, float], Flip]]:
        """Each with its rank: a group's last token first, since it counts most, and then the nearest tie."""
        count, tolerance = len(choice.own) // self._groups, self._tolerances[choice.site]
        first = group * count
        scores, taken = choice.scores[first : first + count], choice.taken[first : first + count]
        for at in (shortfall(scores, taken) >= -tolerance).nonzero().flatten().tolist():
            row, picks = scores[at], taken[at]
            token = (first + at) * self._tokens // len(choice.own)
            best_first = row.argsort(descending=True, stable=True)
            # Many runtimes take equal scores in their order.
            if in_order := _flip_to(choice, first + at, best_first[: len(picks)]):
                yield (-token, -math.inf), in_order
            for added in _contenders(row, best_first[~torch.isin(best_first, picks)]):
                for dropped in _contenders(row, picks[row[picks].argsort()]):
                    margin = float(row[dropped] - row[added])
                    if margin <= tolerance:
                        flip = Flip(choice.site, first + at, frozenset([dropped]), frozenset([added]))
                        yield (-token, margin / (tolerance or 1)), flip

    def _next_flip(self, group: int) -> Flip | None:
        """The choices take turns, the last first: a wrong flip of an early one can pass for that of a later one."""
        untried = []
        for lateness, choice in enumerate(self._standing[group].values()):
            ranked = sorted(self._near_ties(group, choice), key=lambda tie: tie[0])
            for turn, ((token, _), flip) in enumerate(ranked):
                untried += [] if flip in self._tried else [((token, turn, -lateness), flip)]
        return min(untried, key=lambda tie: tie[0])[1] if untried else None

    def _forced_picks(self, trials: dict[int, list[Flip]]) -> dict[Site, ForcedPicks]:
        forced_picks: dict[Site, ForcedPicks] = {}
        # An earlier stage may have shown some flips of the same choices.
        for site, choice in self._choices.items():
            rows = (choice.taken != choice.own).any(1)
            if rows.any():
                forced_picks[site] = ForcedPicks(choice.taken.clone(), rows, self._tolerances[site])
        for group, kept in enumerate(self._kept):
            for flip in [*kept, *trials.get(group, ())]:
                standing = self._standing[group][flip.site].taken
                if flip.site not in forced_picks:
                    no_rows = torch.zeros(len(standing), dtype=torch.bool)
                    forced_picks[flip.site] = ForcedPicks(standing.clone(), no_rows, self._tolerances[flip.site])
                picks = standing[flip.row]
                if flip not in kept:
                    for dropped, added in zip(flip.dropped, flip.added, strict=True):
                        picks = picks.masked_fill(picks == dropped, added)
                forced_picks[flip.site].picks[flip.row] = picks
                forced_picks[flip.site].rows[flip.row] = True
        return forced_picks

    def _suspects(self) -> list[int]:
        groups: list[int] = (self._errors > SUSPICIOUS).nonzero().flatten().tolist()
        return groups

    def _as_made_by(self, others: list[Choice], group: int) -> list[Flip]:
        flips = []
        for other in filter(self._is_known, others):
            count = len(other.own) // self._groups
            rows = range(group * count, (group + 1) * count)
            flips += [_flip_to(self._choices[other.site], row, other.taken[row]) for row in rows]
        return [flip for flip in flips if flip]

    def _try(self, trials: dict[int, list[Flip]], again: Again) -> None:
        chooser = Chooser(self._forced_picks(trials))
        errors = self._distance(under(chooser, again, is_truth=True))
        made = self._choices | {choice.site: choice for choice in chooser.made if self._is_known(choice)}
        for group, flips in trials.items():
            if errors[group] < IMPROVED * self._errors[group]:
                self._errors[group], self._standing[group] = errors[group], made
                self._kept[group] += flips
                self._tried.update(Flip(flip.site, flip.row, flip.added, flip.dropped) for flip in flips)

    def run(self, again: Again) -> dict[Site, ForcedPicks]:
        """The flips that bring the truth nearest to the port."""
        # One flip can tip the next, and then neither helps alone. The baseline, left to itself, shows such chains.
        if self._suspects():
            under(unled := Chooser(), again, is_truth=False)
            chains = {group: flips for group in self._suspects() if (flips := self._as_made_by(unled.made, group))}
            if chains:
                self._try(chains, again)
        for _ in range(MOST_RUNS):
            trials = {group: [flip] for group in self._suspects() if (flip := self._next_flip(group))}
            if not trials:
                break
            self._tried.update(flip for (flip,) in trials.values())
            self._try(trials, again)
        return self._forced_picks({})

    def _is_known(self, choice: Choice) -> bool:
        known = self._choices.get(choice.site)
        return known is not None and known.own.shape == choice.own.shape
