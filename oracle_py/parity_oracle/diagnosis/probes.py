"""The faults that a passing stage is tested for: those that ship often and can be smaller than rounding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.activations import ACTIVATIONS, MISTAKEN, activation_key, is_activation
from ..engine.change import Change
from ..engine.structure import is_within
from ..engine.watcher import Entry
from . import edits
from .context import StageContext
from .hypotheses.attention import scaled
from .hypotheses.history import unwritten_slots
from .hypotheses.layers import epsilon_fits, epsilon_name, other_activation
from .hypotheses.masks import other_window, window_setting
from .hypotheses.positions import tables_of
from .hypothesis import Fit, Hypothesis, plain
from .places.labels import Grids
from .places.patches import Patch
from .places.rules import Rule, everything
from .places.sites import Kind, SiteFinder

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
    # How many times its own direction the fault may be.
    sizes: tuple[float, ...] = (1,)


def _epsilons(context: StageContext, inside: list[str]) -> Iterator[Probe]:
    norms = [path for path in inside if epsilon_name(context.modules[path])]
    by_own: dict[float, list[Fit]] = {}
    for fit in epsilon_fits(context, norms):
        by_own.setdefault(fit.reference, []).append(fit)
    habits = [Habit(edits.gain([path], 1 + NUDGE)) for path in norms]
    for reference, fits in by_own.items():
        other = 1e-6 if reference >= 1e-5 else 1e-5
        variants = [fit.at(other) for fit in reversed(fits)]
        yield Probe(f"epsilon {plain(other)} for {plain(reference)}", variants, lambda _: habits, other)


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


def _activations(context: StageContext, inside: list[str]) -> Iterator[Probe]:
    is_bf16 = context.session.offers["baseline"].dtype == torch.bfloat16
    by_key: dict[str | None, list[str]] = {}
    for path in inside:
        if is_activation(context.modules[path]):
            by_key.setdefault(activation_key(context.modules[path]), []).append(path)
    for reference, paths in by_key.items():
        sets = [chosen for _, chosen in context.target_sets(paths)]
        for other in MISTAKEN.get(reference or "", ()):
            variants = [other_activation(context, chosen, other) for chosen in reversed(sets)]
            # Rounded to bf16 after every operation, as in JAX, tanh GELU is nearly twice as far from erf GELU.
            may_double = is_bf16 and (reference, other) == ("gelu", "gelu_pytorch_tanh")
            yield Probe(
                f"{ACTIVATIONS[other].title} for {ACTIVATIONS[reference or ''].title}",
                variants,
                partial(activation_habits, paths),
                sizes=(1, 2) if may_double else (1,),
            )


def _attentions(context: StageContext, inside: list[str], entry: Entry) -> Iterator[Probe]:
    for path in inside:
        module = context.modules[path]
        for name, cap in vars(module).items():
            if "softcap" in name and isinstance(cap, float) and cap > 0 and hasattr(module, "scaling"):
                detail = f"`{name}` in {context.spelt([path])} is ignored; the reference has {plain(cap)}"
                fault = Hypothesis("setting", detail, edits.with_attributes(context, [(path, name)], None))
                habit = Habit(scaled(context, [path], 1 + NUDGE))
                yield Probe("no soft cap on attention's scores", [fault], partial(lambda habit, _: [habit], habit))
        setting = window_setting(module) if hasattr(module, "scaling") else None
        if setting and setting[0] == "sliding_window" and getattr(module, "sliding_window", True) and context.step == 0:
            key, size = setting
            is_reached = entry.first_tensor is not None and entry.first_tensor.shape[-2] > size
            for width, word in ((size + 1, "wide"), (size - 1, "narrow")):
                fault = other_window(context, [path], key, size, width)
                yield Probe(f"a sliding window one too {word}", [fault], can_show=is_reached)


def probes_for(context: StageContext, entry: Entry) -> list[Probe]:
    inside = [path for path in context.span if is_within(path, entry.path)]
    probes = [*_epsilons(context, inside), *_activations(context, inside), *_attentions(context, inside, entry)]
    for path in entry.tables:
        probes += [
            Probe("`rope_scaling` ignored", [table.unscaled()]) for table in tables_of(context, path) if table.scaling
        ]
    return probes


def faults_of_one_step(context: StageContext) -> Iterator[tuple[str, Hypothesis]]:
    """What a paged cache or a kernel's edge does to a single token, each with a label that holds in every layer.

    `context` must have watched the stage.
    """
    for path, call in context.attentions.items():
        slots = unwritten_slots(context, "", [path], call.args[2].shape[2])
        yield from ((f"{count} slots", slots.at(count)) for count in slots.likely)
    grids = Grids(context.script.driver.calls[context.step], context.port.shape)
    for site in SiteFinder(context, grids).sites():
        rows, channels = everything(len(site.labels)), everything(site.width)
        if site.is_attentions_result and site.head:
            heads = torch.arange(site.width) // site.head[0]
            for head in heads.unique().tolist():
                yield f"head {head}", Patch([site], rows, Rule(f"head {head}", heads == head), 0).lost()
        newest = int(site.labels.position.max())
        for key in range(max(1, newest - 1), newest + 1) if site.kind is Kind.SIGHT else ():
            yield f"key {key}", Patch([site], Rule(f"position {key}", site.labels.position == key), channels, 0).lost()
