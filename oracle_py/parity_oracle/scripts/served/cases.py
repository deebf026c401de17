"""The requests that would expose a server's faults, from the model's config and what the server takes.

The model comes first, on ids where the server takes them. So a wrong prompt is never taken for a wrong model.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto

from ...backends.base import Backend
from ...backends.transformers.config import reaches, rope_switch, text_config
from ...protocol.errors import InputError
from ...protocol.request import Request
from ...protocol.served import Abilities, Prompt
from ..suite import _picture_request
from .prose import AWKWARD
from .queries import Queries, Query, conversation

SHORT = 64
# Unequal, and on both sides of the usual sizes of a page.
PROMPT_LENGTHS = (9, 16, 13, 17, 7, 24, 15, 33)
# Past 512, which is where most engines cut a prompt into chunks.
LONG = 640
SCORED_PROMPT = 256
FEW_NEW_TOKENS = 16
MOST_PROMPTS = 16


class Demand(StrEnum):
    NOTHING = auto()
    LONG_CONTEXT = auto()
    PICTURES = auto()


@dataclass
class Case:
    name: str
    purpose: str
    queries: list[Query]
    is_together: bool = False
    demand: Demand = Demand.NOTHING
    # Whether it is there to test the model's arithmetic, and not what the server makes of a prompt.
    is_sample: bool = True
    # Whether enough of its tokens have logprobs to repay the backward passes.
    is_dense: bool = True
    # The name and the words of what is wrong, if this case fails after the first has passed.
    suspect: tuple[str, str] | None = None


def trial_prompts(queries: Queries) -> list[Prompt]:
    words = queries.words(6)
    prompts = [queries.of_ids(words, 1).question.prompt]
    if queries.tokenizer:
        prompts.append(queries.spelt(words))
    if queries.processor:
        with suppress(InputError):
            prompts.append(queries.of_chat(conversation(("user", queries.spelt(words))), 1).question.prompt)
    return prompts


class Cases:
    def __init__(self, backend: Backend, queries: Queries, abilities: Abilities, most_tokens: int) -> None:
        self._config, self._queries, self._abilities = backend.config, queries, abilities
        routes = {form: route for form in ("ids", "text", "chat") if (route := getattr(abilities, form))}
        self.form = max(routes, key=lambda form: -1 if routes[form].top is None else routes[form].top)
        own = getattr(text_config(backend.config), "max_position_embeddings", None)
        # Some servers keep one place free.
        self._context = min(size for size in (own, abilities.model.context, most_tokens) if size and size > 0) - 1
        self._switch = rope_switch(backend.config)
        self._room = min(self._context, self._switch or self._context)
        self._markers = self._query(queries.words(8), 0).length - 8
        self.short = min(SHORT, self._room - self._markers)
        if self.short < 8:
            raise InputError(f"a context of {self._room + 1} tokens leaves no room for a prompt. Give the server more.")
        self.unexercised: list[str] = []

    def _query(self, words: list[int], new_tokens: int) -> Query:
        if self.form == "ids":
            return self._queries.of_ids(words, new_tokens)
        text = self._queries.spelt(words)
        if self.form == "text":
            return self._queries.of_text(text, new_tokens)
        return self._queries.of_chat(conversation(("user", text)), new_tokens)

    def _within(self, room: int, queries: list[Query]) -> list[Query]:
        for query in queries:
            query.question.new_tokens -= max(0, query.length - room)
        return [query for query in queries if query.question.new_tokens > 0]

    def _short_queries(self, count: int) -> list[Query]:
        lengths = [max(2, length * self.short // SHORT) for length in PROMPT_LENGTHS * count][:count]
        return self._within(self._room, [self._query(self._queries.words(n), self.short - n) for n in lengths])

    def more(self, number: int) -> Case:
        return Case(f"more.{number}", "more short prompts", self._short_queries(MOST_PROMPTS), is_together=True)

    def _shared_prefix(self) -> Case:
        """A cache's block must be found by all that comes before it, and only as far as two prompts agree."""
        unit = self.short // 4
        first, other = self._queries.words(3 * unit), self._queries.words(3 * unit)
        prompts = [first, first[: 2 * unit + 3] + other[2 * unit + 3 :], other[:unit] + first[unit:], first[:-5]]
        queries = self._within(self._room, [self._query(words, 2 * unit) for words in prompts if words])
        suspect = ("prefix-cache", "the prefix cache is wrong: only prompts that share tokens with an earlier one fail")
        return Case("shared_prefix", "prompts that start alike", queries, is_dense=False, suspect=suspect)

    def _scored_prompts(self) -> Case:
        length = min(SCORED_PROMPT, self._room - 1)
        queries = [self._queries.of_ids(self._queries.words(length), 1) for _ in range(2)]
        for query in queries:
            query.question.scores_prompt = True
        suspect = ("prompt-logprobs", "only a prompt's own logprobs are wrong: those of new tokens passed")
        return Case("prompts", "the logprobs of two prompts", queries, demand=Demand.LONG_CONTEXT, suspect=suspect)

    def _long(self, name: str, purpose: str, prompt: int, room: int) -> Case:
        queries = self._within(room, [self._query(self._queries.words(prompt - self._markers), SHORT)])
        suspect = ("long-context", f"only a long context is wrong: requests of {self.short} tokens passed")
        return Case(name, purpose, queries, demand=Demand.LONG_CONTEXT, is_dense=False, suspect=suspect)

    def _long_cases(self) -> Iterator[Case]:
        longest = min(LONG, self._room)
        if longest >= 2 * SHORT + self._markers:
            yield self._long("long", f"a prompt of {longest - SHORT} tokens", longest - SHORT, self._room)
        else:
            longest = self.short
        bounds = {f"the {title} of {size} tokens": size for title, size in reaches(self._config).items()}
        bounds |= {f"the RoPE switch at {self._switch} tokens": self._switch} if self._switch else {}
        for at, (title, size) in enumerate(bounds.items()):
            prompt = max(size, self._markers) + max(8, size // 16)
            if size + FEW_NEW_TOKENS <= longest:
                continue
            if prompt + 2 <= self._context:
                name = "past_rope_switch" if size == self._switch else "past_window" + f".{at}" * bool(at)
                yield self._long(name, f"a prompt past {title}", prompt, self._context)
            else:
                self.unexercised.append(f"{title} (the context has only {self._context + 1})")

    def _chats(self, requests: list[Request], new_tokens: int = FEW_NEW_TOKENS) -> list[Query]:
        """A template may refuse a role."""
        queries = []
        for request in requests:
            with suppress(InputError):
                queries.append(self._queries.of_chat(request, new_tokens))
        return queries

    def _prompt_cases(self) -> Iterator[Case]:
        queries, abilities = self._queries, self._abilities

        def some(count: int) -> str:
            return queries.spelt(queries.words(count))

        texts = [*filter(queries.knows, AWKWARD), some(12)] if queries.tokenizer else []
        if abilities.text:
            made = [queries.of_text(text, FEW_NEW_TOKENS // 2) for text in texts]
        else:
            made = self._chats([conversation(("user", text)) for text in texts if abilities.chat], FEW_NEW_TOKENS // 2)
        suspect = ("tokenisation", "the server splits a text into other tokens: the model itself passed")
        yield Case("tokenisation", "texts that tokenizers differ on", made, is_sample=False, suspect=suspect)
        if not queries.processor:
            return
        turns = [
            [("user", some(10))],
            [("system", some(6)), ("user", some(8))],
            [("user", some(6)), ("assistant", some(6)), ("user", some(6))],
        ]
        made = self._chats([conversation(*one) for one in turns if abilities.chat])
        suspect = ("chat-template", "the chat template is not the checkpoint's: the model itself passed")
        yield Case("chat_template", "conversations, for the chat template", made, is_sample=False, suspect=suspect)

    def _picture_cases(self) -> Iterator[Case]:
        suspect = ("pictures", "only prompts with a picture are wrong: the text model passed")
        for name, count in (("one_picture", 1), ("two_pictures", 2)) if self._queries.takes_pictures else ():
            made = self._chats([_picture_request(count)], 2 * FEW_NEW_TOKENS)
            yield Case(name, name.replace("_", " "), made, demand=Demand.PICTURES, is_sample=False, suspect=suspect)

    def _custom(self, request: Request, new_tokens: int) -> Case:
        if self._abilities.chat:
            query = self._queries.of_chat(request, new_tokens)
        elif self._abilities.text and not request.pictures:
            query = self._queries.of_text(request.plain_conversation[0]["content"], new_tokens)
        else:
            raise InputError("the server, or the checkpoint, takes no such --prompt or --image. Leave them out.")
        if not self._within(self._context, [query]):
            raise InputError(f"--prompt and --image fill the context of {self._context + 1} tokens. Give less.")
        return Case("custom", "your own --prompt and --image", [query], is_sample=False)

    def planned(self, request: Request | None, new_tokens: int | None) -> list[Case]:
        count = len(PROMPT_LENGTHS)
        suspect = ("concurrent-requests", "requests disturb each other: those that were sent one at a time passed")
        first = Case("alone", "short prompts, one at a time", self._short_queries(count))
        later = [
            Case("together", "short prompts, all at once", self._short_queries(count), True, suspect=suspect),
            self._shared_prefix(),
            *([self._scored_prompts()] if self._abilities.scores_prompts else []),
            *self._long_cases(),
        ]
        # A wrong template is common, and cheap to find.
        cases = [first, *self._prompt_cases(), *later, *(self._picture_cases() if self._abilities.chat else ())]
        for case in cases:
            case.queries = self._within(self._context, case.queries)
        if hasattr(self._config, "vision_config") and not (self._abilities.chat and self._queries.takes_pictures):
            self.unexercised.append("pictures (the checkpoint has no processor for them, or the server takes no chat)")
        cases += [self._custom(request, new_tokens or SHORT)] if request else []
        reason = "the server or the checkpoint takes no such prompt, or the context is too short"
        self.unexercised += [f"{case.purpose} ({reason})" for case in cases if not case.queries]
        return [case for case in cases if case.queries]
