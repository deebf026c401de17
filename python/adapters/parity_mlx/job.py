"""What the parent process asks for."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity_child import InputError

LONGEST_CAUSE = 300


@contextmanager
def refusing(what: str, remedy: str) -> Iterator[None]:
    """mlx-vlm has no error types of its own: these are the ones that a wrong config or request raises."""
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        cause = cause if len(cause) <= LONGEST_CAUSE else f"{cause[:LONGEST_CAUSE]} [...]"
        raise InputError(f"cannot {what}: {cause}. {remedy}") from error


@dataclass(frozen=True)
class Request:
    conversation: list[dict[str, Any]]
    pictures: list[str]
    video: list[str]
    fps: float
    patch_cap: int | None
    max_new_tokens: int
    end_tokens: list[int]
    out: str


@dataclass(frozen=True)
class Job:
    family: str
    folder: str
    dtype: str
    max_patches: int | None
    scratch: str
    result: str
    requests: list[Request]

    @classmethod
    def read(cls, path: str) -> "Job":
        fields = json.loads(Path(path).read_text())
        return cls(**{**fields, "requests": [Request(**request) for request in fields["requests"]]})
