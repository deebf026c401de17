"""What is asked of a server, and the messages about it. `src/plan/served.rs` explains the fields."""

from dataclasses import dataclass
from typing import Any

import torch

from .limits import Limits
from .messages import Message
from .request import Request

# Ids, a text, or the messages of a chat.
Prompt = str | list[Any]


@dataclass
class Question:
    prompt: Prompt
    new_tokens: int
    scores_prompt: bool = False


@dataclass
class ServedModel:
    context: int | None


@dataclass
class Route:
    top: int | None


@dataclass
class Abilities:
    model: ServedModel
    ids: Route | None
    text: Route | None
    chat: Route | None
    scores_prompts: bool


@dataclass
class ListedToken:
    id: int | None
    spelling: list[int] | None
    logprob: float | None


@dataclass
class Position:
    token: ListedToken
    top: list[ListedToken]


@dataclass
class Reply:
    text: str
    prompt_ids: list[int] | None
    prompt_tokens: int | None
    prompt: list[Position]
    generated: list[Position]


@dataclass(frozen=True)
class Arithmetic:
    dtype: torch.dtype
    inputs: str | None = None
    attention: str | None = None


@dataclass
class ServerLimits:
    theta: float
    least_gain_f16: float
    least_ruled_out: float
    least_noise: float
    lowest_logprob: float
    spelling_lead: float
    router_tie: float
    format_reach: float


# To a model.


class OpenServer(Message):
    limits: Limits
    server_limits: ServerLimits


# To a server's oracle.


class TrialPrompts(Message):
    pass


class PlanServer(Message):
    abilities: Abilities
    request: Request | None
    new_tokens: int | None
    most_tokens: int
    budget: int


class NextCase(Message):
    may_sample_on: bool


class ReadReplies(Message):
    replies: list[Reply]


class ReadChosen(Message):
    questions: list[Question]
    replies: list[Reply]


class AskStanding(Message):
    pass


# To one case's replies.


class AskGiven(Message):
    pass


class UnderArithmetic(Message):
    arithmetic: Arithmetic


class RecogniseWeights(Message):
    adopts: bool


class OpenReplies(Message):
    arithmetic: Arithmetic


class ExplainPrompt(Message):
    pass


class Locate(Message):
    pass
