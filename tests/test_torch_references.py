"""Any torch module as the reference, in memory or from a function."""

import copy
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn

import parity as package
from helpers import assert_passes, assert_refused, breach, stages

SOURCE = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU()

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 16, 1), nn.ModuleList(Block() for _ in range(3))
        self.drop, self.head = nn.Dropout(0.5), nn.Linear(16, 10)

    def forward(self, picture, gain=1.0):
        x = self.stem(picture) * gain
        for block in self.blocks:
            x = block(x)
        return self.head(self.drop(x.mean((2, 3))))


def make():
    torch.manual_seed(0)
    return Net()


def noisy():
    net = make()
    net.blocks[1].norm.register_forward_hook(lambda _, args, x: x + 1e-3 * torch.randn_like(x))
    return net


def narrow():
    net = make()
    net.blocks[0].forward = lambda x, block=net.blocks[0]: Block.forward(block, x).half().to(x.dtype).half()
    return net


def nothing():
    return 7


def broken():
    return 1 / 0
"""
PICTURE = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    exec(SOURCE, names := {"__name__": "net"})
    return names["make"]().eval()


def recorded(port, *args, modules=None, **kwargs):
    recorder = package.Recorder()
    with torch.no_grad(), recorder.attach(port, modules):
        port(*args, **kwargs)
    return recorder


@pytest.fixture
def judge(parity, tmp_path):
    def call(recorder, *words, reference="net.py:make"):
        return parity("run", "--reference", reference, "--trace", recorder.save(tmp_path / "t.safetensors"), *words)

    return call


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_with_no_tokens_and_no_attention_is_judged_and_diagnosed(judge, net, dtype):
    port, picture = net.to(dtype), PICTURE.to(dtype)
    result = judge(recorded(port, picture, gain=0.5), "--require-coverage")
    assert_passes(result)
    assert list(stages(result)) == ["blocks.0", "blocks.1", "blocks.2", "output.0"]
    assert "training mode" in result.stdout + result.stderr

    port.blocks[1].act = nn.ReLU()
    cause = breach(judge(recorded(port, picture)), "blocks.1")["cause"]
    assert cause["confirmed"]
    assert "`act` is ReLU; the reference uses erf GELU" in cause["detail"]


def test_a_trace_that_stops_short_of_the_result_does_not_pass(judge, net):
    result = judge(recorded(net, PICTURE, modules=["blocks.*"]))
    assert (result.code, result.report["verdict"]) == (2, "incomplete")


def test_no_transformers_is_imported(net, tmp_path):
    trace = recorded(net, PICTURE).save(tmp_path / "t.safetensors")
    (tmp_path / "transformers.py").write_text("raise SystemExit('transformers was imported')")
    words = ["run", "--reference", "net.py:make", "--trace", trace, "--out", "out"]
    done = subprocess.run([sys.executable, "-m", "parity", *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("net.py:noisy", ["not deterministic", "`blocks.1`"]),
        ("net.py:narrow", ["float"]),
        ("net.py:nothing", ["returns int"]),
        ("net.py:broken", ["ZeroDivisionError", "line "]),
        ("net.py:mak", ["no function `mak`", "make"]),
        ("net.py", ["FILE.py:FUNCTION"]),
        ("other.py:make", ["there is no file"]),
    ],
)
def test_a_reference_that_can_give_no_floor_is_refused(judge, net, reference, words):
    assert_refused(judge(recorded(net, PICTURE), reference=reference), *words)


class Scored(NamedTuple):
    scores: torch.Tensor
    state: torch.Tensor


def test_check_takes_a_module_with_nested_arguments_and_named_results():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)])
            self.memory, self.head = nn.LSTM(32, 32, batch_first=True), nn.Linear(32, 5)

        def forward(self, parts, extras):
            x = self.layers[0](sum(parts) * extras["scale"])
            x, (state, _) = self.memory(x)
            return Scored(self.head(x), state)

    torch.manual_seed(0)
    reference, parts = Tagger().eval(), list(torch.randn(2, 2, 9, 32))
    report = package.check(recorded(reference, parts, {"scale": 0.5}), reference)
    assert [stage["name"] for stage in report["cases"][0]["stages"]] == ["layers.0", "output.scores", "output.state"]

    port = copy.deepcopy(reference)
    port.layers[0].norm2.eps = 1e-2
    with pytest.raises(AssertionError, match=r"(?s)layers\.0.*epsilon 0\.01"):
        package.check(recorded(port, parts, {"scale": 0.5}), reference)


def test_check_takes_a_diffusers_transformer():
    from diffusers import DiTTransformer2DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}
    reference = DiTTransformer2DModel(**sizes, in_channels=4, num_embeds_ada_norm=10).eval()
    latents, others = (
        torch.randn(2, 4, 8, 8),
        {"timestep": torch.tensor([7, 300]), "class_labels": torch.tensor([1, 4])},
    )
    package.check(recorded(reference, latents, **others), reference, require_coverage=True)
    package.check(recorded(copy.deepcopy(reference).bfloat16(), latents.bfloat16(), **others), reference)

    port = copy.deepcopy(reference)
    port.transformer_blocks[1].attn1.to_v.bias.data.zero_()
    with pytest.raises(AssertionError, match=r"(?s)transformer_blocks\.1.*bias of `attn1\.to_v` is missing"):
        package.check(recorded(port, latents, **others), reference)


def test_a_variable_that_the_reference_sets_goes_through_paritys_lock_to_its_children(judge, net, tmp_path):
    """Python's own `putenv` would free the variables while a thread of parity's reads them."""
    checks = """
import os, posix, subprocess, pytest
assert os.putenv is not posix.putenv and os.unsetenv is not posix.unsetenv
os.environ["SET"], os.environ["UNSET"] = "é", "x"
del os.environ["UNSET"]
assert subprocess.check_output("echo $SET$UNSET", shell=True) == "é\\n".encode()
for name in ("", "a=b", "a\\0"):
    pytest.raises(ValueError, os.putenv, name, "x")
"""
    (tmp_path / "net.py").write_text(SOURCE + checks)
    assert_passes(judge(recorded(net, PICTURE)))
