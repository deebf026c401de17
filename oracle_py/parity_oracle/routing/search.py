"""Finds which near-ties a port decided the other way, from its output alone.

A row that is further from the truth than rounding explains is computed again with one near-tie
flipped, and the flip is kept if the row comes nearer. One run tries a flip in every such row.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .chooser import Choice, Chooser, Site, Wish, shortfall

# These steer the search only. What it finds is judged by the contract, like any other stage.
# A row is searched if its squared error is this many times the baseline's.
SUSPICIOUS = 2.0
# A flip is kept if it leaves at most this share of the row's squared error.
IMPROVED = 0.9
# This many of the worst picks are each tried against as many of the best options left out.
CONTENDERS = 3
MOST_RUNS = 32


@dataclass(frozen=True)
class Flip:
    site: Site
    row: int
    dropped: int
    added: int


class Search:
    """A group is the rows of the stage and of its choices that belong together: nearly always one token's."""

    def __init__(
        self, port: Tensor, truth: Tensor, baseline: Tensor, choices: list[Choice], tolerances: dict[Site, float]
    ) -> None:
        self._tolerances = tolerances
        self._choices = {choice.site: choice for choice in choices if choice.site in tolerances}
        self._tokens = math.gcd(*(len(choice.own) for choice in self._choices.values()))
        self._groups = math.gcd(self._tokens, truth.shape[:-1].numel())
        self._port = port.reshape(self._groups, -1).to(torch.promote_types(truth.dtype, torch.float32))
        self._errors = self._distance(truth)
        noise = (baseline.to(self._port.dtype) - truth).reshape(self._groups, -1).square().sum(1)
        self._enough = SUSPICIOUS * noise.clamp(min=noise.nanmedian())
        # Each group's choices as they stand after the flips that it has kept.
        self._standing = [self._choices] * self._groups
        self._kept: list[list[Flip]] = [[] for _ in range(self._groups)]
        self._tried: set[Flip] = set()

    def _distance(self, tensor: Tensor) -> Tensor:
        return (self._port - tensor.reshape(self._groups, -1)).square().sum(1)

    def is_wrong_throughout(self) -> bool:
        """Whether so many rows are off that flips cannot be the reason."""
        return self._groups >= 8 and float((self._errors > self._enough).float().mean()) > 0.9

    def _near_ties(self, group: int, choice: Choice) -> Iterator[tuple[tuple[int, float], Flip]]:
        """Each with its rank: a group's last token first, since it counts most, and then the nearest tie."""
        count, tolerance = len(choice.own) // self._groups, self._tolerances[choice.site]
        first = group * count
        scores, taken = choice.scores[first : first + count], choice.taken[first : first + count]
        for at in (shortfall(scores, taken) >= -tolerance).nonzero().flatten().tolist():
            row, picks = scores[at], taken[at]
            worst = picks[row[picks].argsort()[:CONTENDERS]].tolist()
            best_first = row.argsort(descending=True)
            for added in best_first[~torch.isin(best_first, picks)][:CONTENDERS].tolist():
                for dropped in worst:
                    margin = float(row[dropped] - row[added])
                    if margin <= tolerance:
                        token = (first + at) * self._tokens // len(choice.own)
                        yield (-token, margin / (tolerance or 1)), Flip(choice.site, first + at, dropped, added)

    def _next_flip(self, group: int) -> Flip | None:
        ties = (tie for choice in self._standing[group].values() for tie in self._near_ties(group, choice))
        untried = [tie for tie in ties if tie[1] not in self._tried]
        return min(untried, key=lambda tie: tie[0])[1] if untried else None

    def _wishes(self, trials: dict[int, Flip]) -> dict[Site, Wish]:
        wishes: dict[Site, Wish] = {}
        # An earlier stage may have shown some flips of the same choices.
        for site, choice in self._choices.items():
            rows = (choice.taken != choice.own).any(1)
            if rows.any():
                wishes[site] = Wish(choice.taken.clone(), rows, self._tolerances[site])
        for group, kept in enumerate(self._kept):
            for flip in [*kept, *([trials[group]] if group in trials else [])]:
                standing = self._standing[group][flip.site].taken
                if flip.site not in wishes:
                    no_rows = torch.zeros(len(standing), dtype=torch.bool)
                    wishes[flip.site] = Wish(standing.clone(), no_rows, self._tolerances[flip.site])
                picks = standing[flip.row]
                if flip not in kept:
                    picks = picks.masked_fill(picks == flip.dropped, flip.added)
                wishes[flip.site].picks[flip.row] = picks
                wishes[flip.site].rows[flip.row] = True
        return wishes

    def run(self, truth_under: Callable[[Chooser], Tensor]) -> dict[Site, Wish]:
        """The flips that bring the truth nearest to the port."""
        for _ in range(MOST_RUNS):
            suspects = (self._errors > self._enough).nonzero().flatten().tolist()
            trials = {group: flip for group in suspects if (flip := self._next_flip(group))}
            if not trials:
                break
            self._tried.update(trials.values())
            chooser = Chooser(self._wishes(trials))
            errors = self._distance(truth_under(chooser))
            made = self._choices | {choice.site: choice for choice in chooser.made if self._is_known(choice)}
            for group, flip in trials.items():
                if errors[group] < IMPROVED * self._errors[group]:
                    self._errors[group], self._standing[group] = errors[group], made
                    self._kept[group].append(flip)
                    self._tried.add(Flip(flip.site, flip.row, flip.added, flip.dropped))
        return self._wishes({})

    def _is_known(self, choice: Choice) -> bool:
        known = self._choices.get(choice.site)
        return known is not None and known.own.shape == choice.own.shape
