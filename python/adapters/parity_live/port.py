"""What a runtime's package gives from `open_port(job)`, so that it can be driven and hunted."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# One forward call. It takes numpy arrays by the names of `forward`'s arguments, and the state that the last call
# returned, which is None for a new request. It returns tensors that are named as in a trace, and the next state.
Step = Callable[[dict[str, Any], Any], tuple[dict[str, Any], Any]]


@dataclass
class Facts:
    versions: dict[str, str] = field(default_factory=dict)
    # What was assumed or found, a sentence each.
    changes: list[str] = field(default_factory=list)
    # What it computes in, and a map's text, where its tensors do not tell.
    dtype: str | None = None
    map: str = ""
    # The kinds of input that it does not take, as `--without` names them.
    without: list[str] = field(default_factory=list)
    most_tokens: int | None = None
    most_sequences: int | None = None
    # Whether a new process is a port that has run nothing yet.
    can_restart: bool = True


@dataclass
class Port:
    step: Step
    facts: Facts


class StepFailedError(Exception):
    """A failure in words that are already fit for a report. They follow "the port"."""
