"""A question to a server, with the model's inputs that it should lead to."""

import base64
import io
import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jinja2
import PIL.Image
import torch
from torch import Tensor

from ...backends.base import Backend
from ...backends.transformers.config import text_config
from ...backends.transformers.processing import PICTURE_LIBRARIES, run_processor
from ...backends.transformers.tokenising import tokenising
from ...protocol.errors import InputError
from ...protocol.request import File, Request, Tokenisation
from ...protocol.served import Question
from .prose import prose

CHARACTERS_PER_TOKEN = 8


@dataclass
class Query:
    question: Question
    # Each right way to tokenise it, if they differ.
    prompts: list[list[int]]
    # The model's other inputs, as each library that resizes pictures makes them.
    media: list[dict[str, Tensor]] = field(default_factory=lambda: [{}])
    # For a chat.
    request: Request | None = None

    @property
    def length(self) -> int:
        return max(map(len, self.prompts)) + self.question.new_tokens


def media_of(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """What has a value for each token is made anew, for the prompt with its answer."""
    return {name: value for name, value in inputs.items() if value.shape != inputs["input_ids"].shape}


def _distinct(prompts: list[list[int]]) -> list[list[int]]:
    return [list(prompt) for prompt in dict.fromkeys(map(tuple, prompts))]


def _as_url(file: File) -> dict[str, Any]:
    kind = PIL.Image.open(io.BytesIO(file)).get_format_mimetype()
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{base64.b64encode(file).decode()}"}}


def conversation(*turns: tuple[str, str]) -> Request:
    parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    return Request(parts, [{"role": role, "content": text} for role, text in turns], [], [], 0.0)


class Queries:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._chance = backend, random.Random(0)
        self.vocabulary_size: int = text_config(backend.config).vocab_size
        tokenizer = backend.tokenizer
        # transformers makes an empty tokenizer for a checkpoint that has none.
        has_words = tokenizer is not None and len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1
        self.tokenizer: Any = tokenizer if has_words else None
        configs = (backend.config, text_config(backend.config))
        named = [value for config in configs for key, value in vars(config).items() if key.endswith(("_id", "_index"))]
        self._special = {token for value in named for token in (value if isinstance(value, list) else [value])}
        self._special |= set(tokenizer.added_tokens_decoder) if has_words else set()

    @cached_property
    def processor(self) -> Any:
        """`None` where the checkpoint has no chat template."""
        if self.tokenizer is None:
            return None
        try:
            processor = self._backend.processors.load()
        except (OSError, ValueError, TypeError, KeyError, ImportError):
            processor = self.tokenizer
        return next((one for one in (processor, self.tokenizer) if getattr(one, "chat_template", None)), None)

    @property
    def takes_pictures(self) -> bool:
        return hasattr(self.processor, "image_processor")

    def knows(self, text: str) -> bool:
        """Whether the model has tokens for it."""
        if self.tokenizer is None:
            return False
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return bool(ids) and self.tokenizer.unk_token_id not in ids and max(ids) < self.vocabulary_size

    def words(self, count: int) -> list[int]:
        """New ones each time, with no marker among them."""
        text = prose(self._chance, count * CHARACTERS_PER_TOKEN)
        if self.knows(text):
            ids: list[int] = self.tokenizer(text, add_special_tokens=False)["input_ids"]
            return ids[:count]
        size = min(self.vocabulary_size, len(self.tokenizer)) if self.tokenizer else self.vocabulary_size
        return self._chance.choices([token for token in range(size) if token not in self._special], k=count)

    def spelt(self, words: list[int]) -> str:
        return str(self.tokenizer.decode(words)).strip() or "a"

    def of_ids(self, words: list[int], new_tokens: int) -> Query:
        bos = self.tokenizer.bos_token_id if self.tokenizer else None
        has_bos = bos is not None and self.tokenizer("a")["input_ids"][:1] == [bos] and bos < self.vocabulary_size
        ids = [bos, *words[:-1]] if bos is not None and has_bos and len(words) > 1 else words
        return Query(Question(ids, new_tokens), [ids])

    def of_text(self, text: str, new_tokens: int) -> Query:
        prompts = []
        for way in Tokenisation:
            with tokenising(self.tokenizer, way):
                prompts.append(self.tokenizer(text)["input_ids"])
        return Query(Question(text, new_tokens), _distinct(prompts))

    def of_chat(self, request: Request, new_tokens: int) -> Query:
        if request.pictures and not self.takes_pictures:
            raise InputError("this model takes no pictures. Leave out --image.")
        try:
            made = [run_processor(self.processor, replace(request, tokenisation=way)) for way in Tokenisation]
        except (jinja2.TemplateError, ValueError, TypeError, IndexError) as error:
            raise InputError(f"the model's processor does not take this --image and --prompt ({error}).") from error
        prompts = _distinct([inputs["input_ids"][0].tolist() for inputs in made])
        if not self.takes_pictures:
            return Query(Question(request.plain_conversation, new_tokens), prompts, request=request)
        urls = map(_as_url, request.pictures)
        messages = [
            turn | {"content": [next(urls) if part["type"] == "image" else part for part in turn["content"]]}
            for turn in request.conversation
        ]
        libraries = PICTURE_LIBRARIES if request.pictures else ()
        media = [media_of(self._backend.processors.run(request, library)) for library in libraries] or [{}]
        is_same = all(torch.equal(value, media[-1][name]) for name, value in media[0].items())
        return Query(Question(messages, new_tokens), prompts, media[:1] if is_same else media, request)
