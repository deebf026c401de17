"""Tries hypotheses on a stage, the likeliest first, each by one cheap run."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from ..engine.change import Change
from ..engine.replay import offered, replay
from ..engine.routing.chooser import Chooser, choosing
from ..engine.watcher import Entry
from ..evidence.shares import NoiseMetric
from ..protocol.limits import CauseLimits, NoiseModel
from .context import Source, StageContext
from .fitting import fitted
from .hypothesis import Fit, Hypothesis
from .places.search import PlaceSearch
from .places.trials import Ideas
from .sample import Sample, run_on, sample_of

# A hypothesis that leaves this part of the error, and no more than an honest port's, ends the search.
DECISIVE = 0.2
# A second fault is looked for on top of this many first ones, if each leaves less than this part of the error.
FIRST_FAULTS = 3
PROMISING = 0.9
# An edit has had no effect if it moves the error by less than this part.
NO_EFFECT = 0.02
# An edit that moves it by less than this is the same function. Its other rounding could still excuse a router's flip.
IDLE = 1e-5
# A rule has many ways to fit by chance, so it must leave this many squared floors less than any listed edit.
RULES_LEAD = 0.1


@dataclass(eq=False)
class Trial:
    hypothesis: Hypothesis
    # From the port, in floors.
    distance: float
    faults: int = 1


class Clock:
    """Counts the lesser of the time that has passed and the time spent computing, so that a busy machine is no loss."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def seconds(self) -> float:
        return min(time.monotonic() - self._wall, time.process_time() - self._cpu)


def both(first: Hypothesis, second: Hypothesis) -> Hypothesis:
    name = "+".join(sorted({first.name, second.name}))
    detail = f"there are two faults. First, {first.detail}. Second, {second.detail}"
    change, rank = first.change.together_with(second.change), max(first.rank, second.rank)
    return Hypothesis(name, detail, change, rank, first.fit or second.fit, first.is_odd or second.is_odd)


class Search:
    def __init__(self, context: StageContext, metric: NoiseMetric, limits: CauseLimits) -> None:
        self.context, self.metric, self._limits = context, metric, limits
        self._honest_floors = limits.honest_f32 if metric.is_f32 else limits.honest_half
        self.tried = 0
        self.trials: list[Trial] = []
        # Each hypothesis that raised an exception, with what it said.
        self.failures: dict[str, str] = {}
        # Whether a whole source raised one, so that its hypotheses are unknown.
        self.has_lost_a_source = False
        # Whether every single fault on the lists has been tried.
        self.has_tried_the_lists = False
        self.places: PlaceSearch | None = None
        self.is_fitting_places = False
        self._sample: Sample | None = None
        self._truth = offered(context.session.offers["truth"])
        self._entry: Entry | None = None
        self.unchanged = self.run(Change())
        self.error = metric.distance(self.unchanged)
        self._take_short_cut()

    def _take_short_cut(self) -> None:
        self._entry = self.context.watcher.entry()
        try:
            gap = self.metric.floors(self.metric.between(self.run(Change()), self.unchanged)) if self._entry else 0.0
        except Exception:  # The long way gives the same answers.
            gap = torch.inf
        if not gap <= (2 if self.metric.is_f32 else 0.01):
            self._entry = None

    def run(self, change: Change) -> Tensor:
        """In f32, which is the truth of a 16-bit port and is faster than that of an f32 one."""
        dtype = torch.float32 if self._truth.dtype == torch.float64 else None
        return replay(self.context.session, change, is_truth=dtype is None, dtype=dtype, entry=self._entry)

    def _distance(self, change: Change, error: float) -> float:
        """A replay keeps the routers' near-ties as they were, which hides an edit that only tips those."""
        distance = self.metric.distance(self.run(change))
        if self.context.session.routing.open and math.isclose(distance, error, rel_tol=NO_EFFECT):
            with choosing(Chooser()):
                return min(distance, self.metric.distance(self.run(change)))
        return distance

    def is_honest(self, distance: float) -> bool:
        return distance == 0 if self.metric.is_exact else distance <= self._honest_floors

    def is_decided(self, trials: list[Trial]) -> bool:
        """Many edits give the same few integers, so there no fit is decisive."""
        if self.metric.is_exact:
            return False
        near = [trial for trial in trials if self.is_honest(trial.distance) and not trial.hypothesis.is_odd]
        return any(trial.distance <= DECISIVE * self.error for trial in near)

    def _in_the_ports_order(self, picks: Tensor) -> Tensor:
        """A top-k promises no order."""
        if picks.numel() != self.context.port.numel():
            return picks
        port = self.context.port.reshape(picks.shape).to(picks.dtype)
        return torch.where((port.sort(-1).values == picks.sort(-1).values).all(-1, keepdim=True), port, picks)

    def _settled(self, idea: Hypothesis | Fit, under: Change, unchanged: Tensor) -> Hypothesis | None:
        if isinstance(idea, Hypothesis):
            is_of_picks = self.metric.is_exact and self.context.tap.module in self.context.routers
            return replace(idea, change=replace(idea.change, output=self._in_the_ports_order)) if is_of_picks else idea
        if self.metric.is_exact:
            return None
        return fitted(idea, self.metric, lambda change: self.run(under.together_with(change)), unchanged)

    def _guarded(self, title: str, work: Callable[[], None]) -> bool:
        """Whether it ran."""
        try:
            work()
        except Exception as error:  # An edited model can raise anything, and the other hypotheses still count.
            self.note_failure(title, error)
            return False
        return True

    def note_failure(self, title: str, error: Exception) -> None:
        reason = str(error).partition("\n")[0][:120]
        self.failures[title] = f"{type(error).__name__}: {reason}"

    def _screen(self, under: Change) -> Callable[[Hypothesis | Fit], bool]:
        """Tells an idea that does the first tokens of a long prompt no good. The others get a run on all."""
        sample = self._sample

        def run(change: Change) -> Tensor:
            whole = under.together_with(change)
            if not sample or whole.output or not sample.entry.feels_all_of(whole):
                raise LookupError
            return run_on(sample, self.context, whole)

        unchanged = cache(lambda: run(Change()))

        def is_hopeless(idea: Hypothesis | Fit) -> bool:
            if not sample:
                return False
            try:
                found = idea if isinstance(idea, Hypothesis) else fitted(idea, sample.metric, run, unchanged())
                least = (1 - NO_EFFECT) * sample.metric.distance(unchanged())
                return found is None or sample.metric.distance(run(found.change)) > least
            except Exception:  # The idea is made for the whole prompt, and gets it.
                return False

        return is_hopeless

    def _try(self, ideas: Ideas, under: Change, unchanged: Tensor, trials: list[Trial]) -> Iterator[str]:
        """Adds those that bring the port nearer to `trials`. Yields each one's name before it runs."""
        error = self.metric.distance(unchanged)

        is_hopeless = self._screen(under)

        def attempt(idea: Hypothesis | Fit) -> None:
            if is_hopeless(idea):
                return
            hypothesis = self._settled(idea, under, unchanged)
            distance = self._distance(under.together_with(hypothesis.change), error) if hypothesis else error
            if hypothesis and distance < error * (1 - IDLE * bool(self.context.session.routing.open)):
                trials.append(Trial(hypothesis, distance))

        for idea in ideas:
            yield idea.name
            self.tried += 1
            title = idea.detail if isinstance(idea, Hypothesis) else idea.sentence("another")
            self._guarded(f'"{title}"', partial(attempt, idea))

    def _sweep(self, sources: list[Source], under: Change, trials: list[Trial]) -> Iterator[str]:
        unchanged = self.run(under)
        for source in sources:
            if self.is_decided(trials):
                return
            ideas: Ideas = []
            if not self._guarded(f"the hypotheses of `{source.__name__}`", partial(self._gather, source, ideas)):
                self.has_lost_a_source = True
            yield from self._try(ideas, under, unchanged, trials)

    def _is_placed(self) -> bool:
        return any(self.is_honest(one.distance) and one.distance <= DECISIVE * self.error for one in self.trials)

    def _fit_places(self, rounds: Callable[[], Iterator[Ideas]]) -> Iterator[str]:
        """An edit of some rows or channels becomes a trial only if it may hold."""
        self.is_fitting_places = True
        try:
            for ideas in rounds() if not self._is_placed() else ():
                trials: list[Trial] = []
                yield "a fit of its place"
                yield from self._try(ideas, Change(), self.unchanged, trials)
                most = max(2 * self._honest_floors, 2 * DECISIVE * self.error * bool(self.context.routers))
                self.trials += [trial for trial in trials if trial.distance <= most]
                if self._is_placed():
                    break
        except Exception as error:  # A model may not allow a backward pass, and the hypotheses still count.
            self.note_failure("the fit of the error's place", error)
        self.is_fitting_places = False

    def open_places(self, noise: NoiseModel) -> None:
        def distance(change: Change) -> float:
            return self.metric.distance(self.run(change))

        def open_() -> None:
            places = self.places = PlaceSearch(self.context, self.metric, self._limits, self._entry, distance)
            if self._entry:
                is_wrong = places.extent.by_row > 2 * self._honest_floors
                sample = sample_of(self.context, self._entry, is_wrong, noise, self._honest_floors)
                places.sample = self._sample = sample

        if not self.metric.is_exact and self._truth.ndim > 1:
            self._guarded("the fit of the error's place", open_)

    def rivals(self) -> list[Trial]:
        listed = min((one.distance for one in self.trials if not one.hypothesis.site), default=math.inf)
        lead = RULES_LEAD * self._honest_floors**2
        return [one for one in self.trials if not one.hypothesis.site or one.distance**2 < listed**2 - lead]

    def equivalents(self, source: Source) -> list[Hypothesis]:
        """The edits of one more source that fit, once the search has been decided without them."""
        trials: list[Trial] = []
        for _ in self._sweep([source], Change(), trials):
            pass
        return [trial.hypothesis for trial in trials if self.is_honest(trial.distance)]

    def _gather(self, source: Source, ideas: list[Hypothesis | Fit]) -> None:
        ideas.extend(source(self.context))

    def _refitted(self, hypothesis: Hypothesis, other: Hypothesis) -> Hypothesis:
        if hypothesis.fit is None:
            return hypothesis
        return self._settled(hypothesis.fit, other.change, self.run(other.change)) or hypothesis

    def _pair_up(self, first: Hypothesis, second: Hypothesis) -> None:
        # Each number was fitted with some of the other fault's error in the way.
        for _ in range(3 if first.fit and second.fit else 1):
            first = self._refitted(first, second)
            second = self._refitted(second, first)
        pair = both(first, second)
        distance = self.metric.distance(self.run(pair.change))
        # Any two edits do a little better than one, so only a pair that may hold is evidence.
        if self.is_honest(distance / 2):
            self.trials.append(Trial(pair, distance, faults=2))

    def admit(self, hypothesis: Hypothesis, faults: int) -> Trial:
        """Makes a trial of a hypothesis that other evidence speaks for."""
        self.trials.append(Trial(hypothesis, self.metric.distance(self.run(hypothesis.change)), faults))
        return self.trials[-1]

    def steps(self, sources: list[Source], likeliest: list[Source]) -> Iterator[str]:
        """A second fault is looked for among `likeliest`, and on top of the best first one among all."""
        yield from self._sweep(sources[: len(likeliest)], Change(), self.trials)
        if self.places:
            yield from self._fit_places(self.places.first_look)
        yield from self._sweep(sources[len(likeliest) :], Change(), self.trials)
        honest = [trial for trial in self.trials if self.is_honest(trial.distance)]
        if self.metric.is_exact or not likeliest or any(not trial.hypothesis.site for trial in honest):
            return
        self.has_tried_the_lists = True
        if self.places:
            yield from self._fit_places(self.places.fits)
        if not any(self.is_honest(trial.distance) for trial in self.trials):
            yield from self._pairs(sources, likeliest)

    def _pairs(self, sources: list[Source], likeliest: list[Source]) -> Iterator[str]:
        promising = [one for one in self.trials if one.distance < PROMISING * self.error and not one.hypothesis.site]
        # A loose fit can mimic part of another fault, so an edit with no number gets the benefit of the doubt.
        promising.sort(key=lambda trial: (trial.distance * (1.1 if trial.hypothesis.fit else 1), trial.hypothesis.rank))
        firsts = [trial for at, trial in enumerate(promising) if not _repeats(trial, promising[:at])]
        for at, first in enumerate(firsts[: 1 if self.context.is_wide else FIRST_FAULTS]):
            seconds: list[Trial] = []
            yield from self._sweep(
                sources if at == 0 and not self.context.is_wide else likeliest, first.hypothesis.change, seconds
            )
            seconds.sort(key=lambda trial: (float(f"{trial.distance:.2g}"), trial.hypothesis.rank))
            for second in seconds[:FIRST_FAULTS]:
                self._guarded("a pair of faults", partial(self._pair_up, first.hypothesis, second.hypothesis))
            if any(self.is_honest(trial.distance) for trial in self.trials):
                return


def _repeats(trial: Trial, earlier: list[Trial]) -> bool:
    """Whether an earlier one is likely the same function in other words."""
    return any(abs(other.distance - trial.distance) < 1e-3 * trial.distance for other in earlier)
