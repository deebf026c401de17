"""One copy of the weights serves passes in every precision: each is converted as it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.base import Backend
from ..backends.deferred import SLICE_ELEMENTS, Deferred, converted
from .precision import WRITE_THROUGH, active, all_in_f64, computing_plainly, current, defaulting_to, is_rotary
from .reuse import KEPT_PRODUCTS
from .rounding import HALVES

# Small converted weights are kept up to this many bytes, which spares small models the work.
KEPT_BYTES = 1 << 27


class Weights:
    """Makes a model's parameters and buffers follow the active precision."""

    def __init__(self, backend: Backend) -> None:
        # By the id of the checkpoint's tensor.
        self.overlay: dict[int, Tensor] = {}
        self._backend = backend
        self._loaded_dtypes: dict[torch.dtype, dict[str, torch.dtype]] = {}
        self._converted: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self._bytes = 0

    def follow(self, path: str, module: nn.Module) -> None:
        prefix = f"{path}." if path else ""
        vars(module)["_parameters"] = _Parameters(module._parameters, self, prefix)
        vars(module)["_buffers"] = Buffers(module, self, prefix)

    def dtype_in(self, dtype: torch.dtype, name: str, otherwise: torch.dtype | None = None) -> torch.dtype:
        """A tensor's dtype in a model of `dtype`: a 16-bit one keeps some in f32, such as a router's bias."""
        if dtype.itemsize > 2:
            return dtype
        if dtype not in self._loaded_dtypes:
            with computing_plainly(), defaulting_to(dtype):
                self._loaded_dtypes[dtype] = self._backend.dtypes_when_loaded(dtype)
        loaded = self._loaded_dtypes[dtype].get(name, otherwise or dtype)
        return torch.float32 if loaded.is_floating_point and loaded.itemsize > 2 else dtype

    def source(self, stored: Tensor) -> Tensor:
        return stored if current().original_weights else self.overlay.get(id(stored), stored)

    def read(self, stored: Tensor, name: str = "") -> Tensor:
        source, dtype = self.source(stored), self.dtype_in(current().dtype, name)
        if (half := current().weights) and source.is_floating_point():
            return source.to(HALVES[half]).to(dtype)
        return KEPT_PRODUCTS.mark(self._in_dtype(source, dtype), source)

    def _write_into(self, source: Tensor, write: Callable[[Tensor], object]) -> None:
        """A model may change a weight once and for all, as RWKV scales some down when it first runs."""
        source.data = source.data.to(torch.promote_types(source.dtype, torch.float32))
        write(source.detach())
        self._converted.clear()
        self._bytes = 0

    def _converting(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        weight = converted(source, dtype) if source.numel() > SLICE_ELEMENTS else source.to(dtype)
        vars(weight)[WRITE_THROUGH] = lambda write: self._write_into(source, write)
        return weight

    def _in_dtype(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        if source.dtype == dtype or not source.is_floating_point():
            return source
        if (id(source), dtype) in self._converted:
            return self._converted[id(source), dtype][1]
        weight = self._converting(source, dtype)
        if not isinstance(weight, Deferred) and self._bytes + weight.nbytes <= KEPT_BYTES:
            # Holding the source keeps its id from being reused.
            self._converted[id(source), dtype] = (source, weight)
            self._bytes += weight.nbytes
        return weight


class _Parameters(dict[str, Any]):
    def __init__(self, stored: dict[str, Any], weights: Weights, prefix: str) -> None:
        super().__init__(stored)
        self._weights, self._prefix = weights, prefix

    def __getitem__(self, name: str) -> Any:
        stored = super().__getitem__(name)
        return stored if stored is None or active.precision is None else self._weights.read(stored, self._prefix + name)

    def items(self) -> Any:
        """A forward pass walks the parameters only to learn their dtype. NaN would expose any other use."""
        if active.precision is None:
            return super().items()

        def stand_in(name: str, stored: Tensor) -> Tensor:
            dtype = self._weights.dtype_in(current().dtype, self._prefix + name)
            return torch.full((), torch.nan, dtype=dtype).expand(stored.shape)

        return [(name, None if stored is None else stand_in(name, stored)) for name, stored in super().items()]


class Buffers(dict[str, Any]):
    def __init__(self, module: nn.Module, weights: Weights, prefix: str) -> None:
        super().__init__(module._buffers)
        self._weights, self._prefix = weights, prefix
        self._computed = module._non_persistent_buffers_set
        # Frequencies as they are when never rounded to f32.
        self.exact: dict[str, Tensor] = {}
        # What a model has cast a buffer to as it ran. That holds for its own precision alone.
        self._casts: dict[tuple[str, torch.dtype], torch.dtype] = {}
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
        held = self[name] if active.precision and name in self else None
        if held is not None and value is not None and torch.equal(held.to(value.dtype), value):
            self._casts[name, current().dtype] = value.dtype
        else:
            self.exact.pop(name, None)
            super().__setitem__(name, value)

    def __getitem__(self, name: str) -> Any:
        held = self._as_loaded(name)
        cast = active.precision and self._casts.get((name, active.precision.dtype))
        return held.to(cast) if cast and held is not None else held

    def _as_loaded(self, name: str) -> Any:
        stored, precision = super().__getitem__(name), active.precision
        if stored is None or precision is None or not stored.is_floating_point():
            return stored
        if precision.dtype == torch.float64:
            return self.exact.get(name, stored).double()
        if name not in self._computed:
            return stored.to(self._weights.dtype_in(precision.dtype, self._prefix + name))
        # A constant that the library rounds to the port's dtype is that model's constant, in the truth too.
        dtype = self._weights.dtype_in(precision.port or precision.dtype, self._prefix + name, stored.dtype)
        return stored.to(dtype).to(precision.dtype if precision.port else dtype)
