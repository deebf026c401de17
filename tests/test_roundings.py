"""Traces of ports that round less than their dtype says, with and without a map that states it."""

import pytest
import torch

import parity as recording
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


def keep_weights_in_f16(model):
    for weight in model.parameters():
        weight.data = weight.data.half().float()


@pytest.fixture
def judge(parity, seeded, tmp_path):
    def run(*changes, table=None):
        model, recorder = load(seeded("llama")), recording.Recorder()
        for change in changes:
            change(model)
        with recorder.attach(model), torch.no_grad():
            model(input_ids=torch.arange(200)[None])
        recorder.save(tmp_path / "trace")
        (tmp_path / "map.toml").write_text(table or "")
        return parity("run", "--model", seeded("llama"), "--trace", "trace", "--map", "map.toml")

    return run


@pytest.mark.parametrize(
    ("change", "table"),
    [
        (keep_weights_in_f16, 'dtype = { "weights" = "f16" }'),
        (round_inputs(to_q8_0), 'dtype = { "*" = "q8_0" }'),
        (round_inputs(to_fp8), 'dtype = { "*" = "fp8" }'),
    ],
)
def test_an_imprecise_port_is_told_the_map_under_which_it_passes(judge, change, table):
    result = judge(change)
    assert (breach(result)["kind"], breach(result)["mixture"]) == ("precision", table)
    assert table in result.stdout
    assert_passes(judge(change, table=table))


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
