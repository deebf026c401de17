"""What else a server may have made of a text or a conversation, and how that differs from the checkpoint's ids."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jinja2
import torch

from ...scripts.served.queries import Queries, Query
from ..hypotheses.differences import Difference, describe_ids

TEMPLATE = "the chat template is not the checkpoint's"
SHOWN_CHARACTERS = 160
Turns = list[dict[str, Any]]

# What servers fall back on: each turn, and then the start of the answer.
OTHER_TEMPLATES = {
    "plain ChatML": ("<|im_start|>{role}\n{content}<|im_end|>\n", "<|im_start|>assistant\n"),
    "Llama 3's": (
        "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "Zephyr's": ("<|{role}|>\n{content}<|endoftext|>\n", "<|assistant|>\n"),
    "Phi-3's": ("<|{role}|>\n{content}<|end|>\n", "<|assistant|>\n"),
    "lines of `role: content`": ("{role}: {content}\n", "assistant:"),
    "the contents alone": ("{content}", ""),
}


@dataclass
class OtherPrompts:
    name: str
    detail: str
    # One for each query.
    prompts: list[list[int]]


def _other_texts(processor: Any) -> Iterator[tuple[str, Callable[[Turns, Turns], str]]]:
    """Each gets the turns as the checkpoint's template takes them, and as plain text."""

    def own(turns: Turns, **options: Any) -> str:
        return str(processor.apply_chat_template(turns, tokenize=False, **{"add_generation_prompt": True} | options))

    def with_system(turns: Turns, _: Turns) -> str:
        text = "You are a helpful assistant."
        content = text if isinstance(turns[0]["content"], str) else [{"type": "text", "text": text}]
        return own(turns if turns[0]["role"] == "system" else [{"role": "system", "content": content}, *turns])

    def foreign(turn: str, start: str, _: Turns, plain: Turns) -> str:
        return "".join(turn.format(**one) for one in plain) + start

    yield "the start of the assistant's turn is missing", lambda turns, _: own(turns, add_generation_prompt=False)
    yield "its last line break is missing", lambda turns, _: own(turns).rstrip("\n")
    yield "it ends in an extra line break", lambda turns, _: own(turns) + "\n"
    yield "it drops the system message", lambda turns, _: own([one for one in turns if one["role"] != "system"])
    yield "it keeps only the last message", lambda turns, _: own(turns[-1:])
    yield "it adds the system prompt 'You are a helpful assistant.'", with_system
    for is_on in (True, False):
        text = partial(lambda is_on, turns, _: own(turns, enable_thinking=is_on), is_on)
        yield f"`enable_thinking` is {str(is_on).lower()}", text
    for title, parts in OTHER_TEMPLATES.items():
        yield f"it is {title}", partial(foreign, *parts)


def _variants(maker: Queries, queries: list[Query]) -> Iterator[OtherPrompts]:
    tokenizer, own = maker.tokenizer, [query.prompts[0] for query in queries]
    bos, eos = (tokenizer.bos_token_id, tokenizer.eos_token_id) if tokenizer else (None, None)
    if bos is not None and own[0][0] == bos:
        yield OtherPrompts("bos-twice", "the prompt starts with BOS twice", [[bos, *ids] for ids in own])
        yield OtherPrompts("bos-missing", "the prompt does not start with BOS", [ids[1:] for ids in own])
    elif bos is not None:
        detail = "the prompt starts with BOS, and the checkpoint's has none"
        yield OtherPrompts("bos-added", detail, [[bos, *ids] for ids in own])
    if eos is not None:
        yield OtherPrompts("eos-added", "an end token is added to the prompt", [[*ids, eos] for ids in own])
    requests = [query.request for query in queries if query.request and not query.request.pictures]
    for detail, text in _other_texts(maker.processor) if requests else ():
        turns = [(one.conversation if maker.takes_pictures else one.plain_conversation) for one in requests]
        try:
            texts = [text(own, one.plain_conversation) for own, one in zip(turns, requests, strict=True)]
        except jinja2.TemplateError:
            continue
        for has_markers in (False, True):
            prompts = tokenizer(texts, add_special_tokens=has_markers)["input_ids"]
            yield OtherPrompts("chat-template", f"{TEMPLATE}: {detail}", prompts)


def other_prompts(maker: Queries, queries: list[Query]) -> Iterator[OtherPrompts]:
    """Each different one once."""
    seen = [[query.prompts[0] for query in queries]]
    for variant in _variants(maker, queries) if not queries[0].question.scores_prompt else ():
        if variant.prompts not in seen and all(ids and max(ids) < maker.vocabulary_size for ids in variant.prompts):
            seen.append(variant.prompts)
            yield variant


def _kind(query: Query) -> Difference:
    if query.request and query.request.pictures:
        return Difference("placeholder-count", "a prompt with a picture is not the processor's")
    if query.request:
        return Difference("chat-template", TEMPLATE)
    if isinstance(query.question.prompt, str):
        return Difference("tokenisation", "the tokenisation is not the checkpoint's")
    return Difference("prompt-text", "the server does not take a prompt's ids as they are")


def by_ids(maker: Queries, query: Query, ids: list[int]) -> Difference:
    tokenizer, kind = maker.tokenizer, _kind(query)
    found = describe_ids(torch.tensor(ids), torch.tensor(query.prompts[0]), tokenizer)
    if found and found.name not in ("prompt-text", "markers-missing"):
        return found
    if found or not tokenizer or max(ids) >= len(tokenizer):
        return Difference(kind.name, f"{kind.detail}: {found.detail if found else 'its ids are others'}")
    has, wants = (tokenizer.decode(one)[:SHOWN_CHARACTERS] for one in (ids, query.prompts[0]))
    return Difference(kind.name, f"{kind.detail}: the prompt starts {has!r}, and should start {wants!r}")


def by_count(query: Query, count: int, is_tokenizer_right: bool) -> Difference:
    kind = _kind(query)
    subject = kind.detail
    if kind.name == "chat-template" and not is_tokenizer_right:
        subject = "the chat template, or else the tokenisation, is not the checkpoint's"
    return Difference(kind.name, f"{subject}: a prompt of {len(query.prompts[0])} tokens has {count} on the server")
