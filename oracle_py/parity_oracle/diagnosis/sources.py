"""Where hypotheses come from, in the order that they are tried. A new source is a generator in one of these lists."""

from ..protocol.stages import Role
from .context import Source, StageContext
from .hypotheses import (
    adapters,
    attention,
    choosing,
    features,
    history,
    inputs,
    layers,
    masks,
    mixups,
    modules,
    operations,
    pooling,
    positions,
    preprocessing,
    qwen3,
    requests,
    routers,
    settings,
    sound,
    weights,
)

# Faults that ports are known to have. They come first, so that they keep their names.
KNOWN: list[Source] = [
    *adapters.HYPOTHESES,
    *pooling.HYPOTHESES,
    *requests.HYPOTHESES,
    *layers.HYPOTHESES,
    *attention.HYPOTHESES,
    *masks.HYPOTHESES,
    *positions.HYPOTHESES,
    *features.HYPOTHESES,
    *qwen3.HYPOTHESES,
    *history.HYPOTHESES,
    *routers.HYPOTHESES,
]
# Small edits of whatever the stage contains.
GENERATED: list[Source] = [
    *settings.HYPOTHESES,
    *mixups.HYPOTHESES,
    *modules.HYPOTHESES,
    *weights.HYPOTHESES,
    *operations.HYPOTHESES,
]
# What is made before the model runs.
INPUTS: list[Source] = [*inputs.HYPOTHESES, *preprocessing.HYPOTHESES, *sound.HYPOTHESES]
# Those whose error can be much like that of a fault below the floor.
LOOKALIKES: list[Source] = [*KNOWN, modules.fitted_factors]
# The edits of one block, where a stage spans too many for each to get them.
IN_ONE_BLOCK: list[Source] = [*layers.HYPOTHESES, *attention.HYPOTHESES, modules.fitted_factors]


def is_in_the_model(context: StageContext) -> bool:
    is_given = context.stage.role in (Role.INPUT, Role.TOKENS) and not context.tap.module
    return context.step >= 0 and not is_given


def sources_for(context: StageContext) -> list[Source]:
    if context.stage.role == Role.TOKENS:
        return list(choosing.HYPOTHESES)
    return [*KNOWN, *GENERATED] if is_in_the_model(context) else INPUTS
