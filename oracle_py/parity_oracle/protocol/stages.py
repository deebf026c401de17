"""Which stage a tensor is, and the plan of a request. `src/plan/` has the same types."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

import torch

from .row_labels import RowLabels

KEYS_AND_VALUES = ("keys", "values")
CROSS_PREFIX = "cross_"


def has_token_rows(state: str) -> bool:
    """Whether a cache's state has one row for each token, on its last axis but one."""
    return state.removeprefix(CROSS_PREFIX) in KEYS_AND_VALUES


class Holds(StrEnum):
    RESIZED = auto()
    PATCHES = auto()
    GRID = auto()
    WINDOW_INDEX = auto()
    WINDOW_BOUNDS = auto()
    FRAME_BOUNDS = auto()
    INPUT_IDS = auto()
    POSITION_IDS = auto()
    VISION_ROPE = auto()
    VISION_EMBED = auto()
    VISION_LAYER = auto()
    DEEPSTACK_FEATURE = auto()
    VISION_NORM = auto()
    MERGER = auto()
    FEATURES = auto()
    EMBEDDINGS = auto()
    LAYER = auto()
    CACHED_KEY = auto()
    CACHED_VALUE = auto()
    DEEPSTACK_SUM = auto()
    LOGITS = auto()
    # A tensor that keeps the name that its trace gives it.
    NAMED = auto()


class Role(StrEnum):
    """What a named tensor is to the model."""

    INPUT = auto()
    MODULE = auto()
    HEAD = auto()
    STATE = auto()
    OUTPUT = auto()
    TOKENS = auto()


@dataclass(frozen=True)
class Stage:
    holds: Holds
    # Which picture or layer, where there are several.
    index: int = 0
    # The forward call: 0 for the prompt.
    step: int = 0
    role: Role | None = None
    name: str = ""

    @staticmethod
    def named(role: Role, name: str, step: int) -> "Stage":
        return Stage(Holds.NAMED, step=step, role=role, name=name)


GRID = Stage(Holds.GRID)
WINDOW_INDEX = Stage(Holds.WINDOW_INDEX)
WINDOW_BOUNDS = Stage(Holds.WINDOW_BOUNDS)
FRAME_BOUNDS = Stage(Holds.FRAME_BOUNDS)
INPUT_IDS = Stage(Holds.INPUT_IDS)
POSITION_IDS = Stage(Holds.POSITION_IDS)
VISION_ROPE = Stage(Holds.VISION_ROPE)


@dataclass
class TokenMargin:
    """How a token that the port chose stands by the truth's scores. `src/plan/reference.rs` explains the fields."""

    index: int
    token: int
    best: int
    best_score: float
    shortfall: float
    noise: float
    dtype: torch.dtype


@dataclass
class Part:
    """One request's rows of a flat step's tensor. `src/plan/part.rs` explains the fields."""

    request: int
    step: int
    shape: list[int]
    axis: int
    rows: list[int]
    positions: list[int]


@dataclass
class PlannedStage:
    id: Stage
    depends: tuple[Stage, ...] = ()
    # The modules whose output reaches this stage before it reaches any other.
    modules: list[str] = field(default_factory=list)
    part: Part | None = None
    addend: str | None = None


@dataclass
class Gaps:
    """What a request leaves open even if every one of its stages passes."""

    coarse: bool = False
    uncovered: list[str] = field(default_factory=list)
    trusted: list[str] = field(default_factory=list)
    missing_outputs: list[str] = field(default_factory=list)
    unexercised_config: list[str] = field(default_factory=list)
    unexercised: list[str] = field(default_factory=list)
    can_decode: bool = False


@dataclass
class RequestPlan:
    stages: list[PlannedStage]
    gaps: Gaps
    row_labels: RowLabels | None = None
