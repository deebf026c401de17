"""Matrix products that torch lacks, or is slow at, in some precision.

A product of two 16-bit values is exact in f32, and a 16-bit kernel adds in f32 and rounds once. So
widening the operands and narrowing the result moves no rounding point.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..backends.deferred import SLICE_ELEMENTS, Deferred
from ..protocol.errors import MissingError
from .reuse import KEPT_PRODUCTS

Function = Callable[..., Any]

MANY_ROWS = 32
# From this many multiply-adds on, a product repays oneDNN's making a kernel for its shape.
LARGE_PRODUCT = 1 << 23

_device = torch.device("cpu")


def use_device(name: str) -> None:
    """Where every product is computed from now on. TF32 would keep only ten bits of an f32 operand."""
    global _device
    if name == "cuda" and not torch.cuda.is_available():
        raise MissingError(
            f"--oracle-device cuda: torch {torch.__version__} finds no CUDA device. "
            "Install a build of torch with CUDA and a driver for it, or leave the flag out."
        )
    _device = torch.device(name)
    if _device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def on_device(function: Function) -> Function:
    """Only products go to the device, so that it holds one slice of one weight and no model has to know."""
    if _device.type == "cpu":
        return function

    def moved(value: Any) -> Any:
        return value.to(_device) if isinstance(value, Tensor) else value

    def call(*args: Any, **kwargs: Any) -> Tensor:
        return function(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()}).cpu()

    return call


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        # The capability heeds ATEN_CPU_CAPABILITY, which is how a newer CPU is held to AVX2.
        return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return dtype != torch.float16


def working_dtype(operand: Tensor) -> torch.dtype:
    return operand.dtype if _device.type != "cpu" or _cpu_multiplies(operand.dtype) else torch.float32


def _quickest_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch gives f32 to MKL, which leaves half of an AMD CPU's vector unused."""
    is_large = weight.ndim == 2 and input.numel() * len(weight) >= LARGE_PRODUCT and input.numel() > input.shape[-1]
    if is_large and input.dtype == torch.float32 and input.is_cpu and torch.backends.mkldnn.is_available():
        # A weight with gaps between its rows would get a kernel that is hundreds of times slower.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(input, dense, bias, "none", [], "")
    return functional.linear(input, weight, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, in_any_order: bool = False) -> Tensor:
    """In the input's dtype, whatever the weight is stored in. `in_any_order` lets f32 sums differ from eager's."""
    dtype, rows = input.dtype, input.shape[:-1].numel()
    is_ready = weight.dtype == dtype and not isinstance(weight, Deferred)
    # One row is bound by reading the weight, and torch has a good kernel for it.
    working = dtype if rows == 1 and is_ready and weight.is_contiguous() else working_dtype(input)
    multiply = on_device(_quickest_linear if in_any_order or working != dtype else functional.linear)
    if is_ready and working == dtype:
        return multiply(input, weight, bias)
    wide_input = input.to(working)

    def product(part: Tensor, addend: Tensor | None) -> Tensor:
        wide_addend = None if addend is None else addend.to(working)
        return multiply(wide_input, part.to(dtype).to(working), wide_addend).to(dtype)

    elements = SLICE_ELEMENTS * (8 if rows >= MANY_ROWS else 1)
    if weight.ndim != 2 or weight.numel() <= elements:
        return product(weight.whole() if isinstance(weight, Deferred) else weight, bias)
    output = input.new_empty(*input.shape[:-1], len(weight))
    step = max(1, elements // weight.shape[1])
    for start in range(0, len(weight), step):
        span = slice(start, start + step)
        output[..., span] = product(weight[span], None if bias is None else bias[span])
    return output


def grouped(input: Tensor, weight: Any, offs: Tensor) -> Tensor:
    """Each expert's rows times its own `[inputs, outputs]` matrix. `offs` is where each expert's rows end."""
    output = input.new_zeros(len(input), weight.shape[-1])
    start = 0
    for expert, end in enumerate(offs.tolist()):
        if end > start:
            output[start:end] = linear(input[start:end], weight[expert].T)
        start = end
    return output


def _widened(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        dtypes = {operand.dtype for operand in operands}
        if dtypes == {torch.float32, torch.float64}:
            # A truth in f64 meets a table that the model made in the default dtype.
            dtype = working = torch.float64
        # A sum over three operands rounds between its two products.
        elif len(dtypes) == 1 and "out" not in kwargs and (function is not torch.einsum or len(operands) <= 2):
            dtype, working = operands[0].dtype, working_dtype(operands[0])
        else:
            return function(*args, **kwargs)

        def widen(value: Any) -> Any:
            return value.to(working) if isinstance(value, Tensor) else value

        named = {name: widen(value) for name, value in kwargs.items()}
        return on_device(function)(*map(widen, args), **named).to(dtype)

    return call


def shape_if_costly(function: Function, args: tuple[Any, ...]) -> tuple[int, ...] | None:
    """Of the result, for the calls in which a block spends its time. None for any other."""
    if function in (functional.gelu, functional.silu, functional.layer_norm) and args:
        return tuple(args[0].shape)
    if function is functional.linear and len(args) >= 2:
        return (*args[0].shape[:-1], *args[1].shape[:-1])
    if function in (torch._grouped_mm, torch.bmm) and len(args) >= 2:
        return (*args[0].shape[:-1], args[1].shape[-1])
    if function is torch.addmm and len(args) == 3:
        return (len(args[1]), args[2].shape[1])
    return None


def filled(shape: tuple[int, ...], fill: float, operands: tuple[Any, ...]) -> Tensor:
    """It is made from an element of each activation, so that whoever follows the data sees it flow."""
    activations = [one for one in operands if isinstance(one, Tensor) and not isinstance(one, Deferred | nn.Parameter)]
    corners = [one[(slice(1),) * one.ndim].sum() for one in activations]
    return sum(corners, torch.zeros(())).to(operands[0].dtype).fill_(fill).expand(shape).clone()


_PRODUCTS: list[Function] = [
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "addmm", "baddbmm")),
    # Not the transposed ones, which torch adds up in 16 bits.
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    Tensor.__matmul__,
    torch.einsum,
]

# What runs in place of each of torch's functions.
REPLACEMENTS: dict[Function, Function] = {
    **{function: _widened(function) for function in _PRODUCTS},
    functional.linear: KEPT_PRODUCTS.around(linear),
    torch._grouped_mm: lambda input, weight, offs, **_: grouped(input, weight, offs),
}
IN_ANY_ORDER: dict[Function, Function] = {
    functional.linear: KEPT_PRODUCTS.around(functools.partial(linear, in_any_order=True))
}
