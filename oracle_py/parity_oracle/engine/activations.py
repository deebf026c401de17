"""Activations, known by what they compute."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from .precision import computing_plainly


class Activation(NamedTuple):
    title: str
    function: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "gelu": Activation("erf GELU", functional.gelu),
    "gelu_pytorch_tanh": Activation("tanh GELU", partial(functional.gelu, approximate="tanh")),
    "quick_gelu": Activation("quick GELU", lambda x: x * torch.sigmoid(1.702 * x)),
    "silu": Activation("SiLU", functional.silu),
    "relu": Activation("ReLU", functional.relu),
    "relu2": Activation("squared ReLU", lambda x: functional.relu(x).square()),
    "sigmoid": Activation("a sigmoid", torch.sigmoid),
}
# What each activation is most easily taken for.
MISTAKEN = {
    "gelu": ["gelu_pytorch_tanh", "quick_gelu"],
    "gelu_pytorch_tanh": ["gelu", "quick_gelu"],
    "quick_gelu": ["gelu", "gelu_pytorch_tanh"],
    "silu": ["gelu"],
}

_known: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def _is_elementwise_curve(module: nn.Module) -> bool:
    x = torch.linspace(-4, 4, 24, dtype=torch.float64).reshape(2, 3, 4)
    try:
        with computing_plainly():
            whole, part = (type(module).forward(module, given.clone()) for given in (x, x[1:, 1:, 2:]))
    except Exception:  # A module of another kind may raise anything on such an input.
        return False
    if not isinstance(whole, torch.Tensor) or whole.shape != x.shape or part.shape != x[1:, 1:, 2:].shape:
        return False
    is_straight = torch.allclose(whole.flatten().diff(n=2), torch.zeros((), dtype=whole.dtype), atol=1e-9)
    return torch.allclose(whole[1:, 1:, 2:], part) and not is_straight


def is_activation(module: nn.Module) -> bool:
    """A module with no parts and no matrix, which bends each element by itself."""
    if module not in _known:
        held = (*dict.values(module._parameters), *dict.values(module._buffers))
        is_bare = next(module.children(), None) is None and all(one is None or one.numel() == 1 for one in held)
        _known[module] = is_bare and _is_elementwise_curve(module)
    return _known[module]


def activation_key(module: nn.Module) -> str | None:
    if module._parameters:
        return None
    x = torch.linspace(-4, 4, 33, dtype=torch.float64)
    reference = type(module).forward(module, x.clone())
    return next(
        (key for key, known in ACTIVATIONS.items() if torch.allclose(reference, known.function(x), atol=1e-6)), None
    )
