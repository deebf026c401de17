"""How messages cross to and from Rust: as JSON, with each tensor as its place in a list that goes alongside.

A method's annotations say what its message holds, and a reply is built of dataclasses.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .precision import DTYPES

# A port may store a tensor, such as its cache, in a dtype that nothing computes in.
_NAMED_DTYPES = DTYPES | {
    "f8e4m3": torch.float8_e4m3fn,
    "f8e4m3fnuz": torch.float8_e4m3fnuz,
    "f8e5m2": torch.float8_e5m2,
    "f8e5m2fnuz": torch.float8_e5m2fnuz,
}


class Offered(Protocol):
    """A tensor that Rust holds, and copies only when it is read."""

    dtype: str
    shape: list[int]

    def bytes(self) -> Any: ...


def read(offered: Offered) -> Tensor:
    dtype, raw = getattr(torch, offered.dtype), offered.bytes()
    if not len(raw):
        return torch.empty(offered.shape, dtype=dtype)
    return torch.from_numpy(raw).view(dtype).reshape(offered.shape)


def _buffer(tensor: Tensor) -> tuple[str, list[int], Any]:
    # A one-element tensor counts as contiguous whatever its stride.
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), flat.view(torch.uint8).numpy()


_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _fields(owner: Any, values: dict[str, Any], tensors: list[Offered]) -> dict[str, Any]:
    return {name: _decode(_hints(owner)[name], value, tensors) for name, value in values.items()}


def _decode(kind: Any, value: Any, tensors: list[Offered]) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType or origin is typing.Union:
        return None if value is None else _decode(members[0], value, tensors)
    if origin is list:
        return [_decode(members[0], item, tensors) for item in value]
    if origin is tuple:
        return tuple(_decode(member, item, tensors) for member, item in zip(members, value, strict=True))
    if origin is dict:
        return {key: _decode(members[1], item, tensors) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**_fields(kind, value, tensors))
    if kind is Offered:
        return tensors[value]
    if kind is Tensor:
        return read(tensors[value])
    if kind is bytes:
        return tensors[value].bytes().tobytes()
    if kind is torch.dtype:
        return _NAMED_DTYPES[value]
    return value if kind is Any else kind(value)


class Endpoint:
    """An object that Rust calls by method name."""

    def call(self, method: str, message: str, tensors: list[Offered]) -> Any:
        function = getattr(type(self), method)
        reply = function(self, **_fields(function, json.loads(message), tensors))
        return reply if isinstance(reply, Endpoint) else self.encoded(reply)

    @staticmethod
    def encoded(reply: Any) -> tuple[str, list[Any]]:
        buffers = []

        def encode(value: Any) -> Any:
            if isinstance(value, Tensor):
                buffers.append(_buffer(value))
                return len(buffers) - 1
            if isinstance(value, torch.dtype):
                return next(name for name, dtype in _NAMED_DTYPES.items() if dtype == value)
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}

        return json.dumps(reply, default=encode), buffers
