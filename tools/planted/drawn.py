"""Seeded random edits of one block. Some are of kinds that no hypothesis has, and must get no cause."""

import random
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.activations import get_activation

from .fault import Planted, last_block

Members = dict[str, Any]


def _place(path: str) -> str:
    """A cause may name the module, or one that it is in, since their edits can be one function."""
    parts = path.split(".")
    return "|".join(re.escape(f"`{'.'.join(parts[:count])}") for count in range(1, len(parts) + 1))


def pick(chance: random.Random, members: Members, suits: Callable[[Any], bool]) -> tuple[str, Any]:
    return chance.choice([(path, module) for path, module in members.items() if suits(module)])


def is_linear(module: Any) -> bool:
    """A router may be a subclass that returns more than a product."""
    return type(module) is nn.Linear


def is_norm(module: Any) -> bool:
    return any(isinstance(getattr(module, name, None), float) for name in ("eps", "variance_epsilon"))


def gain(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, lambda module: is_linear(module) or is_norm(module))
    factor = 1 + chance.choice([-1, 1]) * 10 ** chance.uniform(-2, -0.5)
    module.register_forward_hook(lambda _, args, output: output * factor)
    return Planted(f"{path} times {factor:.3f}", f"attention-scale|module-gain|^setting.*({_place(path)})")


def epsilon(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, is_norm)
    value = 10 ** chance.uniform(-3.5, -1)
    setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", value)
    return Planted(f"{path} has epsilon {value:.2g}", f"^norm-epsilon.*{re.escape(path)}")


def activation(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, lambda module: bool(re.search("GELU|SiLU|ReLU", type(module).__name__)))
    words = {"relu": "is ReLU", "quick_gelu": "quick GELU.*;", "mish": None, "hardswish": None, "leaky_relu": None}
    name = chance.choice(list(words))
    other = nn.functional.hardswish if name == "hardswish" else get_activation(name)
    module.register_forward_hook(lambda _, args, output: other(args[0]))
    return Planted(f"{path} is {name}", words[name])


def skipped(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, is_norm)
    module.register_forward_hook(lambda _, args, output: args[0])
    return Planted(f"{path} is skipped", f"{re.escape(path)}` is skipped")


def constant_weight(chance: random.Random, members: Members) -> Planted:
    vectors = [(f"{path}.{key}", own) for path, module in members.items() for key, own in module._parameters.items()]
    name, weight = chance.choice([(name, own) for name, own in vectors if own is not None and own.ndim == 1])
    value = chance.choice([0, 1])
    weight.fill_(value)
    # A branch that is fed zeros gives zeros, so it is then true that it is dropped, and its input handed on.
    others = "leaves out" if value else "leaves out|^module-dropped|^other-tensor"
    return Planted(f"{name} is {value}", f"({_place(name)}).*(zeros|ones|missing|dropped|skipped)|{others}")


def reordered(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, is_linear)
    is_shuffled = chance.random() < 0.5
    rows = torch.randperm(len(module.weight)) if is_shuffled else torch.arange(len(module.weight)).flip(0)
    module.weight.copy_(module.weight[rows])
    title = f"the rows of {path} are {'shuffled' if is_shuffled else 'reversed'}"
    return Planted(title, None if is_shuffled else f"{re.escape(path)}.weight` is reversed")


def damaged(chance: random.Random, members: Members) -> Planted:
    path, module = pick(chance, members, is_linear)
    count = chance.randint(1, 4)
    module.weight[-count:], rows = 0, len(module.weight)
    # Where the second half of a fused projection is a gate, the product loses as many channels.
    cause = f"^part-lost.*(last {count} of|channels? (.* )?({rows - count}|{rows // 2 - count})\\b)"
    place = f"`{re.escape(path)}`|(channel|to) {rows - 1}\\b"
    return Planted(f"the last {count} rows of {path} are zero", cause, place)


EDITS = [gain, epsilon, activation, skipped, constant_weight, reordered, damaged]


def draw(seed: int, port: Any) -> Planted:
    chance = random.Random(f"{seed} {type(port).__name__}")
    torch.manual_seed(seed)
    members = {path: module for path, module in last_block(port).named_modules() if path}
    for edit in chance.sample(EDITS, len(EDITS)):
        try:
            return edit(chance, members)
        except IndexError:
            continue  # The block has nothing that this edit suits.
    raise ValueError("the block has nothing to edit")
