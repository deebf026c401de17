"""What a model is asked: the prompt and its media, before any processor has seen them."""

from dataclasses import dataclass
from enum import Enum
from typing import Any


class File(bytes):
    """A picture or a sound, as it is stored."""


class Tokenisation(Enum):
    """The two right ways to tokenise. `backends/transformers/tokenising.py` explains them."""

    REBUILT = "transformers' own pipeline"
    AS_FILED = "tokenizer.json"


@dataclass
class Request:
    # The messages with their content as lists of parts, and as plain text.
    conversation: list[dict[str, Any]]
    plain_conversation: list[dict[str, Any]]
    pictures: list[File]
    video: list[File]
    fps: float
    patch_cap: int | None = None
    audio: File | None = None
    tokenisation: Tokenisation = Tokenisation.REBUILT
