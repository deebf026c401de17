"""One worker: the ordinary oracle. Of other workers' layers it computes only shapes, and reads no weight."""

import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from ...engine.precision import ShapeOnly
from ...protocol import messages
from ...protocol.errors import MissingError
from ...protocol.tensors import read
from ...protocol.wire import Encoded, Endpoint, encode
from ..inquiry import Questions
from ..session import Arrival, Lockstep
from ..trace import Trace
from .payloads import Assignment

# What earlier stages have shown of faults below the floor, by the dtype of the session that saw it.
Evidence = dict[str, dict[str, object]]
# The fields of that memory that are about one layer, and stay with its worker.
OF_ONE_LAYER = ("probes", "branches")


class Worker:
    def __init__(self, root: Endpoint, threads: int) -> None:
        self._root = root
        self._versions = root.handle(messages.Start(threads))
        self._session: Lockstep | None = None
        self._inquiry: Questions | None = None

    def versions(self) -> object:
        return self._versions

    def open(self, assignment: Assignment) -> None:
        self.close()
        if lacking := [target for target in assignment.folder.links.values() if not Path(target).exists()]:
            raise MissingError(
                f"the Ray node {socket.gethostname()} has no {lacking[0]}. "
                "Put the checkpoint where every node reads it under the same path."
            )
        self._assignment, self._copy = assignment, tempfile.TemporaryDirectory()
        assignment.folder.write(Path(self._copy.name))
        loading, *later = assignment.history
        assert isinstance(loading, messages.LoadModel)
        endpoint = self._root
        for message in (messages.LoadModel(replace(loading.source, folder=self._copy.name)), *later):
            reply = endpoint.handle(message)
            endpoint = reply if isinstance(reply, Endpoint) else endpoint
        assert isinstance(endpoint, Trace)
        self._trace = endpoint
        self._start(frozenset({""}) if assignment.others is None else assignment.others)

    def _start(self, shape_only: frozenset[str]) -> None:
        self.close()
        self._shape_only, self._place = shape_only, -1
        self._last: Arrival | None = None
        self._session = self._trace.session(self._assignment.passes, ShapeOnly(shape_only, torch.nan))

    def _advance(self) -> Arrival | None:
        assert self._session
        given = self._trace.script.held(self._last.stage.step, self._last.stage.name) if self._last else None
        if self._last and given and torch.Size(given.shape).numel() == self._last.truth.numel():
            self._session.supply(read(given).reshape(self._last.truth.shape))
        self._last, self._place = self._session.advance(), self._place + 1
        return self._last

    def reach(self, place: int) -> Encoded:
        """The reply to `Advance` at that stage of the plan."""
        while self._place < place and self._advance():
            pass
        arrival = self._last
        is_poisoned = arrival and bool(arrival.truth.isnan().any() or arrival.baseline.isnan().any())
        if is_poisoned and self._shape_only and self._assignment.others is not None:
            # Something untraced comes from another worker's layer, as a shared cache does.
            self._start(frozenset())
            return self.reach(place)
        return encode(arrival)

    def ask(self, message: messages.Message) -> Encoded | None:
        """Of the session, at the stage last reached. None stands for an inquiry that it has opened."""
        assert self._session
        reply = self._session.handle(message)
        if not isinstance(reply, Questions):
            return encode(reply)
        self._inquiry = reply
        return None

    def inquire(self, message: messages.Message, evidence: Evidence) -> tuple[Encoded, Evidence]:
        """Evidence is pooled over all layers, in order, so it goes from each worker to the next."""
        assert self._inquiry
        key, memory = str(self._inquiry.session.dtype), self._inquiry.memory
        vars(memory).update(evidence.get(key, {}))
        reply = encode(self._inquiry.handle(message))
        return reply, evidence | {key: {name: held for name, held in vars(memory).items() if name not in OF_ONE_LAYER}}

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = self._inquiry = None
