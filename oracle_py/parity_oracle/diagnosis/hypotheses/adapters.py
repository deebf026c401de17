"""Hypotheses about a low-rank adapter: its scale, or that it is not applied."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ...engine.change import Change
from .. import edits
from ..context import Source, StageContext, verb
from ..hypothesis import Fit, Hypothesis, Rank, plain


def _scales(module: Any) -> dict[str, float]:
    """A PEFT layer holds a scale and a rank for each of its adapters."""
    scales, ranks = vars(module).get("scaling"), vars(module).get("r")
    return scales if isinstance(scales, dict) and isinstance(ranks, dict) else {}


def _with_scale(context: StageContext, paths: list[str], scale: float) -> Change:
    modules = [context.modules[path] for path in paths]
    patches = [edits.attribute(module, "scaling", dict.fromkeys(_scales(module), scale)) for module in modules]
    return Change(patches=patches, patched=paths)


def adapter_scale(context: StageContext) -> Iterator[Hypothesis | Fit]:
    adapted = context.of_kind(lambda module: len(_scales(module)) == 1)
    for names, paths in sorted(context.target_sets(adapted), key=lambda chosen: -len(chosen[1])):
        change, first = partial(_with_scale, context, paths), context.modules[paths[0]]
        yield Hypothesis("adapter-missing", f"the LoRA adapter of {names} is not applied", change(0.0))
        if len({scale for path in paths for scale in _scales(context.modules[path]).values()}) > 1:
            continue
        ((adapter, scale),) = _scales(first).items()
        alpha, rank = first.lora_alpha[adapter], first.r[adapter]
        formulas = {alpha: "alpha", rank / alpha: "rank / alpha", alpha / rank**0.5: "alpha / sqrt(rank)"}
        formulas |= {alpha / rank: "alpha / rank"}

        def spell(value: float, formulas: dict[float, str] = formulas) -> str:
            return f"{plain(value)} ({formulas[value]})" if value in formulas else plain(value)

        subject, has = f"the LoRA {verb(paths, 'adapter', 'adapters')} of {names}", verb(paths, "has", "have")
        sentence = f"{subject} {has} the scale {{}}; the reference has {spell(scale)}".format
        likely = sorted({1.0, *formulas} - {scale})
        yield Fit("adapter-scale", scale, change, sentence, likely, starts=likely, odd_rank=Rank.KNOWN, spell=spell)


HYPOTHESES: list[Source] = [adapter_scale]
