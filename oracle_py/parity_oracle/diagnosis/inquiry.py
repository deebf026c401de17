"""The search for a failing stage's cause. The contract, which is Rust's, judges the finalists."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from ..engine.replay import is_refuted_earlier, offered, replay
from ..evidence.shares import NoiseMetric, OutputMetric
from ..protocol.limits import Limits
from .conclusion import Candidate, Cause, Ending, Verdicts, in_common
from .context import Source, StageContext
from .end_to_end import blocks_among, spans_blocks_in_16_bits, suspect_blocks
from .findings import Described, Finding
from .hypotheses.modules import gains
from .hypothesis import Fit, Hypothesis
from .places.findings import Place, place_of
from .search import Clock, Search, Trial
from .sources import IN_ONE_BLOCK, KNOWN, LOOKALIKES, is_in_the_model, sources_for

# The search answers this often, so that progress shows and an interrupt is felt.
SECONDS_PER_ANSWER = 0.25
# Late hypotheses seldom hold, so after this many a search with nothing to confirm has only this part of its time.
MANY_TRIES, PATIENCE = 600, 0.05
LONGER = "--diagnosis-seconds gives it longer."
# Finalists are all within this factor of the nearest, and a few more to show as evidence.
NEAR = 1.5
MOST_FINALISTS = 16
SHOWN = 4
FACTORS = ("attention-scale", "setting")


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
    # What raised an exception, and what it said.
    failures: list[str] = field(default_factory=list)
    equivalents: list[str] = field(default_factory=list)
    place: Place | None = None


class Inquiry:
    """`again` is the baseline as `context` has replayed it. Only a breach below the floor has `findings`."""

    def __init__(self, context: StageContext, again: Tensor, limits: Limits, findings: list[Finding]) -> None:
        self.context, self._limits, self._findings = context, limits, findings
        self._truth, baseline = (offered(context.session.offers[side]) for side in ("truth", "baseline"))
        self._is_end_to_end = spans_blocks_in_16_bits(context.session, blocks_among(context.session, context.span))
        kind = OutputMetric if findings and self._is_end_to_end else NoiseMetric
        self._metric = context.metric(limits.noise, kind)
        drift = kind(again, self._truth, baseline, context.session.offers["baseline"].dtype, limits.noise)
        # If an unchanged replay differs, a changed one proves nothing.
        self._is_faithful = drift.distance(baseline) <= limits.replay_drift * self._metric.distance(baseline)
        self._search: Search | None = None
        self._steps: Iterator[str] = iter(())
        self._clock = Clock()
        self._suspects: list[Trial] = []
        self._finalists: list[Trial] = []
        self._evaluated: dict[int, Candidate] = {}
        self._notes: list[str] = []
        self._ending = Ending.EXHAUSTED
        # The finalists under which the port is within the limits, of a floor that is too high to judge by.
        self.too_noisy: list[int] = []

    def _sources(self) -> list[Source]:
        def likeliest_blocks(context: StageContext) -> Iterator[Hypothesis | Fit]:
            for block in suspect_blocks(context, self._limits):
                for source in IN_ONE_BLOCK:
                    yield from source(context.narrowed_to(block))

        context, sources = self.context, sources_for(self.context)
        # Below the floor no trial is decisive, so a whole search is kept for a number fitted within one block.
        if self._findings and (context.is_wide or not self._findings[0].hypothesis.is_odd):
            sources = LOOKALIKES
        if context.is_wide and is_in_the_model(context) and not self._metric.is_exact:
            return [*sources[: len(KNOWN)], likeliest_blocks, *sources[len(KNOWN) :]]
        return sources

    def _start(self) -> Search:
        search = Search(self.context, self._metric, self._limits.causes)
        self._suspects = [search.admit(finding.hypothesis, finding.faults) for finding in self._findings]
        is_open = is_in_the_model(self.context) and not self._findings
        if is_open:
            search.open_places(self._limits.noise)
        self._steps = search.steps(self._sources(), KNOWN if is_open else [])
        return search

    def _why_stop(self, search: Search, seconds: float) -> str | None:
        if self._clock.seconds() >= seconds:
            return f"stopped after {seconds:g} s"
        if search.tried < MANY_TRIES or search.is_fitting_places or self._clock.seconds() < seconds * PATIENCE:
            return None
        may_hold = any(
            search.is_honest(trial.distance / 2) and 2 * trial.distance < search.error for trial in search.trials
        )
        awaits_rivals = (may_hold or self._suspects) and not search.has_tried_the_lists
        return None if awaits_rivals else f"gave up after {search.tried} hypotheses"

    def search(self, seconds: float) -> Searched:
        if not self._is_faithful:
            self._notes.append(
                "No cause was looked for: the reference gives another result when it runs the stage again."
            )
            return Searched(0)
        search = self._search = self._search or self._start()
        until = time.monotonic() + SECONDS_PER_ANSWER
        for name in self._steps:
            if stopped := self._why_stop(search, seconds):
                self._notes.append(f"The search for a cause {stopped}. {LONGER}")
                self._ending = Ending.OUT_OF_TIME_FOR_PAIRS if search.has_tried_the_lists else Ending.OUT_OF_TIME
                break
            if time.monotonic() > until:
                return Searched(search.tried, name)
        else:
            self._ending = Ending.DECIDED if search.is_decided(search.trials) else Ending.EXHAUSTED
        if search.has_lost_a_source and self._ending is not Ending.DECIDED:
            self._ending = Ending.EXCEPTION
        self._finalists = [*self._suspects, *(one for one in _finalists(search) if one not in self._suspects)]
        described = [Described(trial.hypothesis.name, trial.hypothesis.detail) for trial in self._finalists]
        return Searched(search.tried, None, described)

    def evaluate(self, index: int) -> tuple[Tensor, Tensor] | None:
        """The truth and the baseline under a finalist."""
        trial, session = self._finalists[index], self.context.session

        def again(is_truth: bool) -> Tensor:
            return replay(session, trial.hypothesis.change, is_truth=is_truth)

        try:
            settled = session.routing.settle_changed(self.context.port, again) if session.routing.open else None
            truth, baseline = (settled.truth, settled.baseline) if settled else (again(True), again(False))
        except Exception as error:  # An edited model can raise anything, and the other finalists still count.
            assert self._search
            self._search.note_failure(f'"{trial.hypothesis.detail}"', error)
            if self._search.is_honest(trial.distance / 2):
                self._ending = Ending.EXCEPTION
            return None
        self._evaluated[index] = Candidate(trial.hypothesis, truth, trial.faults)
        return truth, baseline

    def conclude(self, passing: list[int]) -> Conclusion:
        verdicts = Verdicts(
            self._metric,
            self._truth,
            self._limits,
            is_end_to_end=self._is_end_to_end,
            is_in_the_model=is_in_the_model(self.context),
            suspects=[one for index, one in self._evaluated.items() if index < len(self._suspects)],
            tried=list(self._evaluated.values()),
        )
        candidates = [self._evaluated[index] for index in passing]
        if self._search and self._search.places and self._search.places.may_be_one_flip:
            self._notes.append("One row alone is wrong. It may have gone to other experts, for any cause.")
            candidates, self.too_noisy = [], []
        holding = verdicts.holding(
            [one for one in candidates if not is_refuted_earlier(self.context.session, one.hypothesis.change)]
        )
        indexes = [index for index in passing if any(self._evaluated[index] is held for held in holding)]
        cause, search = verdicts.cause(holding, self._ending), self._search
        if not search:
            return Conclusion(cause, indexes, self._notes)
        if titles := list(search.failures):
            count = "1 hypothesis" if len(titles) == 1 else f"{len(titles)} hypotheses"
            self._notes.append(f"{count} could not be run: {'; '.join(titles[:2])}{'; ...' * (len(titles) > 2)}")
        failures = [f"{title}: {said}" for title, said in search.failures.items()]
        edited, equivalents = None, []
        if cause and cause.confirmed:
            first = holding[0].hypothesis
            edited = list(dict.fromkeys([*first.change.modules, *(first.change.patched or ())]))
            equivalents = verdicts.equivalents(holding) + self._gains_like(holding[0], verdicts, search)
        place = place_of(search.places, self.context, edited) if search.places else None
        if place and not cause and (fitting := verdicts.holding([self._evaluated[index] for index in self.too_noisy])):
            fits = in_common([candidate.hypothesis.detail for candidate in fitting])
            place.sentence = f"it fits that {fits}, but rounding is then too large to confirm this"
        return Conclusion(cause, indexes, self._notes, failures, equivalents, place)

    def _gains_like(self, cause: Candidate, verdicts: Verdicts, search: Search) -> list[str]:
        """A setting that is a factor ends the search before a module's gain is tried, which may be the real slip."""
        hypothesis = cause.hypothesis
        if (
            not hypothesis.fit
            or hypothesis.name not in FACTORS
            or self._ending is not Ending.DECIDED
            or self.context.is_wide
        ):
            return []
        found = (Candidate(one, search.run(one.change)) for one in search.equivalents(gains))
        return [one.hypothesis.detail for one in found if verdicts.is_same(cause, one)]


def _finalists(search: Search) -> list[Trial]:
    """Those that may hold stay in the order that they were tried, which puts the best wording first."""
    by_words: dict[str, Trial] = {}
    for trial in search.rivals():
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
