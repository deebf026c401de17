"""The first release's routes, Python functions and C header. main.rs has its Rust functions."""

import contextlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import parity as package
from helpers import ROOT
from test_serve import Server

IDS = torch.tensor([[5, 6, 7, 8, 9]])


def test_the_routes(stored):
    with contextlib.closing(Server("--model", stored / "model", "--unqualified", "--context", 64)) as server:
        health = server.http.get("/health").json()
        expected = {"status": "ok", "context": 64}
        assert expected.items() <= health.items()
        assert {"total": 4, "active": 0, "free": 4}.items() <= health["slots"].items()
        assert {"waiting": 0, "limit": 64}.items() <= health["queue"].items()

        listed = server.http.get("/v1/models").json()
        assert listed["object"] == "list"
        assert listed["data"][0].keys() >= {"id", "object", "created", "owned_by"}

        # Options that the release took, since they leave a greedy answer as it is.
        harmless = {"temperature": 0, "top_p": 0.9, "seed": 1, "n": 1, "stop": [], "logprobs": False, "user": "a"}
        harmless |= {"frequency_penalty": 0, "tools": [], "response_format": {"type": "text"}, "logit_bias": {}}
        body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2} | harmless
        whole = server.http.post("/v1/chat/completions", json=body).json()
        choice = whole["choices"][0]
        assert (whole["object"], whole["model"]) == ("chat.completion", listed["data"][0]["id"])
        assert (choice["index"], choice["message"]["role"], choice["finish_reason"]) == (0, "assistant", "length")
        assert whole["usage"] == {
            "prompt_tokens": 21,
            "completion_tokens": 2,
            "total_tokens": 23,
            "prompt_tokens_details": {"image_tokens": 0},
        }

        streamed = server.http.post("/v1/chat/completions", json=body | {"stream": True}).text
        *events, end = (event.removeprefix("data: ") for event in streamed.strip().split("\n\n"))
        deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
        assert (deltas[0]["role"], end) == ("assistant", "[DONE]")
        assert "".join(delta.get("content", "") for delta in deltas) == choice["message"]["content"]


def recorded(model, **options):
    recorder = package.Recorder()
    with recorder.attach(model=model, **options) as attached, torch.no_grad():
        assert attached is recorder
        cache = model(input_ids=IDS).cache
        model(input_ids=IDS[:, :1], cache=cache)
    return recorder


@pytest.fixture
def port(stored):
    return transformers.LlamaForCausalLM.from_pretrained(stored / "model", dtype=torch.float32)


def test_the_recorder(port, stored):
    recorder, value = package.Recorder(), np.arange(3.0)
    assert recorder.record(name="a", value=value) is value
    recorder.record("a", [1, 2])
    recorder.record("input.input_ids", IDS)
    with pytest.raises(ValueError, match="already recorded"):
        recorder.record("input.input_ids", IDS)
    recorder.next_step()
    recorder.record("a", torch.ones(2, dtype=torch.bfloat16))
    path = recorder.save(path=str(stored / "mine.safetensors"))
    assert path == Path(stored, "mine.safetensors")
    assert {name: (tensor.dtype, tensor.tolist()) for name, tensor in load_file(path).items()} == {
        "a": (torch.float64, [0, 1, 2]),
        "a#1": (torch.int64, [1, 2]),
        "input.input_ids": (torch.int64, IDS.tolist()),
        "step.1.a": (torch.bfloat16, [1, 1]),
    }

    assert load_file(stored / "trace.safetensors").keys() <= load_file(recorded(port).save(path)).keys()
    chosen = load_file(recorded(port, modules=["model.layers.*.mlp"]).save(path))
    assert ("step.1.model.layers.1.mlp" in chosen, "model.layers.1" in chosen) == (True, False)


def test_check(port, stored):
    report = package.check(
        trace=stored / "renamed.npz",
        model=str(stored / "model"),
        dtype="f32",
        map=stored / "map.toml",
        weights=stored / "model/model.safetensors",
        keep_going=True,
        trust_remote_code=True,
        out=stored / "out",
    )
    assert (report["verdict"], report) == ("pass", json.loads((stored / "out/report.json").read_text()))

    port.model.layers[1].mlp.act_fn = torch.nn.GELU()
    with pytest.raises(AssertionError, match=r"model\.layers\.1"):
        package.check(recorded(port), stored / "model", out=stored / "failed")
    with pytest.raises(RuntimeError, match="absent"):
        package.check(stored / "absent.npz", stored / "model")


PROGRAM = r"""
#include "parity_dump.h"
int main(void) {
    static const char *names[] = {"f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool"};
    const parity_dtype dtypes[] = {
        PARITY_F32, PARITY_F16, PARITY_BF16, PARITY_F64, PARITY_I32, PARITY_I64, PARITY_U8, PARITY_BOOL};
    const unsigned char bytes[48] = {1};
    const size_t shape[] = {2, 3};
    int at;
    for (at = 0; at < 8; at++)
        if ((int)dtypes[at] != at || parity_dump(".", names[at], dtypes[at], shape, 2, bytes)) return 1;
    return parity_dump("absent", "a", PARITY_U8, shape, 2, bytes) == -1 && errno == ENOENT ? 0 : 2;
}
"""


@pytest.mark.parametrize("compiler", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]], ids=["c", "c++"])
def test_the_c_header(tmp_path, compiler):
    subprocess.run([*compiler, f"-I{ROOT / 'include'}", "-"], input=PROGRAM, text=True, cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], cwd=tmp_path, check=True)
    codes = {"f32": "f4", "f16": "f2", "bf16": "V2", "f64": "f8", "i32": "i4", "i64": "i8", "u8": "u1", "bool": "b1"}
    for name, code in codes.items():
        array = np.load(tmp_path / f"{name}.npy")
        assert (array.dtype, array.shape, array.tobytes().rstrip(b"\0")) == (np.dtype(code), (2, 3), b"\1")
