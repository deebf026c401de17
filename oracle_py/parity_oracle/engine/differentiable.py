"""Matrix products that a backward pass can go through, with the weights left as they are stored."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..backends.deferred import SLICE_ELEMENTS
from . import products


class _Linear(torch.autograd.Function):
    """Keeps the weight as it is stored. Torch's own would hold a converted copy of the whole model."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        # A view could not be written into.
        return products.linear(input, weight, bias, in_any_order=True).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), weight = gradients, context.weight
        step = max(1, 8 * SLICE_ELEMENTS // weight.shape[1])
        spans = [slice(start, start + step) for start in range(0, len(weight), step)]
        total = gradient.new_zeros(*gradient.shape[:-1], weight.shape[1])
        for span in spans:
            total += products.on_device(torch.matmul)(gradient[..., span], weight[span].to(gradient.dtype))
        return total, None, None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or weight.requires_grad or (bias is not None and bias.requires_grad):
        return torch.matmul(input, weight.t()) + (0 if bias is None else bias)
    output: Tensor = _Linear.apply(input, weight, bias)
    return output


def _grouped(input: Tensor, weight: Any, offs: Tensor, **_: Any) -> Tensor:
    ends = offs.tolist()
    spans = enumerate(zip([0, *ends], ends, strict=False))
    parts = [_linear(input[start:end], weight[expert].T) for expert, (start, end) in spans if end > start]
    return torch.cat([*parts, input.new_zeros(len(input) - ends[-1], weight.shape[-1])])


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {functional.linear: _linear, torch._grouped_mm: _grouped}
