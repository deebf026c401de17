"""Messages between two processes: a line of JSON, and then the bytes of the tensors that it lists."""

import json
import os
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import ml_dtypes  # noqa: F401  It teaches numpy the names of bf16 and FP8.
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass
class Message:
    kind: str
    body: Any
    tensors: dict[str, Array]


def _end_with_parent(parent: int) -> None:
    """A miscompiled loop may never return to see that the pipe has closed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Link:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    @classmethod
    def to_parent(cls) -> "Link":
        """Takes stdout for itself, so that no library's printing gets among the messages."""
        outgoing = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
        return cls(sys.stdin.buffer, outgoing)

    def send(self, kind: str, body: Any = None, tensors: Mapping[str, Array] | None = None) -> None:
        tensors = tensors or {}
        listed = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in tensors.items()]
        self._outgoing.write(json.dumps({"kind": kind, "body": body, "tensors": listed}).encode() + b"\n")
        for array in tensors.values():
            self._outgoing.write(bytes_of(array).data)
        self._outgoing.flush()

    def receive(self) -> Message:
        line = self._incoming.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        header = json.loads(line)
        tensors = {entry["name"]: self._read(np.dtype(entry["dtype"]), entry["shape"]) for entry in header["tensors"]}
        return Message(header["kind"], header["body"], tensors)

    def ask(self, kind: str, body: Any = None, tensors: Mapping[str, Array] | None = None) -> Message:
        self.send(kind, body, tensors)
        return self.receive()

    def _read(self, dtype: np.dtype[Any], shape: list[int]) -> Array:
        size = dtype.itemsize * int(np.prod(shape))
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return np.frombuffer(data, dtype).reshape(shape)
