"""Reads a completion in any server's dialect, and refuses one that contradicts itself."""

import math
import re
from typing import Any, TypeVar

from .connection import MalformedError
from .messages import Position, Question, Reply, Token

T = TypeVar("T")

_BY_ID = re.compile(r"token_id:([0-9]{1,9})")
# JSON has no infinity. This is OpenAI's value for the impossible.
IMPOSSIBLE = -9999.0
# Rounding may leave a certain token's logprob just above 0.
HIGHEST_LOGPROB = 0.01
MOST_LISTED = 32
# llama-server lists no token that ends within a character, so an answer's last few may leave no trace.
UNLISTED_AT_THE_END = 8


def _checked(value: Any, kind: type[T], name: str) -> T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise MalformedError(f"is malformed: `{name}` is missing, or of the wrong type")
    return value


def _id(value: Any) -> int:
    if not 0 <= _checked(value, int, "a token's id") < 1 << 31:
        raise MalformedError("is malformed: a token's id is out of range")
    return int(value)


def _logprob(value: Any) -> float:
    is_number = isinstance(value, float) or (type(value) is int and abs(value) < 1 << 63)
    if not is_number or math.isnan(value) or value > HIGHEST_LOGPROB:
        raise MalformedError("is malformed: a logprob is NaN, above 0, or no number")
    return max(float(value), IMPOSSIBLE)


def _named(name: Any, logprob: float | None) -> Token:
    if by_id := _BY_ID.fullmatch(_checked(name, str, "token")):
        return Token(int(by_id[1]), None, logprob)
    return Token(None, list(name.encode(errors="replace")), logprob)


def _entry(entry: Any) -> Token:
    """In the chat form, which llama-server also uses for a completion."""
    logprob = _logprob(_checked(entry, dict, "a token's entry").get("logprob"))
    token = _named(entry.get("token", ""), logprob)
    if (given := entry.get("id", entry.get("token_id"))) is not None:
        token.id = _id(given)
    # vLLM spells "token_id:5" itself there.
    if entry.get("bytes") and token.spelling is not None:
        token.spelling = _checked(entry["bytes"], list, "bytes")
        if not all(type(byte) is int and 0 <= byte < 256 for byte in token.spelling):
            raise MalformedError("is malformed: `bytes` holds something else")
    return token


def _top(listed: Any) -> list[Token]:
    if isinstance(listed, dict):
        tokens = [_named(name, _logprob(logprob)) for name, logprob in listed.items()]
    else:
        tokens = [_entry(entry) for entry in _checked(listed or [], list, "top_logprobs")]
    return sorted(tokens, key=lambda token: -(token.logprob or 0))[:MOST_LISTED]


def _positions(logprobs: Any, may_echo: bool) -> list[Position]:
    if _checked(logprobs or {}, dict, "logprobs").get("content") is not None:
        entries = _checked(logprobs["content"], list, "logprobs.content")
        if may_echo and entries and isinstance(entries[0], dict) and entries[0].get("logprob") is None:
            return [Position(Token(), []), *_positions({"content": entries[1:]}, False)]
        return [Position(_entry(entry), _top(entry.get("top_logprobs"))) for entry in entries]
    if not logprobs or not logprobs.get("tokens"):
        return []
    names, own = (_checked(logprobs.get(name), list, f"logprobs.{name}") for name in ("tokens", "token_logprobs"))
    tops = _checked(logprobs.get("top_logprobs") or [None] * len(names), list, "logprobs.top_logprobs")
    if not len(names) == len(own) == len(tops):
        raise MalformedError("is malformed or cut off: the lists in `logprobs` have different lengths")
    # Nothing predicts a prompt's first token.
    values = [None if may_echo and at == 0 and value is None else _logprob(value) for at, value in enumerate(own)]
    return [Position(_named(name, value), _top(top)) for name, value, top in zip(names, values, tops, strict=True)]


def _prompt_position(listed: Any) -> Position:
    """vLLM's `prompt_logprobs` has the prompt's own token among the others, by id."""
    top = []
    for name, value in _checked(listed or {}, dict, "prompt_logprobs").items():
        if not re.fullmatch("[0-9]{1,9}", name):
            raise MalformedError("is malformed: `prompt_logprobs` is not keyed by id")
        top.append(Token(int(name), None, _logprob(value.get("logprob") if isinstance(value, dict) else value)))
    return Position(Token(), top[:MOST_LISTED])


def _ids(value: Any) -> list[int] | None:
    return [_id(one) for one in _checked(value, list, "a list of ids")] if value else None


def _count(usage: Any, name: str) -> int | None:
    count = usage.get(name) if isinstance(usage, dict) else None
    return count if type(count) is int and 0 < count < 1 << 31 else None


def _omits_parts_of_characters(generated: list[Position], text: str, missing: int) -> bool:
    """llama-server does. The next token's entry then has the bytes of both."""
    if not all(one.token.id is not None and one.token.spelling is not None for one in generated):
        return False
    spelt = bytes(byte for one in generated for byte in one.token.spelling or ())
    plain = sum(byte < 128 for byte in spelt)
    is_all_there = sum(character.isascii() for character in text) <= plain
    return is_all_there and missing <= len(spelt) - plain + UNLISTED_AT_THE_END


def _check_length(generated: list[Position], text: str, stated: int | None, asked: int, has_stopped: bool) -> None:
    if len(generated) > asked:
        raise MalformedError(f"is malformed: it lists {len(generated)} new tokens, and {asked} were asked for")
    # Some servers count the end token, and do not list it.
    missing = (stated or (len(generated) if has_stopped else asked)) - len(generated) - has_stopped
    is_short = missing > 0 or (not generated and bool(text))
    if is_short and not _omits_parts_of_characters(generated, text, missing):
        raise MalformedError(f"is cut off: it has logprobs for only {len(generated)} of its new tokens")


def read(body: Any, question: Question, has_logprobs: bool) -> Reply:
    """`has_logprobs` says whether the server is known to give them, so that a reply without any is not whole."""
    choices = _checked(_checked(body, dict, "the whole").get("choices"), list, "choices")
    choice = _checked(choices[0] if choices else None, dict, "choices[0]")
    ending = choice.get("finish_reason")
    if ending in ("abort", "error", "cancelled", "content_filter"):
        raise MalformedError(f"is cut off: its `finish_reason` is `{ending}`")
    holder = _checked(choice.get("message"), dict, "message") if question.is_chat else choice
    text = _checked(holder.get("content") or "" if question.is_chat else holder.get("text"), str, "its text")
    generated, prompt = _positions(choice.get("logprobs"), question.scores_prompt), []
    usage, ids = body.get("usage"), _ids(choice.get("token_ids"))

    if question.scores_prompt:
        length, is_echoed = len(question.prompt), bool(generated) and generated[0].token.logprob is None
        prompt, generated = generated[:length] if is_echoed else [], []
        if listed := choice.get("prompt_logprobs") or body.get("prompt_logprobs"):
            prompt = [_prompt_position(one) for one in _checked(listed, list, "prompt_logprobs")]
        if len(prompt) != length or not all(one.top or one.token.logprob is not None for one in prompt[1:]):
            raise MalformedError(f"is cut off: it has no logprobs for some of the prompt's {length} tokens")
        text = ""
    elif has_logprobs or generated:
        stated = len(ids) if ids else _count(usage, "completion_tokens")
        _check_length(generated, text, stated, question.new_tokens, has_stopped=ending not in ("length", None))
        for position, token in zip(generated, ids if ids and len(ids) - len(generated) <= 1 else (), strict=False):
            position.token.id = token if position.token.id is None else position.token.id
    else:
        generated = [Position(Token(token), []) for token in (ids or [])[: question.new_tokens]]
    prompt_ids = _ids(choice.get("prompt_token_ids") or body.get("prompt_token_ids"))
    text = text.encode(errors="replace").decode()
    return Reply(text, prompt_ids, _count(usage, "prompt_tokens"), prompt, generated)
