"""Finds out what a server takes, and puts questions to it in that form."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from parity_child import InputError, RuntimeFailedError

from . import replies
from .connection import Connection, MalformedError, RefusedError
from .messages import Abilities, Answers, Question, Refusal, Reply, Route, ServedModel

# vLLM, SGLang and llama-server each ignore the others' keys. A penalty may come from the server's own defaults.
EXTENSIONS = {
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,
}
# From the most that a server may give to the least.
ROUTES = [Route(top, takes_extensions) for top in (20, 5, 1, 0, None) for takes_extensions in (True, False)]
TRIAL_TOKENS = 4
AT_ONCE = 8
SHOWN_MODELS = 8


def _path(question: Question) -> str:
    return "chat/completions" if question.is_chat else "completions"


def _field(question: Question) -> str:
    """Of `Abilities`."""
    return "chat" if question.is_chat else "text" if isinstance(question.prompt, str) else "ids"


def _body(model: ServedModel, route: Route, question: Question) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model.name, "max_tokens": question.new_tokens, "temperature": 0}
    body["messages" if question.is_chat else "prompt"] = question.prompt
    if route.top is not None:
        body |= {"logprobs": True, "top_logprobs": route.top} if question.is_chat else {"logprobs": route.top}
    if question.scores_prompt:
        body |= {"echo": True} | ({"prompt_logprobs": route.top} if route.takes_extensions else {})
    return body | (EXTENSIONS if route.takes_extensions else {})


class Client:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def model(self, name: str, is_stated: bool) -> ServedModel:
        """The server's only model, or else the one of that name. It need not list any."""
        try:
            listing = self._connection.ask("models")
        except MalformedError:
            return ServedModel(name)
        except RefusedError as refused:
            if refused.lacks_route or refused.is_of_the_request:
                return ServedModel(name)
            raise RuntimeFailedError(f"{self._connection.url}{refused}. Try again when it is well.") from None
        listed = listing.get("data") if isinstance(listing, dict) else None
        entries = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
        models = {one["id"]: one for one in entries if isinstance(one.get("id"), str)}
        if not is_stated and name not in models and models:
            alike = [one for one in models if one.rpartition("/")[2].lower() == name.rpartition("/")[2].lower()]
            if len(models) > 1 and len(alike) != 1:
                shown = self._connection.cleaned(", ".join(list(models)[:SHOWN_MODELS]))
                raise InputError(f"the server has {len(models)} models: {shown}. Name one with --served-model.")
            name = (alike or list(models))[0]
        entry = models.get(name, {})
        meta = entry["meta"] if isinstance(entry.get("meta"), dict) else {}
        sizes = [entry.get("max_model_len"), entry.get("context_length"), meta.get("n_ctx")]
        context = min((size for size in sizes if type(size) is int and 0 < size < 1 << 31), default=None)
        owner = self._connection.cleaned(entry["owned_by"]) if isinstance(entry.get("owned_by"), str) else None
        # The name goes into the report, and back to the server.
        return ServedModel(name if is_stated else self._connection.cleaned(name), context, owner)

    def _reply(self, model: ServedModel, route: Route, question: Question, has_logprobs: bool) -> Reply:
        return replies.read(
            self._connection.ask(_path(question), _body(model, route, question)), question, has_logprobs
        )

    def _route(self, model: ServedModel, question: Question) -> Route | RefusedError:
        for route in ROUTES:
            try:
                reply = self._reply(model, route, question, has_logprobs=False)
            except MalformedError as problem:
                raise self._connection.malformed(_path(question), problem) from None
            except RefusedError as refused:
                if not (refused.lacks_route or refused.is_of_the_request):
                    raise RuntimeFailedError(f"{self._connection.url}{refused}. Try again when it is well.") from None
                if refused.lacks_route or route is ROUTES[-1]:
                    return refused
                continue
            # An answer that ends at once shows nothing either way.
            has_none = all(one.token.logprob is None for one in reply.generated) and bool(reply.text or reply.generated)
            return Route(None, route.takes_extensions) if has_none else route
        raise AssertionError("the last route returns")

    def abilities(self, model: ServedModel, prompts: list[str | list[Any]]) -> Abilities:
        """`prompts` has one of each form that the checkpoint can make."""
        abilities, refusals = Abilities(model), []
        for prompt in prompts:
            question = Question(prompt, TRIAL_TOKENS)
            route = self._route(model, question)
            if isinstance(route, RefusedError):
                refusals.append(str(route))
                continue
            setattr(abilities, _field(question), route)
            if _field(question) == "ids" and route.top is not None:
                with suppress(MalformedError, RefusedError):
                    self._reply(model, route, Question(prompt, 1, scores_prompt=True), has_logprobs=True)
                    abilities.scores_prompts = True
        if len(refusals) == len(prompts):
            raise InputError(
                f"{self._connection.url} completes no prompt: {'; '.join(dict.fromkeys(refusals))}. "
                "Check --url, which usually ends in /v1, and --served-model."
            )
        return abilities

    def answers(self, abilities: Abilities, questions: list[Question], is_together: bool) -> Answers:
        def answer(question: Question) -> Reply:
            route: Route = getattr(abilities, _field(question))
            try:
                return self._reply(abilities.model, route, question, has_logprobs=route.top is not None)
            except MalformedError as problem:
                raise self._connection.malformed(_path(question), problem) from None

        if is_together:
            self._connection.allow_for_a_queue()
        try:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                return Answers(list(pool.map(answer, questions) if is_together else map(answer, questions)))
        except RefusedError as refused:
            return Answers([], Refusal(refused.status, str(refused)))
