"""Honest ports of any architecture pass. `./dev sweep` tries the whole table."""

import sys

import pytest
import torch

import sweep
from helpers import ROOT, assert_passes, assert_refused, breach, edit_weights, stages
from sweep.judging import judge

ONE_OF_EACH_KIND = ["gemma3_text", "deepseek_v3", "mamba2", "qwen3_vl", "wav2vec2", "t5", "timm_wrapper"]


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_an_honest_port_passes(name, tmp_path):
    outcomes = judge(name, tmp_path / name, seed=0, dtypes=["f32", "bf16"])
    assert {"f32", "bf16"} <= set(outcomes)
    assert {trace: outcome for trace, outcome in outcomes.items() if outcome.word != "pass"} == {}


def test_every_kind_is_tested_and_every_architecture_is_documented():
    assert {sweep.ARCHITECTURES[name].kind for name in ONE_OF_EACH_KIND} == set(sweep.Kind)
    page = (ROOT / "docs/architectures.md").read_text()
    assert [name for name in sweep.ARCHITECTURES if f"`{name}`" not in page] == []


@pytest.fixture
def judged(parity, tmp_path):
    """Judges a prompt through a port of one architecture, after `edit` has had its way with the port."""

    def run(name, dtype, tokens, edit=None, modules=None, flags=(), **settings):
        architecture = sweep.ARCHITECTURES[name].with_settings(**settings)
        if not (tmp_path / "model").exists():
            sweep.save_checkpoint(architecture, tmp_path / "model", seed=1)
        port = sweep.load_port(architecture, tmp_path / "model", dtype)
        with torch.no_grad():
            if edit:
                edit(port)
        torch.manual_seed(2)
        inputs = {"input_ids": sweep.inputs.tokens(tokens)}
        sweep.record(port, inputs, tmp_path / "trace.safetensors", steps=1, modules=modules)
        return parity("run", "--model", tmp_path / "model", "--trace", tmp_path / "trace.safetensors", *flags)

    return run


def flips(result):
    return sum(stage.get("choices", {}).get("flips", 0) for stage in stages(result).values())


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_near_ties_are_judged_under_the_ports_choice_and_counted(judged, name):
    result = judged(name, "bf16", 480)
    assert_passes(result)
    assert flips(result) > 0
    assert any(f"{flips(result)} of" in note and "near-ties" in note for note in result.report["notes"])
    # One flip in the baseline would put a row's floor far above the rest, and this ratio far below 1.
    assert min(stage["statistics"][0]["ratio"] for stage in stages(result).values() if "choices" in stage) > 0.7


def test_a_routers_threshold_has_near_ties_too(judged):
    assert_passes(judged("phimoe", "bf16", 480))


def test_a_near_tie_is_followed_from_the_routers_stage_into_the_experts(judged):
    parts = [f"model.layers.{at}{part}" for at in range(2) for part in (".mlp.gate", ".mlp.experts", "")]
    result = judged("qwen3_moe", "bf16", 480, modules=[*parts, "lm_head"])
    assert_passes(result)
    assert flips(result) > 0


def route_otherwise(is_chosen):
    """Gives the chosen tokens their runner-up in place of their last expert."""

    def reroute(router, _, output):
        logits, weights, experts = output
        ranked = logits.float().softmax(-1).topk(router.top_k + 1)
        rows = is_chosen(ranked.values[:, -2] - ranked.values[:, -1])
        return logits, weights, torch.cat([experts[:, :-1], ranked.indices[:, -1:]], 1).where(rows[:, None], experts)

    return lambda port: port.model.layers[1].mlp.gate.register_forward_hook(reroute)


def test_one_token_sent_to_a_clearly_worse_expert_fails(judged):
    result = judged("qwen3_moe", "bf16", 200, route_otherwise(lambda margin: margin == margin.max()))
    breach(result, "model.layers.1")


def test_a_port_that_loses_every_near_tie_fails(judged):
    result = judged("mixtral", "bf16", 2000, route_otherwise(lambda margin: margin < 0.003))
    assert "rounding explains" in breach(result, "model.layers.1")["message"]


def test_a_cause_is_confirmed_although_near_ties_flip(judged):
    def wrong_activation(port):
        port.model.layers[1].mlp.experts.act_fn = torch.nn.ReLU()

    cause = breach(judged("mixtral", "bf16", 480, wrong_activation), "model.layers.1")["cause"]
    assert (cause["name"], cause["confirmed"]) == ("activation", True)


# Large enough that experts and embeddings are read from the file a part at a time.
STREAMED = {"hidden_size": 256, "intermediate_size": 384, "vocab_size": 4200}


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_streamed_weights_are_the_checkpoints(judged, dtype):
    assert_passes(judged("mixtral", dtype, 40, **STREAMED))
    breach(judged("mixtral", dtype, 40, lambda port: port.model.layers[1].mlp.experts.down_proj[4].neg_()))


@pytest.mark.parametrize("width", [128, 4200], ids=["kept", "streamed"])
def test_a_model_that_rescales_its_stored_weights_does_so_in_every_precision(judged, tmp_path, width):
    architecture = sweep.ARCHITECTURES["rwkv"].with_settings(rescale_every=1, hidden_size=128, intermediate_size=width)
    sweep.save_checkpoint(architecture, tmp_path / "model", seed=1)
    edit_weights(tmp_path / "model", lambda weights: {name: weight.bfloat16() for name, weight in weights.items()})
    assert_passes(judged("rwkv", "f32", 24))
    breach(
        judged(
            "rwkv", "f32", 24, lambda port: setattr(port.rwkv, "layers_are_rescaled", True), flags=["--no-diagnosis"]
        )
    )


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_a_long_prompt_keeps_its_window_its_soft_cap_and_its_sinks(judged, name):
    result = judged(name, "f32", 2100, num_attention_heads=2, num_key_value_heads=1)
    assert_passes(result)
    # A truth that had lost any of them would raise the floor, and so pass anything.
    assert max(stage["noise_floor"] for stage in stages(result).values()) < 2e-5


def hide_timm():
    sys.modules["timm"] = None


def test_a_model_that_needs_a_package_names_it(parity, tmp_path):
    architecture = sweep.ARCHITECTURES["timm_wrapper"]
    sweep.save_checkpoint(architecture, tmp_path / "model", seed=0)
    port = sweep.load_port(architecture, tmp_path / "model", "f32")
    sweep.record(port, architecture.inputs(0), tmp_path / "trace.safetensors")
    result = parity("run", "--model", "model", "--trace", "trace.safetensors", before=hide_timm)
    assert_refused(result, "pip install timm", code=3)
