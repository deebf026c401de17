"""A server on loopback around a transformers model, which decodes each request with a cache of its own."""

import base64
import inspect
import io
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image
import torch
import transformers
from torch import Tensor

from .dialects import DIALECTS, Completion, Json, Scored

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
OPENAIS_KEYS = {"model", "messages", "max_tokens", "temperature", "logprobs", "top_logprobs"}


def _scored(logits: Tensor, tokens: list[int], count: int) -> list[Scored]:
    logprobs = logits.float().log_softmax(-1)
    values, ids = (part.tolist() for part in logprobs.topk(count))
    rows = zip(tokens, logprobs, ids, values, strict=True)
    return [Scored(token, float(row[token]), list(zip(top, own, strict=True))) for token, row, top, own in rows]


class Engine:
    """A fault is an edit of `model`, or another function in the place of one of the three hooks."""

    def __init__(self, folder: Path, dialect: str, dtype: str = "f32", **config: Any) -> None:
        self.dialect, self.processor = dialect, transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self._sees = self.tokenizer is not self.processor
        kind = transformers.AutoModelForImageTextToText if self._sees else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, dtype=DTYPES[dtype], **config).requires_grad_(False)
        self._cache = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        self.on_text: Callable[[str], str] = lambda text: text
        self.on_picture: Callable[[PIL.Image.Image], PIL.Image.Image] = lambda picture: picture
        # Gets the arguments of each decode step.
        self.on_decode: Callable[[Json], Json] = lambda arguments: arguments
        self.active: list[Json] = []
        self._lock = threading.Lock()

    def _inputs(self, request: Json) -> Json:
        if isinstance(prompt := request.get("prompt"), list):
            return {"input_ids": torch.tensor([prompt])}
        if prompt is not None:
            return {"input_ids": self.tokenizer(self.on_text(prompt), return_tensors="pt")["input_ids"]}
        parts = [part for turn in request["messages"] if isinstance(turn["content"], list) for part in turn["content"]]
        pictures = []
        for part in (part for part in parts if part["type"] == "image_url"):
            file = base64.b64decode(part.pop("image_url")["url"].partition(",")[2])
            pictures.append(self.on_picture(PIL.Image.open(io.BytesIO(file)).convert("RGB")))
            part["type"] = "image"
        text = self.processor.apply_chat_template(request["messages"], add_generation_prompt=True, tokenize=False)
        has_bos = not self._sees or text.startswith(self.tokenizer.bos_token or "\0")
        options = {"images": [pictures]} if pictures else {}
        made = self.processor(text=[self.on_text(text)], add_special_tokens=not has_bos, return_tensors="pt", **options)
        return {name: value for name, value in made.items() if name != "attention_mask"}

    def _forward(self, arguments: Json) -> Any:
        with self._lock, torch.no_grad():
            return self.model(**arguments, use_cache=True)

    def complete(self, request: Json) -> Json:
        count = int(request.get("top_logprobs" if "messages" in request else "logprobs") or 0)
        self.active.append(request)
        with self._lock:
            inputs = self._inputs(request)
        prompt, output, new = inputs["input_ids"][0].tolist(), self._forward(inputs), list[Scored]()
        inner = self.model.base_model
        delta = int(inner.rope_deltas) if "pixel_values" in inputs and hasattr(inner, "rope_deltas") else 0
        prompt_scores = _scored(output.logits[0, :-1], prompt[1:], count) if request.get("echo") else []
        while True:
            new += _scored(output.logits[0, -1:], [int(output.logits[0, -1].argmax())], count)
            has_ended = new[-1].token == self.tokenizer.eos_token_id
            if has_ended or len(new) == request["max_tokens"]:
                break
            position = torch.tensor([[len(prompt) + len(new) - 1 + delta]])
            step = {"input_ids": torch.tensor([[new[-1].token]]), "position_ids": position}
            output = self._forward(self.on_decode(step | {self._cache: output.past_key_values}))
        self.active.remove(request)
        return DIALECTS[self.dialect](Completion(request, prompt, prompt_scores, new, has_ended, self.tokenizer.decode))

    def answer(self, path: str, request: Json) -> tuple[int, Json]:
        is_hosted = self.dialect == "hosted"
        if path == "/v1/models":
            return 200, {"data": [{"id": "stand-in", "owned_by": self.dialect}]}
        if path != "/v1/chat/completions" and (path != "/v1/completions" or is_hosted):
            return 404, {"error": {"message": "no such route"}}
        if is_hosted and (request.keys() - OPENAIS_KEYS or request.get("top_logprobs", 0) > 5):
            return 400, {"error": {"message": "an unknown key, or too many logprobs"}}
        return 200, self.complete(request)


class Exchange(BaseHTTPRequestHandler):
    """`reply` is all that a server does with a request."""

    reply: ClassVar[Callable[["Exchange"], None]]
    body: Json

    def send(self, status: int, body: Json | bytes, **headers: object) -> None:
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(content)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self) -> None:
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        with suppress(ConnectionError):
            self.reply()

    def do_GET(self) -> None:
        self.do_POST()

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def listening(reply: Callable[[Exchange], None]) -> Iterator[str]:
    """Gives the server's URL."""
    kind = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 32})
    with kind(("127.0.0.1", 0), type("Bound", (Exchange,), {"reply": reply})) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def serving(engine: Engine) -> Any:
    return listening(lambda exchange: exchange.send(*engine.answer(exchange.path, exchange.body)))
