"""Stands where Rust expects a model, a trace or a session, and hands each stage to the worker that has its layer.

The judge still sees every stage in order, so the report is that of one machine.
"""

import json
from dataclasses import replace
from pathlib import Path

from ...protocol import messages
from ...protocol.stages import PlannedStage
from ...protocol.wire import Encoded, Endpoint
from ..trace import Trace
from .payloads import Assignment, Folder, shipped
from .ray_pool import RayPool, WorkerHandle
from .worker import Evidence, Worker

CHAINED = ("chained", "chained_truth", "unquantised")


class Recorded(Endpoint):
    """A local model or trace. The workers repeat what it was told."""

    def __init__(self, pool: RayPool, local: Endpoint, history: list[messages.Message]) -> None:
        self._pool, self._local, self._history = pool, local, history

    def handle(self, message: messages.Message) -> object:
        if isinstance(message, messages.OpenTrace) and isinstance(self._local, Trace):
            return Spread(self._pool, self._local, self._history, message.passes)
        reply = self._local.handle(message)
        if isinstance(reply, Endpoint):
            return Recorded(self._pool, reply, [*self._history, shipped(message)])
        self._history.append(shipped(message))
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
    def __init__(self, pool: RayPool, trace: Trace, history: list[messages.Message], passes: messages.Passes) -> None:
        script = trace.script
        traced = {place.module for names in script.names for place in names if place.select == "output"}
        groups = _groups(trace.stages, {*script.oracle.blocks, *traced} - {""})
        # Neighbouring layers go to different workers, so that all are busy while the judge goes in order.
        places = {group: at % pool.size for at, group in enumerate(dict.fromkeys(groups))}
        self._owners = [places[group] for group in groups]
        assert isinstance(history[0], messages.LoadModel)
        folder = Folder.read(Path(history[0].source.folder))

        # The chained passes go through every layer in turn, so they have a worker to themselves.
        has_chained = (passes.chained or passes.chained_truth or passes.unquantised) and not passes.on_demand
        self._chained = (
            WorkerHandle(pool, pool.size, Assignment(folder, history, passes, None)) if has_chained else None
        )
        own_passes = replace(passes, chained=False, chained_truth=False, unquantised=False) if has_chained else passes
        self._members: dict[int, WorkerHandle] = {}
        for owner in sorted(set(self._owners)):
            others = frozenset(unit for group, place in places.items() if place != owner for unit in group)
            self._members[owner] = WorkerHandle(pool, owner, Assignment(folder, history, own_passes, others))
            self._members[owner].head_for(self._owners.index(owner))
        if self._chained:
            self._chained.head_for(0)
        self._place = -1
        self.evidence: Evidence = {}

    @property
    def member(self) -> WorkerHandle:
        return self._members[self._owners[self._place]]

    def handle(self, message: messages.Message) -> object:
        match message:
            case messages.Advance():
                return self._advance()
            case messages.Close():
                for member in filter(None, (*self._members.values(), self._chained)):
                    member.close()
                return None
            case messages.Supply():
                # A worker takes the port's tensors from the trace.
                return None
        self.member.send(Worker.ask, shipped(message))
        return self.member.reply() or SpreadInquiry(self)

    def _advance(self) -> Encoded | None:
        if 0 <= self._place < len(self._owners):
            later = range(self._place + 1, len(self._owners))
            following = next((at for at in later if self._owners[at] == self._owners[self._place]), None)
            if following is not None:
                self.member.head_for(following)
        self._place += 1
        if self._place >= len(self._owners):
            return None
        text, buffers = self.member.reply()
        arrival = json.loads(text)
        if self._chained and arrival:
            chained_text, chained_buffers = self._chained.reply()
            self._chained.head_for(self._place + 1)
            for name, at in json.loads(chained_text).items():
                if name in CHAINED and at is not None:
                    arrival[name] = len(buffers)
                    buffers.append(chained_buffers[at])
        return Encoded(json.dumps(arrival), buffers)


class SpreadInquiry(Endpoint):
    def __init__(self, session: Spread) -> None:
        self._session = session

    def handle(self, message: messages.Message) -> object:
        session = self._session
        session.member.send(Worker.inquire, message, session.evidence)
        reply, session.evidence = session.member.reply()
        return reply
