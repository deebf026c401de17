"""How messages cross to and from Rust: as JSON, with each tensor as its place in a list that goes alongside."""

import functools
import operator
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import served  # noqa: F401  Its messages must be known before `_ANY_MESSAGE` is made.
from .messages import Message
from .request import File
from .tensors import HeldTensor, read

_DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    # A port may store a tensor, such as its cache, in a dtype that nothing computes in.
    "f8e4m3": torch.float8_e4m3fn,
    "f8e4m3fnuz": torch.float8_e4m3fnuz,
    "f8e5m2": torch.float8_e5m2,
    "f8e5m2fnuz": torch.float8_e5m2fnuz,
}
_ANY_MESSAGE = functools.reduce(operator.or_, Message.__subclasses__())

# A tensor's dtype, shape and bytes.
Buffer = tuple[str, list[int], NDArray[np.uint8]]


class Encoded(NamedTuple):
    text: str
    buffers: list[Buffer]


def _buffer(tensor: Tensor) -> Buffer:
    # A one-element tensor counts as contiguous whatever its stride.
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), flat.view(torch.uint8).numpy()


def encode(reply: object) -> Encoded:
    buffers = []

    def plain(value: object) -> object:
        if isinstance(value, Tensor):
            buffers.append(_buffer(value))
            return len(buffers) - 1
        if isinstance(value, torch.dtype):
            return next(name for name, dtype in _DTYPES.items() if dtype == value)
        raise TypeError(f"{type(value).__name__} cannot be sent")

    return Encoded(msgspec.json.encode(reply, enc_hook=plain).decode(), buffers)


def decode(text: str, tensors: list[HeldTensor]) -> Message:
    def typed(kind: type, value: Any) -> object:
        if kind is torch.dtype:
            return _DTYPES[value]
        held = tensors[value]
        return read(held) if kind is Tensor else File(held.bytes()) if kind is File else held

    message: Message = msgspec.json.decode(text, type=_ANY_MESSAGE, dec_hook=typed)
    return message


class Endpoint(ABC):
    @abstractmethod
    def handle(self, message: Message) -> object:
        """The reply: plain data with tensors in it, or another endpoint."""

    def unexpected(self, message: Message) -> TypeError:
        return TypeError(f"{type(self).__name__} takes no {type(message).__name__}")


class Gateway:
    """What Rust holds of an endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def call(self, text: str, tensors: list[HeldTensor]) -> "Gateway | Encoded":
        reply = self._endpoint.handle(decode(text, tensors))
        if isinstance(reply, Endpoint):
            return Gateway(reply)
        return reply if isinstance(reply, Encoded) else encode(reply)
