"""One copy of the weights serves passes in every precision: each is converted as it is read."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import products
from .routing import chooser

DTYPES = {"f64": torch.float64, "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}

# Converted weights are kept up to this many bytes, which spares small models the work.
KEPT_BYTES = 1 << 28


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    # Whether transformers' own casts to f32 (in norms, softmax and rotary tables) give f64.
    throughout: bool = False
    # Whether to read the checkpoint's weights even where the port's own lie over them.
    original_weights: bool = False


class _Active(threading.local):
    precision: Precision | None = None


active = _Active()


def truth_for(dtype: torch.dtype) -> Precision:
    return Precision(torch.float64, throughout=True) if dtype == torch.float32 else Precision(torch.float32)


_REPLACEMENTS = products.REPLACEMENTS | chooser.REPLACEMENTS


class _Arithmetic(TorchFunctionMode):
    """Sees every call to torch within a pass."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if active.precision and active.precision.throughout:
            if func is Tensor.float:
                func = Tensor.double
            args = tuple(torch.float64 if arg is torch.float32 else arg for arg in args)
            if kwargs.get("dtype") is torch.float32:
                kwargs = {**kwargs, "dtype": torch.float64}
        return _REPLACEMENTS.get(func, func)(*args, **kwargs)


@contextmanager
def computing_in(precision: Precision) -> Iterator[None]:
    outer, active.precision = active.precision, precision
    try:
        with torch.no_grad(), nullcontext() if outer else _Arithmetic():
            yield
    finally:
        active.precision = outer


def current() -> Precision:
    assert active.precision, "the model runs only inside `computing_in`"
    return active.precision


@contextmanager
def all_in_f64() -> Iterator[None]:
    """For code that also makes tensors of the default dtype: a processor, a table of frequencies."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with computing_in(Precision(torch.float64, throughout=True)):
            yield
    finally:
        torch.set_default_dtype(default)


def keeping_f32_casts() -> Any:
    return computing_in(replace(current(), throughout=False))


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) in (tuple, list):
        return type(value)(cast_floats(item, dtype) for item in value)
    if isinstance(value, dict):
        return type(value)(**{key: cast_floats(item, dtype) for key, item in value.items()})
    return value


def is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers)


class Weights:
    """Makes a model's parameters and buffers follow the active precision."""

    def __init__(self, model: nn.Module) -> None:
        # By the id of the checkpoint's tensor.
        self.overlay: dict[int, Tensor] = {}
        self._converted: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self._bytes = 0
        for module in model.modules():
            vars(module)["_parameters"] = _Parameters(module._parameters, self)
            vars(module)["_buffers"] = Buffers(module)
            self._slice_if_large(module)

    def source(self, stored: Tensor) -> Tensor:
        return stored if current().original_weights else self.overlay.get(id(stored), stored)

    def read(self, stored: Tensor) -> Tensor:
        source, dtype = self.source(stored), current().dtype
        if source.dtype == dtype or not source.is_floating_point():
            return source
        if (id(source), dtype) in self._converted:
            return self._converted[id(source), dtype][1]
        converted = source.to(dtype)
        if self._bytes + converted.nbytes <= KEPT_BYTES:
            # Holding the source keeps its id from being reused.
            self._converted[id(source), dtype] = (source, converted)
            self._bytes += converted.nbytes
        return converted

    def _slice_if_large(self, module: nn.Module) -> None:
        stored = dict.get(module._parameters, "weight")
        if stored is None:
            return

        def embed(input: Tensor) -> Tensor:
            return nn.functional.embedding(input, self.source(stored)).to(current().dtype)

        def project(input: Tensor) -> Tensor:
            return products.linear(input, self.source(stored), getattr(module, "bias", None))

        if type(module) is nn.Embedding and module.max_norm is None:
            vars(module)["forward"] = embed
        elif type(module) is nn.Linear and stored.numel() > products.SLICE_ELEMENTS:
            vars(module)["forward"] = project


class _Parameters(dict[str, Any]):
    def __init__(self, stored: dict[str, Any], weights: Weights) -> None:
        super().__init__(stored)
        self._weights = weights

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        return stored if stored is None or active.precision is None else self._weights.read(stored)

    def items(self) -> Any:
        """A forward pass walks the parameters only to learn their dtype. NaN would expose any other use."""
        if active.precision is None:
            return super().items()
        nan = torch.full((), torch.nan, dtype=active.precision.dtype)
        return [(name, None if value is None else nan.expand(value.shape)) for name, value in super().items()]


class Buffers(dict[str, Any]):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._buffers)
        self._computed = module._non_persistent_buffers_set
        # Frequencies as they are when never rounded to f32.
        self.exact: dict[str, Tensor] = {}
        if is_rotary(module) and hasattr(module, "config"):
            self._recompute(module)

    def _recompute(self, module: Any) -> None:
        try:
            with all_in_f64():
                rebuilt = type(module)(module.config)._buffers
        except TypeError:
            return
        for name, exact in rebuilt.items():
            held = self.get(name)
            if held is not None and held.shape == exact.shape and torch.allclose(held.double(), exact.double()):
                self.exact[name] = exact

    def __setitem__(self, name: str, value: Any) -> None:
        self.exact.pop(name, None)
        super().__setitem__(name, value)

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        if stored is None or active.precision is None or not stored.is_floating_point():
            return stored
        if active.precision.dtype == torch.float64:
            return self.exact.get(name, stored).double()
        # Loading in a 16-bit dtype leaves a computed f32 buffer as it is.
        keeps_f32 = name in self._computed and stored.dtype == torch.float32
        return stored if keeps_f32 else stored.to(active.precision.dtype)
