"""Stands where Rust expects a model, a trace or a session, and hands each stage to the worker that has its layer.

The judge still sees every stage in order, so the report is that of one machine.
"""

import json
from pathlib import Path
from typing import Any

from ..stages import PlannedStage
from ..traces.survey import blocks_of
from ..wire import Endpoint, Offered
from .crew import Crew, Member
from .parcels import Assignment, Folder, Message
from .worker import Evidence

CHAINED = ("chained", "chained_truth", "unquantised")


class Recorded(Endpoint):
    """A local model or trace. The workers repeat what it was told."""

    def __init__(self, crew: Crew, local: Any, history: list[Message]) -> None:
        self._crew, self._local, self._history = crew, local, history

    def call(self, method: str, message: str, tensors: list[Offered]) -> Any:
        if method == "session":
            return Spread(self._crew, self._local, self._history, json.loads(message)["passes"])
        reply, sent = self._local.call(method, message, tensors), Message(method, message, tensors).shipped()
        if isinstance(reply, Endpoint):
            return Recorded(self._crew, reply, [*self._history, sent])
        self._history.append(sent)
        return reply


def _groups(stages: list[PlannedStage], units: set[str]) -> list[frozenset[str]]:
    """For each stage, the units that one worker must have: its own, and any that share a stage with them."""

    def unit_of(path: str) -> str | None:
        parts = path.split(".")
        prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return next((prefix for prefix in prefixes if prefix in units), None)

    touched = [frozenset(filter(None, map(unit_of, stage.modules))) for stage in stages]
    joined: dict[str, frozenset[str]] = {}
    for own in dict.fromkeys(touched):
        group = own.union(*(joined.get(unit, ()) for unit in own))
        joined |= dict.fromkeys(group, group)
    groups: list[frozenset[str]] = []
    for own in touched:
        # A layer's cache follows the layer, and answers for no module of its own.
        groups.append(joined[min(own)] if own else groups[-1] if groups else frozenset())
    return groups


class Spread(Endpoint):
    def __init__(self, crew: Crew, trace: Any, history: list[Message], passes: dict[str, Any]) -> None:
        script = trace.script
        traced = {place.module for names in script.names for place in names if place.select == "output"}
        groups = _groups(trace.stages, {*blocks_of(script.oracle), *traced} - {""})
        # Neighbouring layers go to different workers, so that all are busy while the judge goes in order.
        places = {group: at % crew.size for at, group in enumerate(dict.fromkeys(groups))}
        self._owners = [places[group] for group in groups]
        folder = Folder.read(Path(json.loads(history[0].text)["source"]["folder"]))

        # The chained passes go through every layer in turn, so they have a worker to themselves.
        has_chained = any(passes[name] for name in CHAINED) and not passes["on_demand"]
        self._chained = Member(crew, crew.size, Assignment(folder, history, passes, None)) if has_chained else None
        own_passes = passes | dict.fromkeys(CHAINED, False) if has_chained else passes
        self._members: dict[int, Member] = {}
        for owner in sorted(set(self._owners)):
            others = frozenset(unit for group, place in places.items() if place != owner for unit in group)
            self._members[owner] = Member(crew, owner, Assignment(folder, history, own_passes, others))
            self._members[owner].head_for(self._owners.index(owner))
        if self._chained:
            self._chained.head_for(0)
        self._place = -1
        self.evidence: Evidence = {}

    @property
    def member(self) -> Member:
        return self._members[self._owners[self._place]]

    def call(self, method: str, message: str, tensors: list[Offered]) -> Any:
        if method == "advance":
            return self._advance()
        if method == "close":
            for member in filter(None, (*self._members.values(), self._chained)):
                member.close()
        # A worker takes the port's tensors from the trace.
        if method in ("close", "supply"):
            return Endpoint.encoded(None)
        self.member.send("ask", Message(method, message, tensors).shipped())
        return self.member.reply() or SpreadInquiry(self)

    def _advance(self) -> Any:
        if 0 <= self._place < len(self._owners):
            later = range(self._place + 1, len(self._owners))
            following = next((at for at in later if self._owners[at] == self._owners[self._place]), None)
            if following is not None:
                self.member.head_for(following)
        self._place += 1
        if self._place >= len(self._owners):
            return Endpoint.encoded(None)
        text, buffers = self.member.reply()
        arrival = json.loads(text)
        if self._chained and arrival:
            chained_text, chained_buffers = self._chained.reply()
            self._chained.head_for(self._place + 1)
            for name, at in json.loads(chained_text).items():
                if name in CHAINED and at is not None:
                    arrival[name] = len(buffers)
                    buffers.append(chained_buffers[at])
        return json.dumps(arrival), buffers


class SpreadInquiry(Endpoint):
    def __init__(self, session: Spread) -> None:
        self._session = session

    def call(self, method: str, message: str, tensors: list[Offered]) -> Any:
        session = self._session
        session.member.send("inquire", Message(method, message, tensors).shipped(), session.evidence)
        reply, session.evidence = session.member.reply()
        return reply
