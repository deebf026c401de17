"""A call's tensors as the bytes of a safetensors file."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from parity_recorder._arrays import Stored, store

_DTYPES = {"I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


def _widened_bf16(data: bytes) -> Any:
    return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")


def unpack(frame: bytes) -> dict[str, Any]:
    """The arrays are the port's own, to write into if it likes."""
    start = 8 + int.from_bytes(frame[:8], "little")
    header = json.loads(frame[8:start])
    arrays = {}
    for name in json.loads(header["__metadata__"]["parity.order"]):
        begin, end = header[name]["data_offsets"]
        data, dtype = frame[start + begin : start + end], header[name]["dtype"]
        values = _widened_bf16(data) if dtype == "BF16" else np.frombuffer(data, _DTYPES[dtype])
        arrays[name] = values.reshape(header[name]["shape"]).copy()
    return arrays


def pack(tensors: Mapping[str, Any]) -> bytes:
    stored = {}
    for name, value in tensors.items():
        try:
            stored[name] = value if isinstance(value, Stored) else store(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"`{name}`: {error}") from None
    header: dict[str, Any] = {"__metadata__": {"parity.order": json.dumps(list(stored))}}
    offset = 0
    for name, one in stored.items():
        header[name] = {"dtype": one.dtype, "shape": one.shape, "data_offsets": [offset, offset + len(one.data)]}
        offset += len(one.data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *(one.data for one in stored.values())])
