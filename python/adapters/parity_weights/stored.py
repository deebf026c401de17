"""Tensors in safetensors files. The library's numpy reader has neither bf16 nor FP8."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .formats import Array

_NUMPY = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "u2", "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1"}
_NUMPY |= {"U64": "u8", "U32": "u4", "U16": "u2"}
FP8_MANTISSA_BITS = {"F8_E4M3": 3, "F8_E5M2": 2}


def fp8_table(mantissa_bits: int) -> Array:
    codes = np.arange(256)
    exponent, fraction = (codes & 127) >> mantissa_bits, (codes & (1 << mantissa_bits) - 1) / (1 << mantissa_bits)
    bias = (1 << 6 - mantissa_bits) - 1
    size = np.where(exponent == 0, fraction * 2.0 ** (1 - bias), (1 + fraction) * 2.0 ** (exponent - bias))
    return np.where(codes < 128, size, -size).astype(np.float32)


@dataclass(frozen=True)
class Stored:
    dtype: str
    raw: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def is_float(self) -> bool:
        return self.dtype in ("F64", "F32", "F16", "BF16", *FP8_MANTISSA_BITS)

    def __getitem__(self, index: Any) -> "Stored":
        return Stored(self.dtype, self.raw[index])

    def values(self) -> Array:
        if self.dtype == "BF16":
            return (self.raw.astype(np.uint32) << 16).view(np.float32)
        return fp8_table(FP8_MANTISSA_BITS[self.dtype])[self.raw] if self.dtype in FP8_MANTISSA_BITS else self.raw


def read_header(path: Path) -> tuple[dict[str, Any], Array]:
    """And the bytes after it. The parent has already checked it."""
    mapped = np.asarray(np.memmap(path, mode="r"))
    start = 8 + struct.unpack("<Q", mapped[:8].tobytes())[0]
    return json.loads(mapped[8:start].tobytes()), mapped[start:]


def read_stored(paths: list[Path]) -> dict[str, Stored]:
    tensors = {}
    for header, data in map(read_header, paths):
        header.pop("__metadata__", None)
        for name, entry in header.items():
            raw = data[slice(*entry["data_offsets"])].view(_NUMPY.get(entry["dtype"], "u1"))
            tensors[name] = Stored(entry["dtype"], raw.reshape(entry["shape"]))
    return tensors
