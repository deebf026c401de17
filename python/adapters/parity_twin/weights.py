"""Seeded weights under which every part of a model leaves a mark on its output.

A new model's own will not do: its biases are 0, its norms 1, and its blocks barely change their input.
"""

from typing import Any

import torch
from torch import Tensor, nn

_EMBEDDING_SIZE = 0.3
_VECTOR_NOISE = 0.1
# The spread of the logarithm of a row's size. A few rows are then large enough to meet a clamp or a soft cap.
_ROW_SPREAD = 0.4


def _matrix(shape: torch.Size, inputs: int) -> Tensor:
    rows = torch.randn(*shape[:-1], 1) if len(shape) < 4 else torch.randn(shape[0], *[1] * (len(shape) - 1))
    return torch.randn(shape) * torch.exp(_ROW_SPREAD * rows - _ROW_SPREAD**2) * inputs**-0.5


def _inputs_of(module: nn.Module, name: str, weight: Tensor) -> int:
    if weight.ndim == 3 and "expert" in name:
        # A stack's matrices lie either way round, and their sides differ too little to matter.
        return min(weight.shape[1:])
    # GPT-2 keeps its matrices transposed.
    return weight.shape[0] if hasattr(module, "nf") else weight[0].numel()


@torch.no_grad()
def seed_weights(model: Any) -> None:
    """Draws from torch's generator."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, weight in model.state_dict(keep_vars=True).items():
        if not weight.is_floating_point():
            continue
        if name.endswith("running_var"):
            weight.copy_(1 + 0.5 * torch.rand(weight.shape))
        elif id(weight) in tables:
            weight.copy_(_EMBEDDING_SIZE * torch.randn(weight.shape))
        elif name.endswith(("dt_bias", "dt_proj.bias")):
            # The usual steps are so short that a state would take thousands of tokens to matter.
            weight.copy_(torch.randn(weight.shape) - 2)
        elif (weight.squeeze().ndim < 2 and not name.endswith("gate.weight")) or name.endswith(("A_log", "bias")):
            weight.add_(_VECTOR_NOISE * torch.randn(weight.shape))
        else:
            module = model.get_submodule(name.rpartition(".")[0])
            weight.copy_(_matrix(weight.shape, _inputs_of(module, name, weight)))
