"""Between MLIR's dense attributes and arrays."""

import re

import numpy as np

from ..link import Array, bytes_of
from .ir import DType, Type

_LITERAL = re.compile(r"0x[0-9A-Fa-f]+|true|false|-?[0-9][0-9.eE+-]*")
# A resource opens with its alignment.
_ALIGNMENT_BYTES = 4


def _scalar(literal: str, dtype: DType) -> Array:
    if literal.startswith("0x"):
        return np.array(int(literal, 16), f"u{dtype.itemsize}").view(dtype)
    if dtype.kind in "biu":
        return np.array(literal == "true" if dtype.kind == "b" else int(literal), dtype)
    return np.array(float(literal)).astype(dtype)


def _shaped(flat: Array, type: Type) -> Array:
    return np.broadcast_to(flat.reshape(()), type.dims) if flat.size == 1 else flat.reshape(type.dims)


def _from_bytes(data: bytes, type: Type) -> Array:
    if type.element == "i1" and len(data) != type.size:
        bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
        return np.resize(bits, type.size).astype(bool).reshape(type.dims)
    return _shaped(np.frombuffer(data, type.dtype), type)


def parse(attribute: str, type: Type, resources: dict[str, str]) -> Array | None:
    """None where the data is not in the module, or is of a type that numpy lacks."""
    form, _, rest = attribute.partition("<")
    inside = rest[: rest.rfind("> : ")]
    if not type.is_array:
        return None
    if form == "dense_resource":
        blob = resources.get(inside.strip('"'))
        return _from_bytes(bytes.fromhex(blob)[_ALIGNMENT_BYTES:], type) if blob else None
    if form != "dense":
        return None
    if inside.startswith('"0x'):
        return _from_bytes(bytes.fromhex(inside[3:-1]), type)
    part = np.zeros((), type.dtype).real.dtype if type.dtype.kind == "c" else type.dtype
    return _shaped(
        np.array([_scalar(literal, part) for literal in _LITERAL.findall(inside)], part).view(type.dtype), type
    )


def resources_in(text: str) -> dict[str, str]:
    return dict(re.findall(r'"?([^\s"]+)"?: "0x([0-9A-Fa-f]+)"', text.partition("{-#")[2]))


def is_splat(array: Array) -> bool:
    return array.size > 0 and (array.size == 1 or not any(array.strides))


def attribute_of(array: Array) -> str:
    data = array[(0,) * array.ndim + (...,)] if is_splat(array) else array
    if array.dtype == bool:
        inside = str(data.tolist()).lower()
    else:
        inside = f'"0x{bytes_of(data).tobytes().hex()}"' if array.size else ""
    return f"dense<{inside}> : {Type.of(array)}"
