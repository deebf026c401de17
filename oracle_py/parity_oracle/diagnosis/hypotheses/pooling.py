"""Hypotheses about how a sentence's tokens become one embedding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ...engine.change import Change
from .. import edits
from ..context import Source, StageContext
from ..hypothesis import Hypothesis

# By sentence-transformers' name for each.
MODES = {
    "cls": "the first token",
    "mean": "the mean of the tokens",
    "max": "the largest value over the tokens",
    "lasttoken": "the last token",
    "mean_sqrt_len_tokens": "the sum of the tokens over the root of their number",
    "weightedmean": "a mean weighted by position",
}


def _unmasked(forward: Any, hidden: Tensor, attention_mask: Tensor | None) -> Tensor:
    return forward(hidden, None)


def pooling(context: StageContext) -> Iterator[Hypothesis]:
    for path in context.of_kind(lambda module: vars(module).get("pooling_mode") in (*MODES,)):
        mode, mask = context.modules[path].pooling_mode, context.calls[path].args[1]
        with_mode = partial(edits.with_attributes, context, [(path, "pooling_mode")])
        padding = Change({path: _unmasked}) if mask is not None and not mask.all() else None
        if padding:
            yield Hypothesis("pooling-padding", "the pooling counts the padding too", padding)
        for other in (other for other in MODES if other != mode):
            detail = f"the pooling takes {MODES[other]}; the reference takes {MODES[mode]}"
            yield Hypothesis("pooling", detail, with_mode(other))
            if padding:
                yield Hypothesis(
                    "pooling", f"{detail}, and leaves out the padding", with_mode(other).together_with(padding)
                )


HYPOTHESES: list[Source] = [pooling]
