"""The faults that a passing stage is tested for: those that ship often and can be smaller than rounding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import edits
from .attention import scaled
from .hypothesis import Change, Fit, Hypothesis, plain
from .layers import ACTIVATIONS, activation_key, epsilon_fits, epsilon_name, other_activation
from .masks import other_window, window_setting
from .positions import tables_of
from .prefix import is_activation
from .scene import Scene
from .watcher import Entry, is_within

# What each activation is most easily taken for.
MISTAKEN = {
    "gelu": ["gelu_pytorch_tanh", "quick_gelu"],
    "gelu_pytorch_tanh": ["gelu", "quick_gelu"],
    "quick_gelu": ["gelu", "gelu_pytorch_tanh"],
    "silu": ["gelu"],
}
# A habit's direction is found with a gain this far from 1, and is then scaled to its own size.
NUDGE = 2**-7


@dataclass
class Habit:
    """Something that an honest port may do, and that could pass for the fault."""

    change: Change
    # Whether it is a gain of `1 + NUDGE`, as from a constant that the port has rounded.
    is_gain: bool = True


@dataclass
class Probe:
    # A phrase for the report's lists.
    label: str
    # The fault in every module that can have it, and then in fewer.
    variants: list[Hypothesis]
    habits: Callable[[torch.dtype], list[Habit]] = lambda _: []
    # For a fault that is a number: the one that is tried. The stage is linear in it, so that tests the others too.
    value: float | None = None
    # Whether the input can show it at all.
    can_show: bool = True


def _epsilons(scene: Scene, inside: list[str]) -> Iterator[Probe]:
    norms = [path for path in inside if epsilon_name(scene.modules[path])]
    by_own: dict[float, list[Fit]] = {}
    for fit in epsilon_fits(scene, norms):
        by_own.setdefault(fit.own, []).append(fit)
    habits = [Habit(edits.gain([path], 1 + NUDGE)) for path in norms]
    for own, fits in by_own.items():
        other = 1e-6 if own >= 1e-5 else 1e-5
        variants = [fit.at(other) for fit in reversed(fits)]
        yield Probe(f"epsilon {plain(other)} for {plain(own)}", variants, lambda _: habits, other)


def _rounding_its_gate(dtype: torch.dtype, forward: Any, x: Tensor) -> Tensor:
    """Written out as `x * (1 + t) / 2`, an activation loses its negative tail when `t` rounds to -1."""
    odd_part = (2 * forward(x) / x - 1).nan_to_num(0, 0, 0)
    return x * (1 + odd_part.to(dtype).to(x.dtype)) / 2


def activation_habits(paths: list[str], dtype: torch.dtype) -> list[Habit]:
    return [
        Habit(edits.gain(paths, 1 + NUDGE)),
        Habit(edits.steeper(paths, 1 + NUDGE)),
        Habit(Change(dict.fromkeys(paths, partial(_rounding_its_gate, dtype))), is_gain=False),
    ]


def _activations(scene: Scene, inside: list[str]) -> Iterator[Probe]:
    by_key: dict[str | None, list[str]] = {}
    for path in inside:
        if is_activation(scene.modules[path]):
            by_key.setdefault(activation_key(scene.modules[path]), []).append(path)
    for own, paths in by_key.items():
        sets = [chosen for _, chosen in scene.target_sets(paths)]
        for other in MISTAKEN.get(own or "", ()):
            variants = [other_activation(scene, chosen, other) for chosen in reversed(sets)]
            yield Probe(
                f"{ACTIVATIONS[other]} for {ACTIVATIONS[own or '']}", variants, partial(activation_habits, paths)
            )


def _attentions(scene: Scene, inside: list[str], entry: Entry) -> Iterator[Probe]:
    for path in inside:
        module = scene.modules[path]
        for name, cap in vars(module).items():
            if "softcap" in name and isinstance(cap, float):
                detail = f"`{name}` in {scene.spelt([path])} is ignored; the reference has {plain(cap)}"
                fault = Hypothesis("setting", detail, edits.with_attributes(scene, [(path, name)], None))
                habit = Habit(scaled(scene, [path], 1 + NUDGE))
                yield Probe("no soft cap on attention's scores", [fault], partial(lambda habit, _: [habit], habit))
        setting = window_setting(module) if hasattr(module, "scaling") else None
        if setting and setting[0] == "sliding_window" and getattr(module, "sliding_window", True) and scene.step == 0:
            key, size = setting
            is_reached = entry.first_tensor is not None and entry.first_tensor.shape[-2] > size
            for width, word in ((size + 1, "wide"), (size - 1, "narrow")):
                fault = other_window(scene, [path], key, size, width)
                yield Probe(f"a sliding window one too {word}", [fault], can_show=is_reached)


def probes_for(scene: Scene, entry: Entry) -> list[Probe]:
    inside = [path for path in scene.span if is_within(path, entry.path)]
    probes = [*_epsilons(scene, inside), *_activations(scene, inside), *_attentions(scene, inside, entry)]
    for path in entry.tables:
        probes += [
            Probe("`rope_scaling` ignored", [table.unscaled()]) for table in tables_of(scene, path) if table.scaling
        ]
    return probes
