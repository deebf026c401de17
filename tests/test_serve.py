"""`generate` and `serve`, on loopback, through the official `openai` client."""

import base64
import contextlib
import json
import os
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

import forked
from helpers import PICTURES, assert_passes, assert_refused, edit_json, edit_weights, png, shallow, wait_for

QWEN = (*shallow("qwen2_5_vl"), "--unqualified")


class Server:
    def __init__(self, *words, **options):
        self.running = forked.Running("serve", *words, "--port", 0, "--threads", 1, **options)
        wait_for(lambda: "\n" in self.running.stdout() or not self.running.process.is_alive())
        self.url = self.running.stdout().split()[-1]
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=600)

    def ask(self, text="Hi", pictures=(), **options):
        return self.client.chat.completions.create(model="any", messages=messages(text, pictures), **options)

    def counts(self):
        health = self.http.get("/health").json()
        return health["slots"]["active"], health["queue"]["waiting"]

    def private_kilobytes(self):
        status = Path(f"/proc/{self.running.process.pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0])

    def close(self):
        self.running.process.kill()


def messages(text, pictures=()):
    files = [picture if isinstance(picture, bytes) else (PICTURES / picture).read_bytes() for picture in pictures]
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    return [
        {
            "role": "user",
            "content": [
                *({"type": "image_url", "image_url": {"url": url}} for url in urls),
                {"type": "text", "text": text},
            ],
        }
    ]


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Server(*QWEN, "--context", 128)) as server:
        yield server


def test_run_generate_and_serve_give_one_answer(parity, server):
    words = ("--image", PICTURES / "wide.png", "--prompt", "Hi", "--max-new-tokens", 6)
    judged = parity("run", *shallow("qwen2_5_vl"), *words).report["cases"][0]
    generated = json.loads(parity("generate", *QWEN, *words, "--json").stdout)
    assert (generated["tokens"], generated["text"]) == (judged["tokens"], judged["answers"][0]["text"])
    printable = "".join(filter(str.isalpha, generated["text"]))
    assert printable in "".join(
        filter(str.isalpha, re.sub(r"\\u\{.*?\}|\\r", "", parity("generate", *QWEN, *words).stdout))
    )

    whole = server.ask(pictures=["wide.png"], max_tokens=6, temperature=0)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (generated["text"], "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (generated["prompt_tokens"], 6)
    assert whole.usage.prompt_tokens - server.ask(max_tokens=1).usage.prompt_tokens == 48 + 2

    chunks = list(
        server.ask(pictures=["wide.png"], max_completion_tokens=6, stream=True, stream_options={"include_usage": True})
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == generated["text"]
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage) == ("length", whole.usage)
    assert [model.id for model in server.client.models.list()] == [whole.model]


def test_bad_requests_get_openais_error_shape_and_disturb_nobody(server):
    def refusal(status=400, content=None, **body):
        content = content or json.dumps({"messages": messages("Hi")} | body)
        response = server.http.post("/v1/chat/completions", content=content)
        assert (response.status_code, response.json()["error"].keys()) == (status, {"message", "type", "param", "code"})
        return response.json()["error"]["message"]

    def by_url(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    alone, bystander = server.ask(max_tokens=90), server.ask(max_tokens=90, stream=True)
    with pytest.raises(openai.BadRequestError, match="greedily"):
        server.ask(temperature=0.7)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(PICTURES / "small.png")):
            assert "fetches no URL" in refusal(messages=by_url(url))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    # These pictures have a header and no pixels, so only the header can have refused the first.
    assert "context of 128" in refusal(messages=messages("Hi", [png(1000, 1000, 8, 2, [])]))
    assert "cut off" in refusal(messages=messages("Hi", [png(56, 56, 8, 2, [])]), stream=True, max_tokens=1)
    assert "max_tokens" in refusal(max_tokens=10**30)
    assert "1048576" in refusal(messages=messages("a" * (1 << 20) + "a"))
    assert "not a chat" in refusal(content="{")
    assert "over 33554432" in refusal(413, content=" " * (33 << 20))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in bystander) == alone.choices[0].message.content


def test_500_mixed_requests_get_the_answers_that_they_get_alone(server):
    kinds = [
        (text, pictures, count)
        for text, count in (("Hi", 3), ("Count to ten", 9))
        for pictures in ((), ("small.png",), ("wide.png",), ("strip.png", "tall.png"))
    ]
    alone = {kind: server.ask(*kind[:2], max_tokens=kind[2]).choices[0].message.content for kind in kinds}

    def one(number):
        text, pictures, count = kind = random.Random(number).choice(kinds)
        if number % 5 == 0:
            with server.ask(text, pictures, stream=True) as stream:
                return alone[kind].startswith(
                    next(stream).choices[0].delta.content + next(stream).choices[0].delta.content
                )
        return server.ask(text, pictures, max_tokens=count).choices[0].message.content == alone[kind]

    with ThreadPoolExecutor(16) as clients:
        assert all(clients.map(one, range(150)))
        warm = server.private_kilobytes()
        assert all(clients.map(one, range(150, 500)))
    wait_for(lambda: server.counts() == (0, 0))
    # One leaked request of these would hold about 100 kB, and the allocator's own drift is a few MB.
    assert server.private_kilobytes() - warm < 16_000


def test_the_queue_is_bounded_a_closed_connection_cancels_and_sigterm_drains():
    with contextlib.closing(
        Server(*shallow("llama"), "--unqualified", "--slots", 1, "--queue", 1, "--context", 32768)
    ) as server:
        # It has thousands of steps to go, so only closing it can free the slot for the others.
        endless = server.ask("Hi", stream=True)
        body = json.dumps({"messages": messages("Hi")}).encode()
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as waiting:
            waiting.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            wait_for(lambda: server.counts() == (1, 1))
            with pytest.raises(openai.RateLimitError):
                server.ask()
        wait_for(lambda: server.counts() == (1, 0))
        endless.close()
        wait_for(lambda: server.counts() == (0, 0))

        last = server.ask(max_tokens=40, stream=True)
        os.kill(server.running.process.pid, signal.SIGTERM)
        assert list(last)[-1].choices[0].finish_reason == "length"
        assert server.running.wait(60).code == 0


def test_a_small_context_says_which_pictures_fit(server):
    assert all(words in server.running.stderr() for words in ("image floor of 16384", "238x238", "--max-image-tokens"))
    with contextlib.closing(Server(*QWEN, "--context", 128, "--max-image-tokens", 40)) as capped:
        with pytest.raises(openai.BadRequestError, match="expands to 48 tokens"):
            capped.ask(pictures=["wide.png"])
        assert capped.ask(pictures=["small.png"], max_tokens=1).usage.completion_tokens == 1


def test_only_a_whole_sound_run_qualifies_and_any_change_voids_it(parity, checkpoint, own_cache):
    folder = checkpoint("llama")

    def generate(*words):
        return parity("generate", "--model", folder, "--prompt", "Hi", "--max-new-tokens", 1, *words, env=own_cache)

    for words in (("--case", "text_only"), ("--atol", 1), ("--max-new-tokens", 1), ("--fault", "gqa-order")):
        parity("run", "--model", folder, *words, env=own_cache)
        assert_refused(generate(), f"parity run --model {folder} --dtype f32")
    assert_refused(parity("serve", "--model", folder, env=own_cache), "--unqualified")
    assert_passes(parity("run", "--model", folder, "--dtype", "f32", env=own_cache))
    assert generate().code == 0
    assert f"{folder} in f32 (seeded weights, native oracle)" in parity("families", env=own_cache).stdout
    with contextlib.closing(Server("--model", folder, "--slots", 2, "--context", 64, env=own_cache)) as server:
        assert "no passing run has covered the bucket slots=2,context=64" in server.running.stderr()

    for words in (("--dtype", "bf16"), ("--device", "local-sync"), ("--iree-flag=--iree-opt-level=O1",)):
        assert_refused(generate(*words), "no passing run")
    config = (folder / "config.json").read_bytes()
    edit_json(folder / "config.json", lambda values: values.update(rope_theta=5.0))
    assert_refused(generate(), "no passing run")
    (folder / "config.json").write_bytes(config)
    assert generate().code == 0
    edit_weights(folder, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * 2})
    assert_refused(generate(), "no passing run")


def test_it_passes_when_it_is_judged_from_outside(parity):
    with contextlib.closing(Server(*shallow("llama"), "--unqualified", "--context", 128)) as server:
        result = parity("run", *shallow("llama"), "--port", "openai", "--url", server.url, "--dtype", "f32")
    assert_passes(result)
    assert result.report["provenance"]["port"]["bits"] == 32
