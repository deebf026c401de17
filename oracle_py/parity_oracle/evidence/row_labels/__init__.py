"""What a trace's rows stand for, so that the report's page can draw an error where it lies.

Nothing here bears on a verdict.
"""

from typing import Any

from torch import Tensor

from ...protocol.row_labels import RowLabels
from ...protocol.stages import Role
from ...scripts.flat.script import FlatScript
from ...scripts.trace import TraceScript
from .pictures import Traced, rebuild

MOST_TOKENS = 16_384


def _spelled(ids: Tensor, tokenizer: Any) -> list[list[str]]:
    """An id that the checkpoint has no text for is shown as its number."""

    def spell(token: int) -> str:
        is_known = tokenizer is not None and 0 <= token < len(tokenizer)
        return (is_known and tokenizer.decode([token])) or f"<{token}>"

    texts = {token: spell(token) for token in ids.unique().tolist()}
    return [[texts[token] for token in sequence] for sequence in ids.tolist()]


def _tokens(script: TraceScript) -> list[list[str]]:
    inputs = script.calls[0].given
    ids, decoded = inputs.get("input_ids"), inputs.get("decoder_input_ids")
    if ids is None or ids.ndim != 2 or not 0 < ids.numel() <= MOST_TOKENS:
        return []
    # The page knows a stage's tokens by their number, so a decoder's must not be as many.
    if decoded is not None and decoded.shape[-1:] == ids.shape[-1:]:
        return []
    return _spelled(ids.long(), script.backend.tokenizer)


def describe(script: TraceScript) -> RowLabels | None:
    """Of the trace's first call, unless that is only a part of its step."""
    if isinstance(script, FlatScript):
        return None
    traced = [
        Traced(name.text, place.module, place.select, list(script.dumped.tensors[name.text].shape))
        for place, name in script.names[0].items()
        if place.role == Role.MODULE and place.call == 0
    ]
    try:
        return RowLabels(_tokens(script), rebuild(script.oracle.model, script.calls[0].given, traced))
    except Exception:
        # Any model's tokenizer and tower run here, and the verdict must stand without a drawing.
        return None
