"""Causes that come from the model, and faults below the floor. Each port is transformers with one thing changed."""

import re
import shutil
import time

import pytest
import torch
import transformers
from torch import nn

import forked
import honest_ports
import sweep
import tracing
from helpers import PICTURES, assert_passes, breach, edit_json, stages
from planted import scoring
from planted.written import WRITTEN

LAYER = "model.layers.1"


@pytest.fixture
def judged(parity, checkpoints, tmp_path):
    def call(name, fault, *words, dtype="f32", inputs=None, steps=0):
        architecture = sweep.ARCHITECTURES[name]
        port = sweep.load_port(architecture, checkpoints(name), dtype)
        with torch.no_grad():
            fault(port.get_submodule(LAYER))
        sweep.record(port, inputs or architecture.inputs(3), tmp_path / "trace", steps=steps)
        return parity("run", "--model", checkpoints(name), "--trace", tmp_path / "trace", *words)

    return call


def confirmed(result, stage=None):
    cause = breach(result, stage)["cause"]
    assert cause, result
    assert cause["confirmed"], result
    return cause


def scale_output(module, factor, only_if=lambda output: True):
    module.register_forward_hook(lambda _, args, out: (out.float() * factor).to(out.dtype) if only_if(out) else out)


def set_epsilons(layer, epsilon):
    layer.input_layernorm.variance_epsilon = layer.post_attention_layernorm.variance_epsilon = epsilon


def swap_gate_and_up(layer):
    layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


def widen_window(layer):
    def hook(_, args, kwargs):
        behind = torch.arange(args[0].shape[1])[:, None] - torch.arange(args[0].shape[1])
        return args, kwargs | {"attention_mask": ((behind >= 0) & (behind < 11))[None, None]}

    layer.register_forward_pre_hook(hook, with_kwargs=True)


def forget_to_normalise(layer):
    def hook(_, args, output):
        logits, _, chosen = output
        return logits, logits.softmax(-1).gather(-1, chosen), chosen

    layer.mlp.gate.register_forward_hook(hook)


def cancel_residual(layer):
    given = []
    layer.input_layernorm.register_forward_pre_hook(lambda _, args: given.append(args[0]))
    return lambda _, args, output: (output[0] - given[-1], *output[1:])


FAULTS = {
    "`self_attn.q_norm` is skipped": ("qwen3", lambda layer: setattr(layer.self_attn, "q_norm", nn.Identity())),
    "`input_layernorm.weight` is 1 too high": ("gemma", lambda layer: layer.input_layernorm.weight.add_(1)),
    "`mlp.gate_proj` and `mlp.up_proj` are swapped": ("llama", swap_gate_and_up),
    "`residual_multiplier` in `model.layers.1` is ignored": (
        "granite",
        lambda layer: setattr(layer, "residual_multiplier", 1.0),
    ),
    "`sliding_window` is 11; the config has 10": ("mistral", widen_window),
    "the output of `mlp` is scaled: it is 1.07 times": ("llama", lambda layer: scale_output(layer.mlp, 1.07)),
    "use epsilon 0.0003; the reference uses 1e-6": ("llama", lambda layer: set_epsilons(layer, 3e-4)),
    "`hidden_states = residual + hidden_states` (number 1 of 2 such), and keeps only its right side": (
        "llama",
        lambda layer: layer.self_attn.register_forward_hook(cancel_residual(layer)),
    ),
    "leaves out the division that normalises": ("mixtral", forget_to_normalise),
}


@pytest.mark.parametrize("sentence", FAULTS)
def test_a_cause_is_said_in_the_checkpoints_terms(judged, sentence):
    assert sentence in confirmed(judged(*FAULTS[sentence]), LAYER)["detail"]


@pytest.mark.parametrize(
    "title",
    ["mean over the tokens", "branches added", "residual added twice", "norm after the sum", "norms after RoPE"],
)
def test_a_slip_in_a_modules_own_code_is_named(title):
    (fault,) = (fault for fault in WRITTEN if fault.title == title)
    _, found = scoring.judge(fault.architecture, fault, 0, "f32")
    assert found["cause"]["confirmed"]
    assert re.search(fault.right_cause, found["cause"]["detail"])


def test_ignored_rope_scaling_is_not_called_a_wrong_theta(parity, checkpoints, tmp_path):
    folder, plain = checkpoints("llama_yarn"), {"rope_type": "default", "rope_theta": 1e4}
    port = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, rope_parameters=plain)
    sweep.record(port, sweep.ARCHITECTURES["llama"].inputs(3), tmp_path / "trace", steps=0, modules=["model.layers.*"])
    cause = confirmed(parity("run", "--model", folder, "--trace", tmp_path / "trace"))
    assert cause["detail"] == "`rope_scaling` (yarn) is ignored"


@pytest.mark.parametrize(
    ("name", "edit", "stage", "words"),
    [
        ("dynamic_rope", {"rope_theta": 5e4}, "model.layers.0", "theta is 50000;"),
        (
            "long_rope",
            {"long_factor": tracing.LONG_ROPE["short_factor"]},
            "step.2.model.layers.0",
            "uses `short_factor` at a length",
        ),
    ],
)
def test_a_table_that_follows_the_length_is_made_anew_under_a_hypothesis(judge_trace, tiny, name, edit, stage, words):
    port = tracing.load(tiny(name), rope_parameters=tracing.TINY[name][1]["rope_parameters"] | edit)
    result = judge_trace(tiny(name), tracing.record_calls(port, tracing.prompt_and_steps(2)))
    assert words in confirmed(result, stage)["detail"]


def test_two_faults_in_one_stage_are_both_named(judged):
    def fault(layer):
        set_epsilons(layer, 1e-4)
        layer.mlp.act_fn = nn.GELU()

    cause = confirmed(judged("llama", fault), LAYER)
    assert cause["name"] == "activation+norm-epsilon"
    assert "epsilon 0.0001" in cause["detail"]


def test_rivals_that_the_input_cannot_tell_apart_are_both_given(judged):
    def fault(layer):
        layer.mlp.act_fn = nn.GELU()

    detail = confirmed(judged("llama", fault, dtype="bf16"), LAYER)["detail"]
    assert detail == "`mlp.act_fn` is either erf or tanh GELU; the reference uses SiLU"


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_an_error_that_no_edit_explains_gets_no_cause(judged, dtype):
    def fault(layer):
        torch.manual_seed(0)
        weight = layer.mlp.down_proj.weight
        weight.mul_(1.03).add_(0.01 * torch.randn(weight.shape))

    first = breach(judged("llama", fault, dtype=dtype), LAYER)
    assert first["cause"] is None
    assert first["hypotheses_tried"] > 100


def test_the_search_stops_when_its_time_is_up(judged):
    first = breach(judged("llama", swap_gate_and_up, "--diagnosis-seconds", 0), LAYER)
    assert first["cause"] is None
    assert "stopped after 0 s" in " ".join(first["pattern"])


def test_a_hypothesis_that_raises_is_reported(parity, checkpoints, tmp_path, judged):
    judged("llama", swap_gate_and_up, "--no-diagnosis")
    words = ("run", "--model", checkpoints("llama"), "--trace", tmp_path / "trace")
    result = parity(*words, before=break_one_activation)
    assert "are swapped" in confirmed(result)["detail"]
    assert "is ReLU" in next(line for line in breach(result)["pattern"] if "could not be run" in line)


def break_one_activation():
    def relu(x):
        if x.ndim > 1:
            raise ArithmeticError("broken on purpose")
        return x.clamp(min=0)

    nn.functional.relu = relu


def long_prompt():
    return {"input_ids": torch.randint(4, 140, (1, 300), generator=torch.Generator().manual_seed(0))}


def test_a_gain_below_the_floor_is_a_breach_with_its_cause(judged):
    def fault(layer):
        scale_output(layer.mlp, 1.01)

    assert_passes(judged("llama", fault, "--no-below-floor", dtype="bf16", inputs=long_prompt()))
    result = judged("llama", fault, dtype="bf16", inputs=long_prompt())
    assert "within its noise floor" in breach(result, LAYER)["message"]
    assert confirmed(result)["detail"].startswith("the output of `mlp` is scaled: it is 1.0")


def test_a_similar_activation_below_the_floor_is_a_breach_with_its_cause(parity, checkpoints, tmp_path):
    architecture = sweep.ARCHITECTURES["gemma2"]
    port = sweep.load_port(architecture, checkpoints("gemma2"), "bf16")
    for layer in port.model.layers:
        layer.mlp.act_fn = transformers.activations.QuickGELUActivation()
    sweep.record(port, long_prompt(), tmp_path / "trace")
    words = ("run", "--model", checkpoints("gemma2"), "--trace", tmp_path / "trace")
    assert_passes(parity(*words, "--no-below-floor"))
    assert confirmed(parity(*words))["name"] == "activation"


def test_a_gain_in_decode_steps_only_is_found_in_one(judged):
    def fault(layer):
        scale_output(layer.mlp, 1.05, only_if=lambda output: output.shape[1] == 1)

    result = judged("llama", fault, dtype="bf16", steps=8)
    assert breach(result)["stage"].startswith("step.")
    assert confirmed(result)["name"] == "module-gain"


def test_a_pass_says_what_was_ruled_out_and_what_was_too_small(judged):
    result = judged("llama", lambda layer: None, dtype="bf16", inputs=long_prompt())
    assert_passes(result)
    listed = {key: {fault["detail"] for fault in faults} for key, faults in result.report["below_floor"].items()}
    assert {"erf GELU for SiLU", "the output of `mlp` 1% too large or too small"} <= listed["ruled_out"]
    assert "epsilon 1e-5 for 1e-6" in listed["too_small"] - listed["ruled_out"]


@pytest.mark.parametrize("kind", ["llama", "siglip"])
def test_an_honest_port_in_jax_raises_no_alarm(parity, tmp_path, kind):
    forked.call(honest_ports.record_in_jax, tmp_path, kind, "bf16", range(2))
    for seed in "01":
        assert_passes(parity("run", "--model", f"{seed}/model", "--trace", f"{seed}/trace.safetensors"))


def test_jaxs_default_gelu_is_told_from_the_exact_one_in_bf16(parity, tmp_path):
    forked.call(honest_ports.record_in_jax, tmp_path, "siglip", "bf16", range(1), 384)
    edit_json(tmp_path / "0/model/config.json", lambda config: config.update(hidden_act="gelu"))
    result = parity("run", "--model", "0/model", "--trace", "0/trace.safetensors")
    assert confirmed(result)["detail"] == "`mlp.activation_fn` is tanh GELU; the reference uses erf GELU"


def judge_inputs(parity, folder, tmp_path, inputs, *request):
    port = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    sweep.record(port, inputs, tmp_path / "trace", steps=0)
    return parity("run", "--model", folder, "--trace", tmp_path / "trace", *request)


def asked(folder, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image"}, {"type": "text", "text": "Hi"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return dict(processor(text=[prompt], images=[[str(PICTURES / "wide.png")]], return_tensors="pt", **options))


REQUEST = ("--image", PICTURES / "wide.png", "--prompt", "Hi")


@pytest.mark.parametrize(
    ("options", "name"),
    [({"resample": 2}, "resize-filter"), ({"image_std": [0.5] * 3, "image_mean": [0.5] * 3}, "normalise-constants")],
)
def test_a_traces_wrong_pixels_are_named(parity, shared_checkpoint, tmp_path, options, name):
    folder = shared_checkpoint("qwen2_vl")
    result = judge_inputs(parity, folder, tmp_path, asked(folder, **options), *REQUEST)
    assert confirmed(result, "input.pixel_values")["name"] == name


def test_a_traces_missing_markers_are_spelt_out(parity, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("qwen2_vl")
    inputs, config = asked(folder), transformers.AutoConfig.from_pretrained(folder)
    ids = inputs["input_ids"]
    kept = (ids[0] != config.vision_start_token_id) & (ids[0] != config.vision_end_token_id)
    inputs = {name: value[:, kept] if value.shape == ids.shape else value for name, value in inputs.items()}
    cause = confirmed(judge_inputs(parity, folder, tmp_path, inputs, *REQUEST), "input.input_ids")
    assert cause["name"] == "markers-missing"
    assert "<|vision_start|><|vision_end|>" in cause["detail"]


def test_a_traces_plain_positions_for_m_rope_are_named(parity, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("qwen2_vl")
    inputs = asked(folder)
    inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1]).expand(3, 1, -1)
    assert confirmed(judge_inputs(parity, folder, tmp_path, inputs), "input.position_ids")["name"] == "position-routing"


def test_a_wrong_cache_is_not_blamed_on_a_part_of_a_layer_that_passed(judge_trace, tiny, tmp_path):
    """A norm that doubled its output would double the keys too."""
    recorder = tracing.record_calls(tracing.load(tiny("llama")), tracing.prompt_and_steps(0), states=True)
    tensors = tracing.tensors_of(recorder, tmp_path)
    tensors["kv.1.key"] *= 2
    cause = breach(judge_trace(tiny("llama"), tensors), "kv.1.key")["cause"]
    assert not (cause and cause["confirmed"])


def test_a_loosely_fitted_gain_is_not_given_as_one_number(judged):
    """A norm follows this attention, so its gain shows only through the epsilon."""
    detail = confirmed(judged("olmo2", lambda layer: scale_output(layer.self_attn.v_proj, 0.7085)))["detail"]
    low, high = map(float, re.search(r"between ([\d.]+) and ([\d.]+)", detail).groups())
    assert low <= 0.7085 <= high


def test_a_dropped_branch_is_not_blamed_on_the_norm_before_it(judged):
    cause = confirmed(judged("llama", lambda layer: scale_output(layer.mlp, 0)), LAYER)
    assert cause["detail"] == "the output of `mlp` is dropped"


def test_a_fault_in_one_decode_row_is_not_taken_for_imprecision(judged):
    def gelu_in_decode(layer):
        def hook(_, args, output):
            return nn.functional.gelu(args[0]) if output.shape[1] == 1 else output

        layer.mlp.act_fn.register_forward_hook(hook)

    result = judged("llama", gelu_in_decode, steps=1)
    assert confirmed(result, f"step.1.{LAYER}")["name"] == "activation"
    assert (breach(result)["kind"], breach(result).get("mixture")) == ("function", None)


def test_a_fault_that_only_tips_near_ties_is_named_in_16_bits(parity, tmp_path):
    """The router's correction bias is kept in f32, and the port rounds it."""
    architecture = sweep.ARCHITECTURES["deepseek_v3"].with_settings(n_routed_experts=36, num_experts_per_tok=4)
    sweep.save_checkpoint(architecture, tmp_path / "model", seed=3)
    port = sweep.load_port(architecture, tmp_path / "model", "bf16")
    router = port.get_submodule(f"{LAYER}.mlp.gate")
    router.e_score_correction_bias = 7 + 0.25 * torch.rand(36, generator=torch.Generator().manual_seed(0))
    port.save_pretrained(tmp_path / "model")
    router.e_score_correction_bias = router.e_score_correction_bias.bfloat16().float()
    sweep.record(port, {"input_ids": sweep.inputs.tokens(128)}, tmp_path / "trace", steps=0)
    cause = confirmed(parity("run", "--model", "model", "--trace", "trace"), LAYER)
    assert cause["detail"] == "`mlp.gate.e_score_correction_bias` is rounded to bf16"


def break_least_squares():
    def lstsq(*args, **kwargs):
        raise ArithmeticError("broken on purpose")

    torch.linalg.lstsq = lstsq


def test_a_crash_below_the_floor_leaves_the_stage_unjudged(parity, checkpoints, tmp_path, judged):
    assert_passes(judged("llama", lambda layer: None, dtype="bf16"))
    result = parity("run", "--model", checkpoints("llama"), "--trace", tmp_path / "trace", before=break_least_squares)
    assert (result.code, result.report["verdict"]) == (2, "incomplete")
    assert "broken on purpose" in stages(result, "not_run")[LAYER]["reason"]


def test_a_breach_below_the_floor_stands_when_there_is_no_time_to_confirm_its_cause(judged):
    words = (lambda layer: scale_output(layer.mlp, 1.01), "--diagnosis-seconds", 0)
    first = breach(judged("llama", *words, dtype="bf16", inputs=long_prompt()), LAYER)
    assert "within its noise floor" in first["message"]
    assert (first["cause"]["name"], first["cause"]["confirmed"]) == ("module-gain", False)


def end_time_at_the_weights():
    """The clock runs out as the search turns to the weights, some of whose edits rival a gain."""
    transposed, clock = torch.Tensor.flip, time.process_time

    def flip(*args, **kwargs):
        time.monotonic = time.process_time = lambda: clock() + 1e12
        return transposed(*args, **kwargs)

    torch.Tensor.flip = flip


def test_a_search_that_runs_out_of_time_confirms_nothing(parity, checkpoints, tmp_path, judged):
    assert confirmed(judged("llama", lambda layer: scale_output(layer.mlp, 1.0713), dtype="bf16"))
    words = ("run", "--model", checkpoints("llama"), "--trace", tmp_path / "trace")
    first = breach(parity(*words, before=end_time_at_the_weights), LAYER)
    assert "stopped after" in " ".join(first["pattern"])
    assert (first["cause"]["name"], first["cause"]["confirmed"]) == ("module-gain", False)


def steeper_silu(layer):
    layer.mlp.act_fn.forward = lambda x: (x.float() * torch.sigmoid(1.05 * x.float())).to(x.dtype)


def gain_in_half_the_rows(layer):
    def hook(_, args, output):
        return (output.float() * (1 + 0.014 * (torch.arange(output.shape[1]) % 2))[:, None]).to(output.dtype)

    layer.mlp.register_forward_hook(hook)


@pytest.mark.parametrize(
    ("fault", "true_words"),
    [
        (lambda layer: scale_output(layer.input_layernorm, 0.9935), "`input_layernorm` is scaled"),
        (steeper_silu, "`mlp.act_fn` bends"),
        (gain_in_half_the_rows, None),
    ],
)
def test_a_small_fault_is_not_confirmed_as_its_lookalike(judged, fault, true_words):
    first = breach(judged("llama", fault, dtype="bf16", inputs=long_prompt()), LAYER)
    assert first["cause"]["confirmed"] == bool(true_words)
    assert (true_words or "") in first["cause"]["detail"]


def test_settings_that_give_the_same_tokens_are_all_named(judge_trace, tiny, tmp_path):
    """The port chose a token that the prompt holds. It may lack the penalty, or only keep the prompt out of it."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "generation_config.json", lambda config: config.update(repetition_penalty=3.0))
    prompt = {"input_ids": torch.arange(3, 230)[None]}
    recorder, output = tracing.record_generation(tracing.load(folder), prompt, max_new_tokens=2, repetition_penalty=1.0)
    recorder.record("tokens", output[0, -2:])
    cause = confirmed(judge_trace(folder, recorder))
    assert cause["name"] == "generation-setting"
    assert re.fullmatch("either the prompt's tokens do not count .* or .* is ignored", cause["detail"])
