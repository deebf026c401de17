"""The server under what evaluation clients send, with transformers' `generate` as the reference."""

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
import transformers

from helpers import ROOT, assert_refused, wait_for
from test_serve import Server

HI = [{"role": "user", "content": "Hi"}]
CONTEXT = 64


class Reference:
    def __init__(self, folder):
        self.folder = folder
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.inputs = self.tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_tensors="pt")
        self.prompt_length = self.inputs["input_ids"].shape[1]
        # A seeded model never ends by itself, so one of its tokens is made the end token.
        self.end_token = self.tokens(24, eos_token_id=[])[-1]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self.end_token}))

    def tokens(self, count, **options):
        options = {"eos_token_id": getattr(self, "end_token", []), "pad_token_id": 0} | options
        generated = self.model.generate(**self.inputs, max_new_tokens=count, do_sample=False, **options)
        return generated[0, self.prompt_length :].tolist()

    def text(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(shutil.copytree(ROOT / "tests/released/v1/model", tmp_path_factory.mktemp("served") / "a model"))


def serving(reference):
    return contextlib.closing(Server("--model", reference.folder, "--unqualified", "--context", CONTEXT))


@pytest.fixture(scope="module")
def server(reference):
    with serving(reference) as server:
        yield server


def answer(server, **options):
    """The text, the reason for its end and the count of tokens, which a stream must give too."""
    whole = server.ask(extra_body=options)
    found = (whole.choices[0].message.content, whole.choices[0].finish_reason, whole.usage.completion_tokens)
    *chunks, last = server.ask(extra_body=options, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == found
    assert server.counts() == (0, 0)
    return found


def test_a_stop_string_cuts_the_text_wherever_it_falls_among_the_tokens(server, reference):
    tokens = reference.tokens(40, eos_token_id=[])
    text = reference.text(tokens)
    candidates = [text[at : at + length] for at in range(0, len(text), 3) for length in (1, 4)]
    stops = [stop for stop in candidates if "\ufffd" not in stop]
    assert any(all(stop not in reference.text([token]) for token in tokens) for stop in stops)
    for stop in stops:
        count = next(count for count in range(1, 41) if stop in reference.text(tokens[:count]))
        found = answer(server, stop=["", "never said", stop], max_tokens=40, ignore_eos=True)
        assert found == (text[: text.index(stop)], "stop", count), stop
    assert answer(server, stop=stops[0], max_tokens=40)[0] == text[: text.index(stops[0])]


def test_text_that_only_begins_a_stop_string_is_not_lost(server, reference):
    text = reference.text(reference.tokens(4))
    assert answer(server, stop=[text[2:6] + "never", text[-3:] + "never"], max_tokens=4) == (text, "length", 4)


def test_end_tokens_penalties_and_least_lengths_are_those_of_transformers(server, reference):
    texts = set()
    for ours, theirs in [
        ({}, {}),
        ({"ignore_eos": True}, {"eos_token_id": []}),
        ({"min_tokens": 30}, {"min_new_tokens": 30}),
        ({"repetition_penalty": 0.3}, {"repetition_penalty": 0.3}),
        ({"repetition_penalty": 3, "ignore_eos": True}, {"repetition_penalty": 3.0, "eos_token_id": []}),
    ]:
        tokens = reference.tokens(40, **theirs)
        text = reference.text(tokens)
        assert answer(server, max_tokens=40, **ours) == (text, "length" if len(tokens) == 40 else "stop", len(tokens))
        texts.add(text)
    assert len(texts) == 5


def test_the_checkpoints_own_rules_choose_the_tokens_as_in_transformers(parity, stored):
    reference = Reference(stored / "model")
    plain = reference.tokens(24)
    answers = {tuple(plain)}
    for settings in [
        {"suppress_tokens": [plain[2]], "begin_suppress_tokens": [plain[0]]},
        {"bad_words_ids": [plain[1:3], [reference.end_token]]},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"eos_token_id": plain[1], "min_length": reference.prompt_length + 4},
        {"repetition_penalty": 0.3},
    ]:
        (stored / "model/generation_config.json").write_text(
            json.dumps({"eos_token_id": reference.end_token} | settings)
        )
        done = parity(
            "generate", "--model", "model", "--prompt", "Hi", "--max-new-tokens", 24, "--unqualified", "--json"
        )
        expected = reference.tokens(24, **settings)
        assert json.loads(done.stdout)["tokens"] == expected, settings
        answers.add(tuple(expected))
    assert len(answers) == 6

    with serving(reference) as server:
        assert answer(server, max_tokens=24)[0] == reference.text(expected)
        assert answer(server, max_tokens=24, repetition_penalty=1)[0] == reference.text(plain)
    (stored / "model/generation_config.json").write_text('{"forced_bos_token_id": 3}')
    assert_refused(parity("generate", "--model", "model", "--prompt", "Hi", "--unqualified"), "forced_bos_token_id")


def test_a_turns_tool_calls_are_refused_by_name(server):
    def ask(**turn):
        messages = [*HI, {"role": "assistant", "content": None} | turn, *HI]
        return server.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})

    assert ask(tool_calls=[], function_call=None).status_code == 200
    call = {"name": "look", "arguments": "{}"}
    for key, value in (("tool_calls", [{"id": "a", "type": "function", "function": call}]), ("function_call", call)):
        refused = ask(**{key: value})
        assert (refused.status_code, key in refused.text) == (400, True)


def test_logprobs_are_those_of_transformers(server, reference):
    tokens = reference.tokens(8)
    with torch.no_grad():
        logits = reference.model(torch.cat([reference.inputs["input_ids"], torch.tensor([tokens])], 1)).logits
    best = logits[0, reference.prompt_length - 1 : -1].log_softmax(-1).topk(3)

    listed = server.ask(max_tokens=8, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    found = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in listed])
    torch.testing.assert_close(found, best.values)
    for entry, token in zip(listed, tokens, strict=True):
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert entry.token == reference.tokenizer.decode([token])
        assert entry.bytes == (None if "\ufffd" in entry.token else list(entry.token.encode()))

    chunks = server.ask(max_tokens=8, logprobs=True, top_logprobs=3, stream=True)
    assert [chunk.choices[0].logprobs.content[0] for chunk in chunks if chunk.choices[0].logprobs] == listed
    assert server.ask(max_tokens=1, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []
    assert server.ask(max_tokens=1).choices[0].logprobs is None


def test_an_answer_ends_at_the_context(server, reference):
    assert answer(server, max_tokens=32768, ignore_eos=True)[1:] == ("length", CONTEXT - reference.prompt_length)
    with pytest.raises(openai.BadRequestError, match=f"no room in the context of {CONTEXT}"):
        server.ask("\x01" * CONTEXT, max_tokens=1)


def test_an_assistant_turn_may_have_no_content(server):
    def ask(role, **content):
        turns = [*HI, {"role": role, **content}, *HI]
        done = server.client.chat.completions.create(model="any", messages=turns, max_tokens=3)
        return done.choices[0].message.content, done.usage

    assert ask("assistant", content=None) == ask("assistant") == ask("assistant", content="")
    with pytest.raises(openai.BadRequestError, match="Only an assistant's"):
        ask("user", content=None)


def test_a_model_is_found_by_its_id(server):
    (listed,) = server.client.models.list()
    assert server.client.models.retrieve(listed.id) == listed
    assert server.http.get(f"/v1/models/{listed.id}").json()["id"] == listed.id
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.models.retrieve("other")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("name", "neutral", "refused"),
    [
        ("continue_final_message", False, True),
        ("add_generation_prompt", True, False),
        ("stop_token_ids", [], [1]),
        ("guided_choice", None, ["a"]),
        ("repetition_penalty", 1, 0),
        ("top_logprobs", 0, 1),
        ("min_tokens", 0, -1),
        ("stop", "", [1]),
        ("stop", [], ["a"] * 65),
    ],
)
def test_an_option_that_is_not_honoured_is_refused_by_name(server, name, neutral, refused):
    assert answer(server, max_tokens=3, **{name: neutral}) == answer(server, max_tokens=3)
    with pytest.raises(openai.BadRequestError, match=name):
        server.ask(extra_body={name: refused})


def test_a_large_body_takes_a_small_multiple_of_its_size(server):
    def peak_bytes():
        status = Path(f"/proc/{server.running.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def many(member):
        return ",".join([member] * (30_000_000 // (len(member) + 1)))

    message, part, hi = '{"role":"user","content":""}', '{"type":"text","text":""}', json.dumps(HI)
    keys = ",".join(f'"{number}":0' for number in range(2_000_000))
    server.ask(max_tokens=1)
    before = peak_bytes()
    for body, words in [
        (f'"messages":[{many(message)}]', "over 4096 messages"),
        (f'"messages":[{{"role":"user","content":[{many(part)}]}}]', "over 4096 parts"),
        (f'"messages":{hi},"tools":[{many("{}")}]', "limit for an option"),
        (f'"messages":{hi},"metadata":[{many("{}")}]', "assistant"),
        (f'"messages":[{{"role":"user","content":"Hi","name":[{many("[]")}]}}]', "assistant"),
        (f'"messages":[{{"role":"user","content":"{"a b" * 340_000}"}}]', "no room in the context"),
        (f'"messages":{hi},{keys}', "assistant"),
    ]:
        assert words in server.http.post("/v1/chat/completions", content=f'{{"max_tokens":1,{body}}}').text
        assert peak_bytes() - before < 4 * 30_000_000, words


def test_half_a_header_does_not_hold_up_the_drain(reference):
    with (
        serving(reference) as server,
        socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as stalled,
    ):
        stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHo")
        last = server.ask(max_tokens=40, stream=True, extra_body={"ignore_eos": True})
        os.kill(server.running.process.pid, signal.SIGTERM)
        assert list(last)[-1].choices[0].finish_reason == "length"
        assert server.running.wait(120).code == 0


def test_a_new_size_compiles_beside_the_running_requests(reference, own_cache, tmp_path):
    # The server finds its compiler by asking Python, and this one's compiler waits while `hold` exists.
    installed = importlib.metadata.distribution("iree-base-compiler")
    compiler = installed.locate_file("iree/compiler/_mlir_libs/iree-compile")
    waiting = f'while [ -e "{tmp_path}/hold" ]; do touch "{tmp_path}/held"; sleep 0.1; done'
    scripts = {
        "python": f'echo {installed.version}; echo "{tmp_path}"',
        "iree-compile": f'{waiting}; exec "{compiler}" "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    words = ("--model", reference.folder, "--unqualified", "--context", 256)
    server = Server(*words, env=own_cache | {"PARITY_PYTHON": str(tmp_path / "python")})
    with ThreadPoolExecutor(1) as other, contextlib.closing(server):
        alone = server.ask(max_tokens=4).choices
        (tmp_path / "cache/parity/programs").unlink()
        (tmp_path / "hold").touch()
        try:
            longer = other.submit(server.ask, "\x01" * 100, max_tokens=1)
            wait_for((tmp_path / "held").exists)
            assert (server.ask(max_tokens=4, timeout=120).choices, longer.done()) == (alone, False)
        finally:
            (tmp_path / "hold").unlink()
        assert longer.result().usage.completion_tokens == 1
