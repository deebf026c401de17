"""Holds a trace's bytes, in memory or on disk, until they are written as a safetensors file."""

import io
import json
import math
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ._arrays import Stored

_SCHEMA = "1"
_COPY_BYTES = 4 << 20


@dataclass
class _Entry:
    dtype: str
    shape: tuple[int, ...]
    start: int
    length: int

    def element_bytes(self) -> int:
        return self.length // max(1, math.prod(self.shape))


class Spool:
    def __init__(self, folder: Path | None) -> None:
        self._entries: dict[str, _Entry] = {}
        self._bytes: IO[bytes] = io.BytesIO()
        if folder:
            # The file has no name, so a port that crashes leaves nothing that could be taken for a trace.
            self._bytes = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._bytes.close)

    def add(self, name: str, tensor: Stored) -> None:
        start = self._bytes.seek(0, os.SEEK_END)
        self._bytes.write(tensor.data)
        self._entries[name] = _Entry(tensor.dtype, tensor.shape, start, len(tensor.data))

    def write(self, target: Path) -> Path:
        # Widest first keeps every tensor aligned, so that a reader can use it where it lies.
        entries = dict(sorted(self._entries.items(), key=lambda item: -item[1].element_bytes()))
        draft = target.with_name(f".draft-{os.getpid()}-{target.name}")
        try:
            with draft.open("wb") as file:
                file.write(self._header(entries))
                for entry in entries.values():
                    self._bytes.seek(entry.start)
                    for done in range(0, entry.length, _COPY_BYTES):
                        file.write(self._bytes.read(min(_COPY_BYTES, entry.length - done)))
            return draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _header(self, entries: dict[str, _Entry]) -> bytes:
        metadata = {"parity.schema": _SCHEMA, "parity.order": json.dumps(list(self._entries))}
        header: dict[str, Any] = {"__metadata__": metadata}
        offset = 0
        for name, entry in entries.items():
            header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [offset, offset + entry.length]}
            offset += entry.length
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded
