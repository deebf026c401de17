"""Hypotheses about the parts that Qwen3-VL brought. They apply to any model that has such a part."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...engine.change import Change
from ...protocol.stages import Holds
from ..context import StageContext
from ..hypothesis import Hypothesis

FEATURES = "deepstack_visual_embeds"


def _adding(decoder: str, sources: dict[int, int | None]) -> Change:
    """`sources` gives the feature, if any, that follows a layer in place of its own."""

    def changed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        reference = kwargs[FEATURES]
        features = list(reference)
        for layer, source in sources.items():
            features[layer] = torch.zeros_like(reference[layer]) if source is None else reference[source]
        return forward(*args, **{**kwargs, FEATURES: features})

    return Change({decoder: changed})


def _adding_before(context: StageContext, decoder: str, layer: int) -> Change:
    given = context.calls[decoder].kwargs

    def early(forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        summed = context.modules[decoder]._deepstack_process(hidden, given["visual_pos_masks"], given[FEATURES][layer])
        return forward(summed, *args, **kwargs)

    return Change({**_adding(decoder, {layer: None}).modules, f"{decoder}.layers.{layer}": early})


def deepstack(context: StageContext) -> Iterator[Hypothesis]:
    reached = {*context.span, context.tap.module}
    for decoder in [path for path, call in context.calls.items() if call.kwargs.get(FEATURES)]:
        depth = len(context.modules[decoder].layers)
        features = range(len(context.calls[decoder].kwargs[FEATURES]))
        chain = [*(f"{decoder}.layers.{layer}" for layer in range(depth)), f"{decoder}.norm"]
        felt = [layer for layer in features[:depth] if chain[layer + 1] in reached]
        for layer in felt:
            # One stage cannot tell a feature that is lost from one that comes later.
            detail = f"deepstack feature {layer} is not added after decoder layer {layer}"
            yield Hypothesis("deepstack-dropped", detail, _adding(decoder, {layer: None}))
            for other in (feature for feature in features if feature != layer):
                detail = f"deepstack feature {other} is added after decoder layer {layer}; the reference adds {layer}"
                yield Hypothesis("deepstack-layer", detail, _adding(decoder, {layer: other}))
        if len(felt) > 1:
            detail = f"no deepstack feature is added after decoder layers {felt[0]} to {felt[-1]}"
            yield Hypothesis("deepstack-dropped", detail, _adding(decoder, dict.fromkeys(felt)))
        for layer in (layer for layer in features[:depth] if chain[layer] in context.span):
            detail = f"deepstack feature {layer} is added before decoder layer {layer}; the reference adds it after"
            yield Hypothesis("deepstack-layer", detail, _adding_before(context, decoder, layer))


def _by_axis(owners: list[int], table: Tensor) -> Tensor:
    """From `[axes, .., frequencies]`, each frequency of its own axis, once for each half of a head."""
    half = torch.stack([table[axis, ..., frequency] for frequency, axis in enumerate(owners)], dim=-1)
    return torch.cat([half, half], dim=-1)


def mrope_sections(context: StageContext) -> Iterator[Hypothesis]:
    for path in context.calls if "attention" in context.functions else ():
        rotary = context.modules[path]
        sections = getattr(rotary, "mrope_section", None) or ()
        if len(sections) != 3 or not hasattr(rotary, "recomposition_frequencies"):
            continue
        in_runs = [axis for axis, count in enumerate(sections) for _ in range(count)]
        in_turn = [at % 3 if at // 3 < sections[at % 3] else 0 for at in range(len(in_runs))]
        options = {"each M-RoPE axis has one run of frequencies": in_runs, "the M-RoPE axes take turns": in_turn}
        axes = torch.arange(3.0).reshape(3, 1, 1, 1).repeat(1, 1, 1, len(in_runs))
        reference = rotary.recomposition_frequencies(axes).flatten().tolist()
        for words, other_words in (options, reversed(options)):
            if reference == 2 * options[other_words] != 2 * options[words]:
                shared = partial(patch.object, rotary, "recomposition_frequencies", partial(_by_axis, options[words]))
                detail = f"{words}; in the reference {other_words}"
                yield Hypothesis("mrope-sections", detail, Change(patches=[shared]))


def head_norms(context: StageContext) -> Iterator[Hypothesis]:
    norms = [path for path in context.span if path.rpartition(".")[2] in ("q_norm", "k_norm")]
    if len(norms) > 1:
        skipped = Change(dict.fromkeys(norms, lambda _, given: given))
        yield Hypothesis("qk-norm-skipped", "`q_norm` and `k_norm` are skipped", skipped)


def position_table(context: StageContext) -> Iterator[Hypothesis]:
    for path in context.calls:
        tower = context.modules[path]
        # The rotary table's stage comes between the table's own module and the embeddings.
        is_felt = f"{path}.pos_embed" in context.span or context.stage.holds == Holds.VISION_EMBED
        if not (is_felt and hasattr(tower, "interpolation_align_corners")):
            continue
        reference = (tower.interpolation_mode, tower.interpolation_align_corners)
        for mode in ("bilinear", "bicubic"):
            for corners in (True, False):
                if (mode, corners) != reference:
                    settings = {"interpolation_mode": mode, "interpolation_align_corners": corners}
                    detail = (
                        f"the position table's resize is {mode} with align_corners={corners};"
                        f" the reference's is {reference[0]} with align_corners={reference[1]}"
                    )
                    change = Change(patches=[partial(patch.multiple, tower, **settings)])
                    yield Hypothesis("position-table", detail, change)


HYPOTHESES = [deepstack, mrope_sections, head_norms, position_table]
