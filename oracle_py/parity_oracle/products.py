"""Matrix products that torch lacks, or is slow at, in some precision.

A product of two 16-bit values is exact in f32, and a 16-bit kernel adds in f32 and rounds once. So
widening the operands and narrowing the result moves no rounding point.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]

# A larger matrix is converted a slice at a time. For a few rows, the slice should stay in cache.
SLICE_ELEMENTS = 1 << 19
MANY_ROWS = 32


@functools.cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        # The capability heeds ATEN_CPU_CAPABILITY, which is how a newer CPU is held to AVX2.
        return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return dtype != torch.float16


def _working_dtype(operand: Tensor) -> torch.dtype:
    return operand.dtype if not operand.is_cpu or _cpu_multiplies(operand.dtype) else torch.float32


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the input's dtype, whatever the weight is stored in."""
    dtype, rows = input.dtype, input.shape[:-1].numel()
    # One row is bound by reading the weight, and torch has a good kernel for it.
    working = dtype if rows == 1 and weight.dtype == dtype and weight.is_contiguous() else _working_dtype(input)
    if weight.dtype == dtype == working:
        return functional.linear(input, weight, bias)
    wide_input = input.to(working)

    def product(part: Tensor, addend: Tensor | None) -> Tensor:
        wide_addend = None if addend is None else addend.to(working)
        return functional.linear(wide_input, part.to(dtype).to(working), wide_addend).to(dtype)

    elements = SLICE_ELEMENTS * (8 if rows >= MANY_ROWS else 1)
    if weight.ndim != 2 or weight.numel() <= elements:
        return product(weight, bias)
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
        if not operands or "out" in kwargs or any(operand.dtype != operands[0].dtype for operand in operands):
            return function(*args, **kwargs)
        dtype, working = operands[0].dtype, _working_dtype(operands[0])
        # A sum over three operands rounds between its two products.
        if working == dtype or (function is torch.einsum and len(operands) > 2):
            return function(*args, **kwargs)

        def widen(value: Any) -> Any:
            return value.to(working) if isinstance(value, Tensor) else value

        return function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()}).to(dtype)

    return call


_PRODUCTS: list[Function] = [
    *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "addmm", "baddbmm")),
    *(getattr(torch, f"{kind}{axes}d") for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)),
    Tensor.__matmul__,
    torch.einsum,
]

# What runs in place of each of torch's functions.
REPLACEMENTS: dict[Function, Function] = {
    **{function: _widened(function) for function in _PRODUCTS},
    functional.linear: linear,
    torch._grouped_mm: lambda input, weight, offs, **_: grouped(input, weight, offs),
}
