"""Traces of ports that round less than their dtype says, with and without a map that states it."""

import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch

import parity as recording
import tracing
from helpers import assert_passes, assert_refused, breach, stages
from runtimes.to_onnx import load


def to_q8_0(values):
    blocks = values.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step.half()).flatten(-2)


def to_fp8(values):
    step = values.abs().max() / 448
    return (values / step).to(torch.float8_e4m3fn).float() * step


def round_inputs(rounder):
    def change(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, args: rounder(args[0]))

    return change


def cut_to_tf32(values):
    return (values.contiguous().view(torch.int32) >> 13 << 13).view(torch.float32)


def multiply(product):
    def change(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = partial(product, weight=module.weight)

    return change


def in_cut_tf32(x, weight):
    return cut_to_tf32(x) @ cut_to_tf32(weight).T


def with_f16_sums(x, weight):
    total = torch.zeros((), dtype=torch.float16)
    for start in range(0, x.shape[-1], 16):
        total = (total + x[..., start : start + 16] @ weight[:, start : start + 16].T).half()
    return total.float()


def enlarge_an_mlp(model):
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: 1.1 * output)


def keep_weights_in_f16(model):
    for weight in model.parameters():
        weight.data = weight.data.half().float()


@pytest.fixture
def judge(parity, seeded, tmp_path):
    def run(*changes, table=None, words=()):
        model, recorder = load(seeded("llama")), recording.Recorder()
        for change in changes:
            change(model)
        with recorder.attach(model), torch.no_grad():
            model(input_ids=torch.arange(200)[None])
        recorder.save(tmp_path / "trace")
        (tmp_path / "map.toml").write_text(table or "")
        return parity("run", "--model", seeded("llama"), "--trace", "trace", "--map", "map.toml", *words)

    return run


@pytest.mark.parametrize(
    ("change", "table"),
    [
        (keep_weights_in_f16, 'dtype = { "weights" = "f16" }'),
        (round_inputs(to_q8_0), 'dtype = { "*" = "q8_0" }'),
        (round_inputs(to_fp8), 'dtype = { "*" = "fp8" }'),
        (multiply(in_cut_tf32), 'dtype = { "*" = "tf32_rz" }'),
        (multiply(with_f16_sums), 'dtype = { "sums" = "f16_sums_16" }'),
    ],
)
def test_an_imprecise_port_is_told_the_map_under_which_it_passes(judge, change, table):
    result = judge(change)
    assert (breach(result)["kind"], breach(result)["mixture"]) == ("precision", table)
    assert table in result.stdout
    assert_passes(judge(change, table=table))
    breach(judge(change, enlarge_an_mlp, table=table, words=["--no-diagnosis"]), "model.layers.1")


def test_a_stated_format_covers_cutting_to_it(judge):
    result = judge(multiply(in_cut_tf32), table='dtype = { "*" = "tf32" }')
    assert_passes(result)
    assert "toward zero" in result.stdout


@pytest.mark.parametrize(("scale", "has_queries"), [(1.0, True), (0.0731, False)])
def test_a_16_bit_port_is_told_of_its_fp8_cache(judge_trace, tiny, scale, has_queries):
    port = tracing.load(tiny("llama"), torch.bfloat16, attn_implementation="eager")
    code = sys.modules[type(port).__module__]

    def stored(values):
        return ((values.float() / scale).to(torch.float8_e4m3fn).float() * scale).bfloat16()

    def attend(real, module, query, key, value, *args, **options):
        return real(module, stored(query) if has_queries else query, stored(key), stored(value), *args, **options)

    with patch.object(code, "eager_attention_forward", partial(attend, code.eager_attention_forward)):
        trace = tracing.record_calls(port, tracing.prompt_and_steps(2))
    found = breach(judge_trace(tiny("llama"), trace))
    assert found["kind"] == "precision"
    assert '"kv" = "fp8_fixed"' in found["mixture"]
    assert ("queries" in found["mixture"]) == has_queries
    assert_passes(judge_trace(tiny("llama"), trace, map=found["mixture"]))


def test_a_faint_fault_is_not_taken_for_imprecision(judge):
    """Its error is that of f16, and points another way."""

    def add_noise(model):
        noise = 2e-4 * torch.randn(200, 256, generator=torch.Generator().manual_seed(0))
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output + noise)

    assert breach(judge(add_noise), "model.layers.0")["kind"] == "function"


def test_quantised_floors_have_a_tighter_limit_than_16_bit_ones(judge):
    def enlarge(model):
        model.model.layers[1].mlp.down_proj.weight.data *= 1.02

    result = judge(round_inputs(to_q8_0), enlarge, table='[dtype]\n"*" = "Q8_0"')
    breach(result, "model.layers.1")
    whole = stages(result)["model.layers.0"]["statistics"][0]
    assert 0.9 < whole["ratio"] < 1.1 < whole["limit"] < 1.5
    assert_refused(judge(table='[dtype]\n"*" = "q9"'), "q8_k", "f16")
