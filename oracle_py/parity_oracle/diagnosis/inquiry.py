"""The search for a failing stage's cause. The contract, which is Rust's, judges the finalists."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from .conclusion import Candidate, Cause, Verdicts
from .replay import is_refuted_earlier, offered, replay
from .scene import Scene
from .search import Clock, Search, Trial
from .shares import Gauge
from .sources import KNOWN, is_in_the_model, sources_for

# The search answers this often, so that progress shows and an interrupt is felt.
SECONDS_PER_ANSWER = 0.25
# Late hypotheses seldom hold, so after this many the search has only this part of its time.
MANY_TRIES, PATIENCE = 600, 0.05
LONGER = "--diagnosis-seconds gives it longer."
# Finalists are all within this factor of the nearest, and a few more to show as evidence.
NEAR = 1.5
MOST_FINALISTS = 16
SHOWN = 4


@dataclass
class Described:
    name: str
    detail: str


@dataclass
class Searched:
    tried: int
    trying: str | None = None
    finalists: list[Described] = field(default_factory=list)


@dataclass
class Conclusion:
    cause: Cause | None
    holding: list[int]
    notes: list[str]


class Inquiry:
    def __init__(self, scene: Scene) -> None:
        self.scene, offers = scene, scene.session.offers
        self._truth, baseline = offered(offers["truth"]), offered(offers["baseline"])
        self._gauge = Gauge(scene.port, self._truth, baseline, offers["baseline"].dtype)
        again = scene.watch()
        drift = Gauge(again, self._truth, baseline, offers["baseline"].dtype).distance(baseline)
        # If an unchanged replay differs, a changed one proves nothing.
        self._is_faithful = drift <= 0.01 * self._gauge.distance(baseline)
        self._search: Search | None = None
        self._steps: Iterator[str] = iter(())
        self._clock = Clock()
        self._finalists: list[Trial] = []
        self._evaluated: dict[int, Candidate] = {}
        self._notes: list[str] = []

    def search(self, seconds: float) -> Searched:
        if not self._is_faithful:
            self._notes.append(
                "No cause was looked for: the reference gives another result when it runs the stage again."
            )
            return Searched(0)
        if self._search is None:
            self._search = Search(self.scene, self._gauge)
            self._steps = self._search.steps(sources_for(self.scene), KNOWN if is_in_the_model(self.scene) else [])
        until = time.monotonic() + SECONDS_PER_ANSWER
        for name in self._steps:
            if self._clock.seconds() >= seconds:
                self._notes.append(f"The search for a cause stopped after {seconds:g} s. {LONGER}")
                break
            if self._search.tried >= MANY_TRIES and self._clock.seconds() >= seconds * PATIENCE:
                self._notes.append(f"The search for a cause gave up after {self._search.tried} hypotheses. {LONGER}")
                break
            if time.monotonic() > until:
                return Searched(self._search.tried, name)
        self._finalists = _finalists(self._search)
        described = [Described(trial.hypothesis.name, trial.hypothesis.detail) for trial in self._finalists]
        return Searched(self._search.tried, None, described)

    def evaluate(self, index: int) -> tuple[Tensor, Tensor] | None:
        """The truth and the baseline under a finalist."""
        trial, session = self._finalists[index], self.scene.session

        def again(is_truth: bool) -> Tensor:
            return replay(session, trial.hypothesis.change, is_truth=is_truth)

        try:
            settled = session.routing.settle_changed(self.scene.port, again) if session.routing.open else None
            truth, baseline = (settled.truth, settled.baseline) if settled else (again(True), again(False))
        except Exception as error:  # An edited model can raise anything, and the other finalists still count.
            assert self._search
            self._search.failures.append(f'"{trial.hypothesis.detail}" ({type(error).__name__})')
            return None
        self._evaluated[index] = Candidate(trial.hypothesis, truth, trial.faults)
        return truth, baseline

    def conclude(self, passing: list[int]) -> Conclusion:
        verdicts = Verdicts(self._gauge, self._truth)
        candidates = [self._evaluated[index] for index in passing]
        holding = verdicts.holding(
            [one for one in candidates if not is_refuted_earlier(self.scene.session, one.hypothesis.change)]
        )
        indexes = [index for index in passing if any(self._evaluated[index] is held for held in holding)]
        failures = list(dict.fromkeys(self._search.failures)) if self._search else []
        if failures:
            count = "1 hypothesis" if len(failures) == 1 else f"{len(failures)} hypotheses"
            self._notes.append(f"{count} could not be run: {'; '.join(failures[:2])}{'; ...' * (len(failures) > 2)}")
        return Conclusion(verdicts.cause(holding), indexes, self._notes)


def _finalists(search: Search) -> list[Trial]:
    """Those that may hold stay in the order that they were tried, which puts the best wording first."""
    by_words: dict[str, Trial] = {}
    for trial in search.trials:
        words = trial.hypothesis.detail
        by_words[words] = min(by_words.get(words, trial), trial, key=lambda twin: twin.distance)
    trials = list(by_words.values())
    nearest = min((trial.distance for trial in trials), default=0)
    near = [trial for trial in trials if trial.distance <= NEAR * nearest or search.is_honest(trial.distance)]
    if len(near) > MOST_FINALISTS:
        limit = sorted(trial.distance for trial in near)[MOST_FINALISTS - 1]
        near = [trial for trial in near if trial.distance <= limit * (1 + 1e-3)][: 2 * MOST_FINALISTS]
    if not search.is_honest(nearest / 2):
        return sorted(trials, key=lambda trial: trial.distance)[:SHOWN]
    others = sorted((trial for trial in trials if trial not in near), key=lambda trial: trial.distance)
    return [*near, *others[: max(0, SHOWN - len(near))]]
