"""Ports that have none of transformers' names or arguments, recorded with no more than `attach` or the C header."""

import subprocess

import mlx.core as mx
import pytest
import torch
import transformers
from mlx_lm.models import cache, llama
from safetensors.torch import load_file
from torch import nn

import forked
import honest_ports
import parity as package
import tracing
from helpers import ROOT, assert_passes, breach, stages
from paged_engine import PagedEngine, Sequence

LAYERS = {"model.layers.0", "model.layers.1", "step.1.model.layers.0", "step.1.model.layers.1"}


class Block(nn.Module):
    def __init__(self, engine, index):
        super().__init__()
        self.engine, self.index, self.gain, self.dropout = engine, index, 1, nn.Identity()

    def forward(self, x, where, work):
        name, engine = f"model.layers.{self.index}", self.engine
        x = x + engine.attention(self.index, engine.norm(x, f"{name}.input_layernorm"), where, work)
        return x + self.gain * engine.mlp(self.index, engine.norm(x, f"{name}.post_attention_layernorm"))


class Port(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.engine, self.sequence = PagedEngine(folder), Sequence()
        self.block1, self.block2 = Block(self.engine, 0), Block(self.engine, 1)

    def _run(self, idx, start):
        self.sequence.length = start + idx.shape[1]
        x, given = self.engine.weights["model.embed_tokens.weight"][idx[0]], torch.arange(start, self.sequence.length)
        for block in (self.block1, self.block2):
            x = block(x, given, [(slice(0, len(x)), self.sequence)])
        return self.engine.linear(self.engine.norm(x[-1:], "model.norm"), "lm_head"), x.mean(0)

    def forward(self, idx, *, start=0):
        return self._run(idx, start)

    def prefill(self, prompt):
        return self._run(prompt, 0)[0]

    def decode(self, token):
        return self._run(token, self.sequence.length)[0]

    def generate(self, prompt):
        return self.decode(self.prefill(prompt).argmax(-1, keepdim=True))


CALLS = {
    "call": lambda port: (port(tracing.IDS), port(torch.tensor([[9]]), start=24)),
    "forward": lambda port: (port.forward(tracing.IDS), port.forward(torch.tensor([[9]]), start=24)),
    "methods": lambda port: port.generate(tracing.IDS),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_torch_port_is_recorded_however_it_is_called(judge_trace, tiny, call):
    def judged(gain):
        port, recorder = Port(tiny("llama")), package.Recorder()
        port.block2.gain = gain
        with recorder.attach(port):
            CALLS[call](port)
        assert not vars(port).keys() & {"forward", "prefill"}
        return judge_trace(tiny("llama"), recorder, "--no-diagnosis")

    assert_passes(result := judged(1))
    assert stages(result).keys() >= LAYERS
    if call == "methods":
        breach(judged(1.01), "model.layers.1")


def test_an_mlx_port_with_tied_embeddings_gives_its_logits(judge_trace, seeded):
    folder = seeded("llama", tie_word_embeddings=True)
    config = tracing.load(folder).config
    settings = config.to_dict() | {"rope_theta": config.rope_parameters["rope_theta"]}
    port = llama.Model(llama.ModelArgs.from_dict(settings))
    port.load_weights(list(port.sanitize(mx.load(str(folder / "model.safetensors"))).items()))
    recorder, held = package.Recorder(), cache.make_prompt_cache(port)
    with recorder.attach(port):
        port(mx.array(tracing.IDS.numpy()), held)
        port(mx.array([[9]]), cache=held)
    assert_passes(result := judge_trace(folder, recorder))
    assert stages(result).keys() >= LAYERS


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_jax_port_needs_no_map(judge_trace, tmp_path, dtype):
    forked.call(honest_ports.record_in_jax, tmp_path, "llama", dtype, range(2, 3))
    dump = {f"array{at}": one.clone() for at, one in enumerate(load_file(tmp_path / "2/trace.safetensors").values())}
    assert_passes(result := judge_trace(tmp_path / "2/model", dump))
    assert stages(result).keys() >= LAYERS | {"step.3.model.layers.2"}


def test_the_c_example_passes_under_its_own_names(parity, tiny, tmp_path):
    flags = ["-std=c99", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{ROOT / 'include'}"]
    subprocess.run(["cc", *flags, ROOT / "examples/plain_llama.c", "-lm", "-o", tmp_path / "plain"], check=True)
    (tmp_path / "dump").mkdir()
    subprocess.run([tmp_path / "plain", tiny("llama"), tmp_path / "dump", "5", "77", "140", "9"], check=True)
    assert_passes(result := parity("run", "--model", tiny("llama"), "--trace", "dump"))
    assert stages(result).keys() >= LAYERS | {"step.3.output.logits"}


def attend_key_by_key(module, query, key, value, mask, scaling, **_):
    key, value = (one.repeat_interleave(module.num_key_value_groups, 1) for one in (key, value))
    total, mixed = torch.zeros(*query.shape[:3], 1), torch.zeros_like(query)
    for at in range(key.shape[2]):
        weights = (query[:, :, at:] @ key[:, :, at, :, None] * scaling).exp()
        total[:, :, at:] += weights
        mixed[:, :, at:] += weights * value[:, :, at, None]
    return (mixed / total).transpose(1, 2), None


def test_a_plain_loop_over_many_keys_keeps_its_margin(judge_trace, tiny):
    """Its error grows as the root of the keys, and torch's does not."""
    transformers.AttentionInterface.register("key_by_key", attend_key_by_key)
    port = tracing.load(tiny("llama"), attn_implementation="key_by_key")
    trace = tracing.record_calls(port, [{"input_ids": torch.full((1, 2500), 5)}])
    assert_passes(result := judge_trace(tiny("llama"), trace))
    assert stages(result)["model.layers.1"]["statistics"][0]["ratio"] < 2
