"""A 16-bit stage that spans several blocks, such as the logits alone, is tested for a fault in any one of them."""

import re

import pytest
import torch
import transformers

import sweep
from helpers import assert_passes, breach, stages

LOGITS = ["output.logits"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")

    def built(name):
        architecture = sweep.ARCHITECTURES[name]
        if name == "llama":
            architecture = architecture.with_settings(num_hidden_layers=4, vocab_size=512)
        if not (root / name).exists():
            sweep.save_checkpoint(architecture, root / name, seed=5)
        return architecture, root / name

    return built


@pytest.fixture
def recorded(checkpoints, tmp_path):
    def call(tokens, fault=None, name="llama", steps=0, modules=LOGITS, path="trace.safetensors", batch=1):
        architecture, folder = checkpoints(name)
        port = sweep.load_port(architecture, folder, "bf16")
        if fault:
            fault(port.model.layers)
        ids = torch.randint(4, 140, (batch, tokens), generator=torch.Generator().manual_seed(0))
        sweep.record(port, {"input_ids": ids}, tmp_path / path, steps=steps, modules=modules)
        return folder

    return call


@pytest.fixture
def judged(parity, recorded):
    def call(tokens, fault=None, *words, before=None, **options):
        folder = recorded(tokens, fault, **options)
        return parity("run", "--model", folder, "--trace", "trace.safetensors", *words, before=before)

    return call


def gain(layer, branch, factor, only_if=lambda output: True):
    def scaled(_, args, output):
        own = output[0] if isinstance(output, tuple) else output
        own = (own.float() * factor).to(own.dtype) if only_if(own) else own
        return (own, *output[1:]) if isinstance(output, tuple) else own

    return lambda layers: layers[layer].get_submodule(branch).register_forward_hook(scaled)


def reason_of_incomplete(result):
    assert (result.code, result.report["verdict"]) == (2, "incomplete"), result
    return stages(result, "not_run")["output.logits"]["reason"]


def test_a_short_input_is_incomplete_and_the_length_that_it_asks_for_passes(judged):
    reason = reason_of_incomplete(judged(1))
    assert "trace every block" in reason
    assert_passes(judged(int(re.search(r"about (\d+) tokens", reason)[1])))


@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "gpt2", "bert"])
def test_honest_logits_of_enough_tokens_pass(judged, name):
    result = judged(48, name=name, batch=8)
    assert_passes(result)
    assert any("any one branch" in fault["detail"] for fault in result.report["below_floor"]["ruled_out"])


def test_decode_steps_take_nothing_from_a_long_prompt(judged):
    assert_passes(judged(384, steps=3))


def test_decode_steps_add_to_a_short_prompt(judged):
    reason_of_incomplete(judged(1))
    assert_passes(judged(1, steps=24))


def test_a_short_case_passes_beside_one_that_traces_every_block(parity, recorded, tmp_path):
    (tmp_path / "traces").mkdir()
    recorded(1, path="traces/a.safetensors")
    folder = recorded(1, modules=None, path="traces/b.safetensors")
    assert_passes(parity("run", "--model", folder, "--trace", "traces"))


@pytest.mark.parametrize(("layer", "branch", "factor"), [(0, "self_attn", 1.05), (2, "mlp", 0.95)])
def test_a_gain_in_one_layer_is_caught_and_named(judged, layer, branch, factor):
    cause = breach(judged(128, gain(layer, branch, factor)), "output.logits")["cause"]
    assert cause["confirmed"]
    assert f"`model.layers.{layer}.{branch}` is scaled" in cause["detail"]


def test_a_gain_that_the_floor_lets_through_is_a_breach(judged):
    fault = gain(3, "mlp", 1.03)
    assert_passes(judged(384, fault, "--no-below-floor"))
    first = breach(judged(384, fault, "--no-diagnosis"), "output.logits")
    assert "within its noise floor" in first["message"]
    assert "`model.layers.3." in first["cause"]["detail"]
    assert not first["cause"]["confirmed"]


def test_an_activation_in_one_layer_is_caught_and_named(judged):
    def fault(layers):
        layers[2].mlp.act_fn = transformers.activations.GELUActivation()

    cause = breach(judged(64, fault), "output.logits")["cause"]
    assert (cause["name"], cause["confirmed"]) == ("activation", True)
    assert "`model.layers.2.mlp.act_fn`" in cause["detail"]


def test_a_gain_in_decode_steps_only_is_caught(judged):
    fault = gain(2, "mlp", 1.08, only_if=lambda output: output.shape[1] == 1)
    assert breach(judged(384, fault, "--no-diagnosis", steps=16))["stage"].startswith("step.")


def break_backward_passes():
    def grad(*args, **kwargs):
        raise ArithmeticError("broken on purpose")

    torch.autograd.grad = grad


def test_a_crash_in_the_test_is_no_pass(judged):
    assert "broken on purpose" in reason_of_incomplete(judged(384, before=break_backward_passes))
