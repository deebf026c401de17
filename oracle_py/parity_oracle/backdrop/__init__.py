"""What a trace's rows stand for, so that the report's page can draw an error where it lies.

Nothing here bears on a verdict. `src/plan/backdrop.rs` has the same types.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .pictures import RebuiltPictures, Traced, rebuild

__all__ = ["Backdrop", "Traced", "describe"]

MOST_TOKENS = 16_384


@dataclass
class Backdrop:
    # One list for each sequence of the batch.
    tokens: list[list[str]]
    pictures: RebuiltPictures | None


def _spelled(ids: Tensor, tokenizer: Any) -> list[list[str]]:
    """An id that the checkpoint has no text for is shown as its number."""

    def spell(token: int) -> str:
        is_known = tokenizer is not None and 0 <= token < len(tokenizer)
        return (is_known and tokenizer.decode([token])) or f"<{token}>"

    texts = {token: spell(token) for token in ids.unique().tolist()}
    return [[texts[token] for token in sequence] for sequence in ids.tolist()]


def describe(model: nn.Module, inputs: dict[str, Tensor], traced: list[Traced], tokenizer: Any) -> Backdrop:
    """`inputs` and `traced` are of the trace's first call."""
    ids, decoded = inputs.get("input_ids"), inputs.get("decoder_input_ids")
    tokens: list[list[str]] = []
    if ids is not None and ids.ndim == 2 and 0 < ids.numel() <= MOST_TOKENS:
        # The page knows a stage's tokens by their number, so a decoder's must not be as many.
        is_ambiguous = decoded is not None and decoded.shape[-1:] == ids.shape[-1:]
        tokens = [] if is_ambiguous else _spelled(ids.long(), tokenizer)
    return Backdrop(tokens, rebuild(model, inputs, traced))
