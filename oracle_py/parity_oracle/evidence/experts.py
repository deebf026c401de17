"""Which experts an input has reached."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..engine.routing.chooser import Choice


@dataclass
class ExpertUse:
    router: str
    is_used: list[bool]


def expert_counts(mixture: nn.Module) -> set[int]:
    """Experts are a list of modules, or matrices stacked along their first axis."""
    lists = [len(module) for module in mixture.modules() if isinstance(module, nn.ModuleList | nn.ModuleDict)]
    return {*lists, *(len(weight) for weight in mixture.parameters() if weight.ndim == 3)}


def picks_given(module: nn.Module, args: tuple[object, ...]) -> Tensor | None:
    """Experts are a module that is given rows, each row's picks, and the weights of those."""
    match args:
        case Tensor() as hidden, Tensor() as picks, Tensor() as weights if len(expert_counts(module)) == 1:
            are_picks = not picks.is_floating_point() and picks.ndim == 2 and len(picks) == len(hidden)
            return picks if are_picks and picks.shape == weights.shape else None
    return None


def is_routing(modules: dict[str, nn.Module], choice: Choice) -> bool:
    """A router is a module that chooses among as many options as it, or its parent, has experts."""
    path = choice.site.module
    return "." in path and choice.scores.shape[1] in expert_counts(modules[path.rpartition(".")[0]])


def expert_uses(modules: dict[str, nn.Module], choices: list[Choice], is_real: Tensor) -> list[ExpertUse]:
    """`is_real` flags the step's tokens that are not padding."""
    uses = {}
    for choice in choices:
        path, options = choice.site.module, choice.scores.shape[1]
        if is_routing(modules, choice):
            picks = choice.taken[is_real.flatten()] if len(choice.taken) == is_real.numel() else choice.taken
            # A router may rank groups first. Its last choice is that of the experts.
            uses[path] = ExpertUse(path, (torch.bincount(picks.flatten(), minlength=options) > 0).tolist())
    return list(uses.values())
