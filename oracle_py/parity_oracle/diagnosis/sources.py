"""Where hypotheses come from, in the order that they are tried. A new source is a generator in one of these lists."""

from ..stages import Role
from . import (
    attention,
    choosing,
    features,
    layers,
    masks,
    mixups,
    modules,
    operations,
    positions,
    preprocessing,
    qwen3,
    settings,
    traced_inputs,
    weights,
)
from .scene import Scene, Source

# Faults that ports are known to have. They come first, so that they keep their names.
KNOWN: list[Source] = [
    *layers.HYPOTHESES,
    *attention.HYPOTHESES,
    *masks.HYPOTHESES,
    *positions.HYPOTHESES,
    *features.HYPOTHESES,
    *qwen3.HYPOTHESES,
]
# Small edits of whatever the stage contains.
GENERATED: list[Source] = [
    *settings.HYPOTHESES,
    *mixups.HYPOTHESES,
    *modules.HYPOTHESES,
    *weights.HYPOTHESES,
    *operations.HYPOTHESES,
]
# Those whose error can be much like that of a fault below the floor.
LOOKALIKES: list[Source] = [*KNOWN, modules.fitted_factors]
# The edits of one block, where a stage spans too many for each to get them.
IN_ONE_BLOCK: list[Source] = [*layers.HYPOTHESES, *attention.HYPOTHESES, modules.fitted_factors]


def is_in_the_model(scene: Scene) -> bool:
    is_given = scene.stage.role in (Role.INPUT, Role.TOKENS) and not scene.tap.module
    return scene.step >= 0 and not is_given


def sources_for(scene: Scene) -> list[Source]:
    if scene.step < 0:
        return list(preprocessing.HYPOTHESES)
    if scene.stage.role == Role.TOKENS:
        return list(choosing.HYPOTHESES)
    return [*KNOWN, *GENERATED] if is_in_the_model(scene) else list(traced_inputs.HYPOTHESES)
