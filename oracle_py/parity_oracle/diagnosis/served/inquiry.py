"""The search for the cause of a server's breach. Each trial is a run of the whole model, so it spends few."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import wraps

from torch import Tensor

from ...engine.change import Change
from ...protocol.limits import Limits
from ...scripts.served.queries import Queries
from ..conclusion import Candidate
from ..context import Source, StageContext
from ..end_to_end import SUSPECT_BLOCKS, suspect_faults
from ..findings import Finding
from ..hypotheses import attention, layers
from ..hypotheses.modules import GAINS, gain_fit
from ..hypothesis import Fit, Hypothesis
from ..inquiry import Conclusion, Inquiry
from ..search import DECISIVE, Search
from ..sources import GENERATED, IN_ONE_BLOCK, KNOWN
from . import hypotheses
from .context import ServedContext
from .screening import ScreenedSearch

# A cause that leaves less than this part of the error has shown how little noise the server has.
SHARP = 0.5


@dataclass
class Setting:
    """What the search knows of the case, beyond its stage."""

    maker: Queries
    # The hypotheses that other evidence speaks for.
    first: list[Hypothesis]
    # The truth and the baseline under a change.
    both_sides: Callable[[Change], tuple[Tensor, Tensor]]
    least_noise: float
    # Whether other requests have passed, and whether this case differs from those only in how its prompts are given.
    has_model_passed: bool
    is_of_prompts: bool


class ServedInquiry(Inquiry):
    def __init__(self, context: ServedContext, limits: Limits, findings: list[Finding], setting: Setting) -> None:
        context.watch()
        super().__init__(context, context.session.offers["baseline"].tensor, limits, findings)
        self._served, self._setting, self._is_end_to_end = context, setting, True
        self._blocks: list[str] = []

    def _of_the_request(self, _: StageContext) -> Iterator[Hypothesis]:
        yield from self._setting.first
        yield from hypotheses.pixels(self._served)
        yield from hypotheses.prompts(self._served, self._setting.maker)

    def _of_the_whole_model(self, _: StageContext) -> Iterator[Fit]:
        yield from hypotheses.thetas(self._served)
        yield hypotheses.temperature(self._served)

    def _of_serving(self, _: StageContext) -> Iterator[Hypothesis]:
        for source in (hypotheses.decode_positions, hypotheses.windows, hypotheses.around_the_model):
            yield from source(self._served)

    def _of_single_layers(self, context: StageContext) -> Iterator[Hypothesis | Fit]:
        faults = suspect_faults(context, self._served.blocks, self._limits)
        for fault in faults[: self._limits.end_to_end.exact_runs]:
            if fault.activation:
                yield layers.other_activation(context, [fault.path], fault.activation)
            else:
                yield gain_fit(context, [fault.path], list(GAINS))
        self._blocks = list(dict.fromkeys(fault.block for fault in faults))[:SUSPECT_BLOCKS]
        for block in self._blocks[:1] if self._served.is_dear else self._blocks:
            for source in [attention.attention_scale] if self._served.is_dear else IN_ONE_BLOCK:
                yield from source(context.narrowed_to(block))

    def _holds(self, leaving: float) -> bool:
        """Whether some trial leaves an honest error, which is no more than this part of the whole."""
        assert self._search
        nearest = min((trial.distance for trial in self._search.trials), default=math.inf)
        return self._search.is_honest(nearest) and nearest <= leaving * self._search.error

    def _unless(self, leaving: float, source: Source, block: int | None = None) -> Source:
        """With `block`, it edits only that one of the suspects."""

        @wraps(source)
        def if_needed(context: StageContext) -> Iterable[Hypothesis | Fit]:
            if self._holds(leaving) or (block is not None and block >= len(self._blocks)):
                return ()
            return source(context if block is None else context.narrowed_to(self._blocks[block]))

        return if_needed

    def _sources(self) -> list[Source]:
        """Rare faults are not tried beside a cause that leaves next to nothing, or in a dear model one that holds."""
        is_dear, setting = self._served.is_dear, self._setting
        if setting.has_model_passed and setting.is_of_prompts:
            return [self._of_the_request]
        usual: list[Source] = [self._of_the_request, self._of_the_whole_model, self._of_serving, self._of_single_layers]
        usual += [self._unless(DECISIVE, source) for source in KNOWN] if is_dear else KNOWN
        if setting.has_model_passed and not self._served.script.transcripts[0].media:
            return usual
        leaving, in_blocks = 1.0 if is_dear else DECISIVE, [*(IN_ONE_BLOCK if is_dear else ()), *GENERATED]
        rare = [self._unless(leaving, source) for source in GENERATED]
        return [*usual, *rare, *(self._unless(leaving, one, at) for at in range(SUSPECT_BLOCKS) for one in in_blocks)]

    def _start(self) -> Search:
        """A second fault is looked for only where the first case has failed outright."""
        context, causes = self._served, self._limits.causes
        is_screened = context.is_dear and len(context.script.transcripts) > 1
        search = ScreenedSearch(context, causes) if is_screened else Search(context, self._metric, causes)
        self._suspects = [search.admit(finding.hypothesis, finding.faults) for finding in self._findings]
        self._steps = search.steps(self._sources(), [] if self._findings or self._setting.has_model_passed else KNOWN)
        return search

    def evaluate(self, index: int) -> tuple[Tensor, Tensor]:
        trial = self._finalists[index]
        truth, baseline = self._setting.both_sides(trial.hypothesis.change)
        self._evaluated[index] = Candidate(trial.hypothesis, truth, trial.faults)
        return truth, baseline

    def conclude(self, passing: list[int]) -> Conclusion:
        """A server may be far more exact than the floor that its fault has made it be judged by."""
        metric = self._served.own_metric
        nearest = min((metric.distance(self._evaluated[index].truth) for index in passing), default=1.0)
        if nearest < SHARP * min(1.0, metric.distance(self._served.truth)):
            metric.narrow_to(max(nearest, self._setting.least_noise))
        return super().conclude(passing)
