"""A session's choices: the baseline takes the truth's, and both take the port's where those were near-ties."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from ...protocol.limits import ChoiceLimits
from .chooser import Choice, Chooser, ForcedPicks, Site, choosing, differing_rows, has_chooser
from .flips import Again, FlipSearch, under

# A score this low is a mask's fill, which differs between dtypes.
MASKED = -1e30


@dataclass
class Counts:
    """In rows of choices. A flip is a row picked otherwise than by the truth's own scores."""

    made: int = 0
    flips: int = 0
    baseline_flips: int = 0


@dataclass
class Settled:
    truth: Tensor
    baseline: Tensor


def _largest_error(truth: Choice, baseline: Choice, least_scores: int) -> float:
    count = min(truth.scores.shape[1], max(truth.own.shape[1] + 1, least_scores))
    best, places = truth.scores.topk(count)
    errors = (baseline.scores.gather(1, places) - best).abs()
    return float(errors.where(errors.isfinite() & (best > MASKED), 0).max())


def _flips_in(choices: list[Choice]) -> int:
    return sum(int(differing_rows(choice.own, choice.taken).sum()) for choice in choices)


class RoutingState:
    def __init__(self) -> None:
        self.truth, self.baseline = Chooser(), Chooser()
        # The choices that the current stage may rest on. A router's own stage comes before its experts'.
        self.open: list[Choice] = []
        self.counts = Counts()
        # Over all steps so far, since one decode step has too few scores to tell.
        self._errors: dict[Site, float] = {}
        self._unmeasured: list[tuple[Choice, Choice]] = []
        # They come with the first stage that has choices.
        self._limits: ChoiceLimits | None = None
        # The truth's choices since the stage before.
        self.latest: list[Choice] = []
        self._flipped: dict[Site, ForcedPicks] = {}
        self._flips_counted = 0
        # The choices whose picks later layers use too.
        self._handed_on: set[Site] = set()

    def lead(self) -> None:
        """Hands the truth's new choices to the baseline, so that a flip of its own cannot raise the floor."""
        self.baseline.leader.clear()
        self.baseline.leader.extend(self.truth.made)

    def enter_stage(self) -> None:
        """Called when both passes stand at the next stage."""
        self.counts, self.latest, self._unmeasured = Counts(), self.truth.made, []
        if self.truth.made:
            self._keep([choice for choice in self.open if choice.site in self._handed_on])
            self.open = [*self.open, *self.truth.made]
        for truth, baseline in zip(self.truth.made, self.baseline.made, strict=False):
            if baseline.taken is truth.taken:
                self._unmeasured.append((truth, baseline))
                self.counts.made += len(truth.own)
                self.counts.baseline_flips += int(differing_rows(truth.own, baseline.own).sum())
        self.truth.made, self.baseline.made = [], []

    def close(self, module: str, handed_on: list[Tensor]) -> None:
        """Ends the choices within `module`, whose output is now the port's, but for those whose picks it hands on."""
        within = [choice for choice in self.open if choice.site.module.startswith(f"{module}.")]
        sizes = {picks.numel() for picks in handed_on}
        self._handed_on = {choice.site for choice in within if choice.own.numel() in sizes} or self._handed_on
        self._keep(
            [
                choice
                for choice in self.open
                if not choice.site.module.startswith(f"{module}.") or choice.site in self._handed_on
            ]
        )

    def end_step(self) -> None:
        self._handed_on = set()
        self._keep([])

    def _keep(self, choices: list[Choice]) -> None:
        self.open = choices
        if all(choice.site in self._handed_on for choice in choices):
            self._flipped = {site: picks for site, picks in self._flipped.items() if site in self._handed_on}
            self._flips_counted = _flips_in(choices)

    def _tolerances(self, choices: list[Choice]) -> dict[Site, float]:
        measured = [choice for choice in choices if choice.site in self._errors]
        rounded = [choice.site for choice in measured if self._errors[choice.site] or not choice.orders_equals]
        return {site: self._limits.near_tie * self._errors[site] for site in rounded} if self._limits else {}

    def settle(self, port: Tensor, stage: Settled, limits: ChoiceLimits, again: Again) -> Settled | None:
        """The stage under the port's choices, or None if those are the truth's own."""
        self._limits = limits
        for truth, baseline in self._unmeasured:
            error = _largest_error(truth, baseline, limits.least_scores)
            self._errors[truth.site] = max(self._errors.get(truth.site, 0), error)
        tolerances = self._tolerances(self.open)
        if not tolerances or port.numel() != stage.truth.numel():
            return None
        if inherited := {site: picks for site, picks in self._flipped.items() if site in self._handed_on}:
            # The paused passes went on with their own picks.
            stage, made = _pair(inherited, again)
            self.open = [choice for choice in made if choice.site in {known.site for known in self.open}]
        if not stage.truth.is_floating_point():
            self._flipped |= self._read_picks(port, stage.truth, tolerances)
        else:
            search = FlipSearch(port, stage.truth, stage.baseline, self.open, tolerances)
            self._flipped = search.run(again)
        if not self._flipped:
            return None
        settled, made = _pair(self._flipped, again)
        sites = {choice.site for choice in self.open}
        self.open = [choice for choice in made if choice.site in sites]
        flips = _flips_in(self.open)
        self.counts.flips, self._flips_counted = max(0, flips - self._flips_counted), flips
        return settled

    def _read_picks(self, port: Tensor, truth: Tensor, tolerances: dict[Site, float]) -> dict[Site, ForcedPicks]:
        """Where the stage is a choice's own picks, the port has said what it chose."""
        forced_picks = {}
        for choice in self.open:
            if choice.site in tolerances and torch.equal(choice.own.flatten(), truth.flatten().long()):
                picks = port.reshape(choice.own.shape).long()
                within = picks.clamp(0, choice.scores.shape[1] - 1)
                is_valid = (picks == within).all(1) & (within.sort(1).values.diff() != 0).all(1)
                if not torch.equal(picks, choice.own):
                    forced_picks[choice.site] = ForcedPicks(within, is_valid, tolerances[choice.site])
        return forced_picks

    def replaying(self) -> AbstractContextManager[None]:
        """A replay keeps the stage's choices wherever its own scores leave them near-ties."""
        if has_chooser() or not self.open or not self._limits:
            return nullcontext()
        # A baseline's scores can be off by as much again as the margin that the truth allowed.
        reach, tolerances = self._limits.replay_reach, self._tolerances(self.open)
        forced_picks = {
            choice.site: ForcedPicks(choice.taken, torch.ones(len(choice.taken), dtype=torch.bool), reach * tolerance)
            for choice in self.open
            if (tolerance := tolerances.get(choice.site)) is not None
        }
        return choosing(Chooser(forced_picks))

    def settle_changed(self, port: Tensor, again: Again) -> Settled:
        """The stage under a hypothesis. That moves the scores, so the port's flips are looked for anew."""
        stage, made = _pair({}, again)
        sites = {choice.site for choice in self.open}
        tolerances = self._tolerances([choice for choice in made if choice.site in sites])
        if not tolerances or port.numel() != stage.truth.numel() or not stage.truth.is_floating_point():
            return stage
        search = FlipSearch(port, stage.truth, stage.baseline, made, tolerances)
        flipped = {} if search.is_wrong_throughout() else search.run(again)
        return _pair(flipped, again)[0] if flipped else stage


def _pair(forced_picks: dict[Site, ForcedPicks], again: Again) -> tuple[Settled, list[Choice]]:
    chooser = Chooser(forced_picks)
    truth = under(chooser, again, True)
    return Settled(truth, under(Chooser(leader=chooser.made), again, False)), chooser.made
