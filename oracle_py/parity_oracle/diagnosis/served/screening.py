"""Tries a hypothesis on one answer first. Most make that far worse, and so need no pass over all answers."""

from dataclasses import replace

from torch import Tensor

from ...engine.change import Change
from ...protocol.limits import CauseLimits
from .. import edits
from ..hypothesis import Fit, Hypothesis
from ..search import Search
from .context import ServedContext

# The true cause takes no answer this many times as far from the server.
WORSE = 1.5


class ScreenedSearch(Search):
    def __init__(self, context: ServedContext, limits: CauseLimits) -> None:
        super().__init__(context, context.own_metric, limits)
        self._script = context.script

    def _first_error(self, tensor: Tensor) -> float:
        return float(self.metric.between(self.metric.port, tensor)[: len(self._script.transcripts[0].rows)].norm())

    def _settled(self, idea: Hypothesis | Fit, under: Change, unchanged: Tensor) -> Hypothesis | None:
        first_only = under.together_with(Change(patches=[edits.attribute(self._script, "kept", 1)]))

        def error(change: Change) -> float:
            return self._first_error(self.run(first_only.together_with(change)))

        if isinstance(idea, Hypothesis):
            return idea if error(idea.change) <= WORSE * self._first_error(unchanged) else None
        errors = {start: error(idea.change(start)) for start in idea.starts}
        nearer = sorted(
            (start for start in errors if errors[start] < self._first_error(unchanged)), key=errors.__getitem__
        )
        return super()._settled(replace(idea, starts=nearer[:1]), under, unchanged)
