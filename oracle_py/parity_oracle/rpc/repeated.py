"""One of a hunt's many traces. Its survey costs more than judging it, and is that of any trace of its form."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from ..evidence.alignment.planning import Surveyed
from ..protocol import messages
from ..protocol.wire import Endpoint
from .trace import Trace


@dataclass
class Survey:
    found: Surveyed
    # What it left on the script, and on the trace's endpoint.
    streams: dict[Any, Any]
    learnt: dict[str, Any]


def _form(trace: Trace) -> Hashable:
    """All but the sizes and values."""
    script = trace.script
    tensors = tuple((name, held.dtype, len(held.shape)) for name, held in script.dumped.tensors.items())
    return tensors, tuple((call.length > 1, call.past > 0) for call in script.calls)


class RepeatedTrace(Endpoint):
    def __init__(self, trace: Trace, known: dict[Hashable, Survey]) -> None:
        self._trace, self._known = trace, known

    def handle(self, message: messages.Message) -> object:
        if not isinstance(message, messages.Survey):
            return self._trace.handle(message)
        trace, form = self._trace, _form(self._trace)
        if form not in self._known:
            before = dict(vars(trace))
            found = trace.survey()
            learnt = {name: value for name, value in vars(trace).items() if value is not before.get(name)}
            found = replace(found, plan=replace(found.plan, row_labels=None))
            self._known[form] = Survey(found, trace.script.streams, learnt)
        survey = self._known[form]
        trace.script.streams = survey.streams
        vars(trace).update(survey.learnt)
        return survey.found
