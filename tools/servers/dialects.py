"""A completion as each server writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass
class Scored:
    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Completion:
    request: Json
    prompt: list[int]
    # For all of the prompt's tokens but the first, if they were asked for.
    prompt_scores: list[Scored]
    new: list[Scored]
    has_ended: bool
    decode: Callable[..., str]

    @property
    def is_chat(self) -> bool:
        return "messages" in self.request

    def spelt(self, token: int) -> str:
        return self.decode([token])


def _body(done: Completion, logprobs: Json | None, **more: Any) -> Json:
    text = done.decode([one.token for one in done.new], skip_special_tokens=True)
    content = {"message": {"role": "assistant", "content": text}} if done.is_chat else {"text": text}
    asked = done.request.get("logprobs")
    choice = {"index": 0, **content, "finish_reason": "stop" if done.has_ended else "length", **more}
    choice["logprobs"] = None if asked is None or asked is False else logprobs
    return {"choices": [choice], "usage": {"prompt_tokens": len(done.prompt), "completion_tokens": len(done.new)}}


def _chat_form(done: Completion, spell: Callable[[int], str], has_ids: bool = False) -> Json:
    def entry(token: int, logprob: float) -> Json:
        named = {"token": spell(token), "logprob": logprob, "bytes": list(spell(token).encode())}
        return named | ({"id": token} if has_ids else {})

    listed = [entry(one.token, one.logprob) | {"top_logprobs": [entry(*pair) for pair in one.top]} for one in done.new]
    return {"content": listed}


def _in_openais_forms(done: Completion, spell: Callable[[int], str]) -> Json:
    if done.is_chat:
        return _chat_form(done, spell)
    first, scored = ([None], done.prompt_scores + done.new) if done.request.get("echo") else ([], done.new)
    return {
        "tokens": [spell(token) for token in done.prompt[: len(first)] + [one.token for one in scored]],
        "token_logprobs": [*first, *(one.logprob for one in scored)],
        "top_logprobs": [*first, *({spell(token): logprob for token, logprob in one.top} for one in scored)],
    }


def llama(done: Completion) -> Json:
    return _body(done, _chat_form(done, done.spelt, has_ids=True))


def sglang(done: Completion) -> Json:
    return _body(done, _in_openais_forms(done, done.spelt))


def vllm(done: Completion) -> Json:
    request, about_the_prompt = done.request, dict[str, Any]()
    spell = "token_id:{}".format if request.get("return_tokens_as_token_ids") else done.spelt
    if request.get("prompt_logprobs") is not None:
        pairs = ([(one.token, one.logprob), *one.top] for one in done.prompt_scores)
        listed = [{str(token): {"logprob": logprob} for token, logprob in row} for row in pairs]
        about_the_prompt["prompt_logprobs"] = [None, *listed]
    ids = {"token_ids": [one.token for one in done.new]} if request.get("return_token_ids") else {}
    about_the_prompt |= {"prompt_token_ids": done.prompt} if ids else {}
    in_choice, on_top = ({}, about_the_prompt) if done.is_chat else (about_the_prompt, {})
    return _body(done, _in_openais_forms(done, spell), **ids, **in_choice) | on_top


def no_logprobs(done: Completion) -> Json:
    return _body(done, None)


# `hosted` also takes only chats, only OpenAI's own keys, and five logprobs at most.
DIALECTS = {"llama": llama, "vllm": vllm, "sglang": sglang, "hosted": sglang, "no-logprobs": no_logprobs}
