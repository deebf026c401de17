"""The precision that a pass computes in, and what that makes of its calls to torch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from . import differentiable, products
from .rounding import with_rounded_input, with_rounded_sums
from .routing import chooser


@dataclass(frozen=True)
class ShapeOnly:
    """Modules whose values nobody needs. Their costly calls give `fill` in the right shape, and read no weight."""

    modules: frozenset[str]
    fill: float


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    # Whether a model's own casts to f32 (in norms, softmax and rotary tables) give f64.
    throughout: bool = False
    # Whether to read the checkpoint's weights even where the port's own lie over them.
    original_weights: bool = False
    # In a truth, the dtype of the port that it is the truth for.
    port: torch.dtype | None = None
    # Whether attention and products may run in quicker kernels, which round otherwise than eager.
    fused: bool = False
    shape_only: ShapeOnly | None = None
    # Set while a shape-only module runs.
    fill: float | None = None
    # What products round their activations, weights and running sums to, by `rounding.py`'s names.
    inputs: str | None = None
    weights: str | None = None
    sums: str | None = None
    # Whether a backward pass is to follow.
    is_differentiable: bool = False


class _Active(threading.local):
    precision: Precision | None = None


active = _Active()


def truth_for(dtype: torch.dtype) -> Precision:
    if dtype == torch.float32:
        return Precision(torch.float64, throughout=True, port=dtype, fused=True)
    return Precision(torch.float32, port=dtype, fused=True)


_REPLACEMENTS = products.REPLACEMENTS | chooser.REPLACEMENTS
_FUSED_REPLACEMENTS = _REPLACEMENTS | products.IN_ANY_ORDER
_DIFFERENTIABLE_REPLACEMENTS = _REPLACEMENTS | differentiable.REPLACEMENTS


_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
# What a model fills with results, such as a recurrent state. With no dtype given they would be f32.
_BLANKS = {torch.zeros, torch.ones, torch.empty, torch.full, torch.eye}


def _in_f64(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def wider(value: Any) -> Any:
        return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value

    function = Tensor.double if function is Tensor.float else function
    # A fill such as the least f64 does not fit the default dtype.
    if function is torch.full and isinstance(args[-1], float) and kwargs.get("dtype") is None:
        kwargs = kwargs | {"dtype": torch.float64}
    result = function(*map(wider, args), **{name: wider(value) for name, value in kwargs.items()})
    return result.double() if function in _BLANKS and result.dtype == torch.float32 else result


_IN_PLACE = {Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.clamp_, Tensor.copy_}
# The attribute by which a converted weight has a write into it repeated on what it was converted from.
WRITE_THROUGH = "_parity_write_through"


class _Arithmetic(TorchFunctionMode):
    """Sees every call to torch within a pass."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        precision, kwargs = active.precision, kwargs or {}
        if precision is None:
            return func(*args, **kwargs)
        if func in _IN_PLACE and (write_through := vars(args[0]).get(WRITE_THROUGH)):
            written = func(*args, **kwargs)
            write_through(lambda source: func(source, *args[1:], **kwargs))
            return written
        if precision.fill is not None and (shape := products.shape_if_costly(func, args)):
            return products.filled(shape, precision.fill, (*args, *kwargs.values()))
        if precision.inputs:
            args = with_rounded_input(func, args, precision.inputs)
        if precision.sums and not kwargs and (total := with_rounded_sums(func, args, precision.sums)) is not None:
            return total
        replacements = _FUSED_REPLACEMENTS if precision.fused else _REPLACEMENTS
        function = (_DIFFERENTIABLE_REPLACEMENTS if precision.is_differentiable else replacements).get(func, func)
        return _in_f64(function, args, kwargs) if precision.throughout else function(*args, **kwargs)


@contextmanager
def computing_in(precision: Precision) -> Iterator[None]:
    outer, active.precision = active.precision, precision
    try:
        with torch.set_grad_enabled(precision.is_differentiable), nullcontext() if outer else _Arithmetic():
            yield
    finally:
        active.precision = outer


@contextmanager
def computing_plainly() -> Iterator[None]:
    """For parity's own work in the middle of a pass."""
    outer, active.precision = active.precision, None
    try:
        yield
    finally:
        active.precision = outer


def current() -> Precision:
    assert active.precision, "the model runs only inside `computing_in`"
    return active.precision


@contextmanager
def defaulting_to(dtype: torch.dtype) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def all_in_f64() -> Iterator[None]:
    """For code that also makes tensors of the default dtype: a processor, a table of frequencies."""
    with defaulting_to(torch.float64), computing_in(Precision(torch.float64, throughout=True)):
        yield


def keeping_f32_casts() -> Any:
    return computing_in(replace(current(), throughout=False))


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers)
