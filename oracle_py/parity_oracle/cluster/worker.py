"""One worker: the ordinary oracle, with other workers' layers hollow, so that it never reads their weights."""

import json
import socket
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..errors import MissingError
from ..precision import Hollow
from ..session import Passes
from ..wire import Endpoint, read
from .parcels import Assignment, Message

# What earlier stages have shown of faults below the floor, by the dtype of the session that saw it.
Evidence = dict[str, Any]
# The fields of that memory that are about one layer, and stay with its worker.
OF_ONE_LAYER = ("probes", "branches")


class Worker:
    def __init__(self, root: Any, threads: int) -> None:
        self._root = root
        self._versions: dict[str, str] = root.start(threads)
        self._session: Any = None
        self._inquiry: Any = None

    def versions(self) -> dict[str, str]:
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
        fields = json.loads(loading.text)
        fields["source"]["folder"] = self._copy.name
        self._trace = self._root
        for message in (replace(loading, text=json.dumps(fields)), *later):
            reply = self._trace.call(message.method, message.text, message.tensors)
            self._trace = reply if isinstance(reply, Endpoint) else self._trace
        self._start(frozenset({""}) if assignment.others is None else assignment.others)

    def _start(self, hollow: frozenset[str]) -> None:
        self.close()
        self._hollow, self._place, self._last = hollow, -1, None
        self._session = self._trace.session(Passes(**self._assignment.passes, hollow=Hollow(hollow, torch.nan)))

    def _advance(self) -> Any:
        given = self._last and self._trace.script.dumped.tensors.get(self._last.stage.name)
        if given and torch.Size(given.shape).numel() == self._last.truth.numel():
            self._session.supply(read(given).reshape(self._last.truth.shape))
        self._last, self._place = self._session.advance(), self._place + 1
        return self._last

    def reach(self, place: int) -> Any:
        """The reply to `advance` at that stage of the plan."""
        while self._place < place and self._advance():
            pass
        arrival = self._last
        is_poisoned = arrival and bool(arrival.truth.isnan().any() or arrival.baseline.isnan().any())
        if is_poisoned and self._hollow and self._assignment.others is not None:
            # Something untraced comes from another worker's layer, as a shared cache does.
            self._start(frozenset())
            return self.reach(place)
        return Endpoint.encoded(arrival)

    def ask(self, message: Message) -> Any:
        """Of the session, at the stage last reached. None stands for an inquiry that it has opened."""
        reply = self._session.call(message.method, message.text, message.tensors)
        if not isinstance(reply, Endpoint):
            return reply
        self._inquiry = reply
        return None

    def inquire(self, message: Message, evidence: Evidence) -> tuple[Any, Evidence]:
        """Evidence is pooled over all layers, in order, so it goes from each worker to the next."""
        key, memory = str(self._inquiry._session.dtype), self._inquiry._memory
        vars(memory).update(evidence.get(key, {}))
        reply = self._inquiry.call(message.method, message.text, message.tensors)
        return reply, evidence | {key: {name: held for name, held in vars(memory).items() if name not in OF_ONE_LAYER}}

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = self._inquiry = None
