"""The child's job and its answers. `src/plan/served.rs` explains the fields."""

from typing import Any

from msgspec import Struct


class Question(Struct):
    # Ids, a text, or the messages of a chat.
    prompt: str | list[Any]
    new_tokens: int = 1
    scores_prompt: bool = False

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) and isinstance(self.prompt[0], dict)


class ServedModel(Struct):
    name: str
    context: int | None = None
    owner: str | None = None


class Route(Struct):
    top: int | None
    takes_extensions: bool


class Abilities(Struct):
    model: ServedModel
    ids: Route | None = None
    text: Route | None = None
    chat: Route | None = None
    scores_prompts: bool = False


class Token(Struct):
    id: int | None = None
    spelling: list[int] | None = None
    logprob: float | None = None


class Position(Struct):
    token: Token
    top: list[Token]


class Reply(Struct):
    text: str
    prompt_ids: list[int] | None
    prompt_tokens: int | None
    prompt: list[Position]
    generated: list[Position]


class Refusal(Struct):
    status: int
    reason: str


class Answers(Struct):
    replies: list[Reply]
    refusal: Refusal | None = None


class ListModels(Struct, tag=True):
    name: str
    is_stated: bool


class TryRoutes(Struct, tag=True):
    model: ServedModel
    prompts: list[str | list[Any]]


class Ask(Struct, tag=True):
    abilities: Abilities
    questions: list[Question]
    is_together: bool


class Job(Struct):
    url: str
    seconds: float
    reply_bytes: int
    task: ListModels | TryRoutes | Ask
