"""Whatever a server answers, the key stays secret, nothing else is contacted, and a bad reply is no pass."""

import copy
import itertools
import json
import sys
import threading

import pytest

from helpers import ROOT, assert_passes, assert_refused
from servers.stand_in import Engine, listening

sys.path.append(str(ROOT / "python/adapters"))
from parity_child import RuntimeFailedError
from parity_openai import connection, replies
from parity_openai.messages import Question

KEY = "sk-parity/0123456789abcdefSECRET"
HOSTILE = f"<script>alert(1)</script>\x1b[2J {KEY}"


@pytest.fixture
def model(seeded):
    return seeded("llama", hidden_size=64, intermediate_size=128, head_dim=16, max_position_embeddings=128)


@pytest.fixture
def judge(parity, model):
    def call(reply, *words, env=None):
        with listening(reply) as url:
            words = ("run", "--model", model, "--port", "openai", "--url", url, *words)
            return parity(*words, env={"PARITY_API_KEY": "", "OPENAI_API_KEY": KEY} | (env or {}))

    return call


def all_that_was_written(result):
    files = [path.read_text(errors="replace") for path in result.out.rglob("*") if path.is_file()]
    return "".join([result.stdout, result.stderr, *files])


def test_a_busy_server_passes_and_only_it_gets_the_key(judge, model):
    engine, seen, elsewhere, numbers = Engine(model, "llama"), [], [], itertools.count()

    def reply(exchange):
        seen.append((exchange.path, exchange.headers["Authorization"]))
        if status := {1: 429, 9: 503, 10: 500}.get(next(numbers)):
            return exchange.send(status, {"error": HOSTILE}, Retry_After=0)
        is_listing = exchange.path == "/v1/models"
        listing = {"data": [{"id": HOSTILE, "owned_by": HOSTILE}]}
        exchange.send(*(200, listing) if is_listing else engine.answer(exchange.path, exchange.body))

    with listening(elsewhere.append) as proxy:
        result = judge(reply, env={"http_proxy": proxy, "HTTP_PROXY": proxy, "no_proxy": "", "NO_PROXY": ""})
    assert_passes(result)
    assert elsewhere == []
    assert {(path[:4], header) for path, header in seen} == {("/v1/", f"Bearer {KEY}")}
    written = all_that_was_written(result)
    assert "alert(1)" in written
    assert not any(text in written for text in ("SECRET", "\x1b[2J"))
    assert "<script>alert" not in (result.out / "report.html").read_text()


def test_a_redirect_is_not_followed(judge):
    elsewhere = []
    with listening(elsewhere.append) as other:
        assert_refused(judge(lambda exchange: exchange.send(307, b"", Location=other)), "redirect")
    assert elsewhere == []


@pytest.mark.parametrize(("status", "words"), [(401, "OPENAI_API_KEY"), (400, "alert(1)")])
def test_a_refusal_is_told_without_the_key(judge, status, words):
    result = judge(lambda exchange: exchange.send(status, {"error": {"message": HOSTILE}}))
    assert_refused(result, words)
    assert not any(text in result.stderr for text in ("SECRET", "\x1b"))


def test_a_reply_that_is_cut_off_late_in_the_run_is_no_pass(judge, model):
    engine, numbers = Engine(model, "vllm"), itertools.count()

    def reply(exchange):
        content = json.dumps(engine.answer(exchange.path, exchange.body)[1]).encode()
        exchange.send(200, content[: len(content) // 2] if next(numbers) == 22 else content)

    result = judge(reply)
    assert (result.code, result.report["verdict"]) == (3, "incomplete")
    assert "cut off" in result.report["error"]
    assert result.report["cases"]


def never_ending(exchange):
    exchange.send_response(200)
    exchange.end_headers()
    while not threading.Event().wait(0.05):
        exchange.wfile.write(b" ")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (never_ending, "timed out"),
        (lambda exchange: exchange.send(200, b"{}", Content_Length=50), "cut off"),
        (lambda exchange: exchange.send(200, b" " * (2 << 20)), "over the limit"),
        (lambda exchange: exchange.wfile.write(b"hello\r\n"), "not HTTP"),
    ],
)
def test_a_request_is_bounded(reply, words):
    with listening(reply) as url, pytest.raises(RuntimeFailedError, match=words):
        connection.Connection(url, 1 if reply is never_ending else 60, 1 << 20).ask("models")


def test_tries_come_to_an_end(monkeypatch):
    monkeypatch.setattr(connection, "PAUSES", (0, 0))
    server = listening(lambda exchange: exchange.send(503, b"busy"))
    with server as url, pytest.raises(connection.RefusedError, match="HTTP 503 3 times"):
        connection.Connection(url, 60, 1 << 20).ask("models")


ENTRY = {"id": 5, "token": "a", "bytes": [97], "logprob": -0.5}
WHOLE = {
    "choices": [{"text": "aa", "finish_reason": "length", "logprobs": {"content": [ENTRY, ENTRY]}}],
    "usage": {"completion_tokens": 2},
}
LISTS = {"tokens": ["a", "a"], "token_logprobs": [-0.5, -0.5], "top_logprobs": [{"a": -0.5}] * 2}


def read(**choice):
    body = copy.deepcopy(WHOLE)
    body["choices"][0] |= choice
    return replies.read(body, Question([1, 2], 2), has_logprobs=True)


@pytest.mark.parametrize("logprobs", [WHOLE["choices"][0]["logprobs"], LISTS])
def test_a_whole_reply_is_read(logprobs):
    assert [position.token.logprob for position in read(logprobs=logprobs).generated] == [-0.5, -0.5]


@pytest.mark.parametrize(
    "choice",
    [
        {"logprobs": None},
        {"logprobs": {"content": []}},
        {"logprobs": {"content": [ENTRY]}},
        {"logprobs": {"content": [ENTRY] * 3}},
        {"logprobs": LISTS | {"top_logprobs": [{"a": -0.5}]}},
        {"logprobs": LISTS | {"token_logprobs": [None, -0.5]}},
        *({"logprobs": {"content": [ENTRY, ENTRY | bad]}} for bad in ({"id": -1}, {"bytes": [300]}, {"token": 5})),
        *({"logprobs": {"content": [ENTRY, ENTRY | {"logprob": bad}]}} for bad in (float("nan"), 3.0, "-1", None)),
        {"finish_reason": "abort"},
        {"text": None},
    ],
)
def test_a_reply_that_is_not_whole_is_refused(choice):
    with pytest.raises(connection.MalformedError):
        read(**choice)


def test_a_key_in_the_url_is_refused_and_not_repeated(parity, model):
    result = parity("run", "--model", model, "--port", "openai", "--url", f"http://me:{KEY}@127.0.0.1:9/v1")
    assert_refused(result, "PARITY_API_KEY")
    assert "SECRET" not in result.stdout + result.stderr
    assert not result.out.exists()
