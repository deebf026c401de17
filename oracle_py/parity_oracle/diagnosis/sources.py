"""Where hypotheses come from, in the order that they are tried. A new source is a generator in one of these lists."""

from . import (
    attention,
    features,
    layers,
    masks,
    mixups,
    modules,
    operations,
    positions,
    preprocessing,
    settings,
    weights,
)
from .scene import Scene
from .search import Source

# Faults that ports are known to have. They come first, so that they keep their names.
KNOWN: list[Source] = [
    *layers.HYPOTHESES,
    *attention.HYPOTHESES,
    *masks.HYPOTHESES,
    *positions.HYPOTHESES,
    *features.HYPOTHESES,
]
# Small edits of whatever the stage contains.
GENERATED: list[Source] = [
    *settings.HYPOTHESES,
    *mixups.HYPOTHESES,
    *modules.HYPOTHESES,
    *weights.HYPOTHESES,
    *operations.HYPOTHESES,
]


def sources_for(scene: Scene) -> list[Source]:
    return [*KNOWN, *GENERATED] if scene.step >= 0 else list(preprocessing.HYPOTHESES)
