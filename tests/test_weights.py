"""`parity weights` on GGUF and safetensors files. ONNX files are in test_onnx.py."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import assert_passes, assert_refused, breach, edit_json, edit_weights, stages
from parity import Recorder
from runtimes.to_gguf import write_gguf

LAYER = "weights.model.layers."


@pytest.fixture
def judge(parity, seeded):
    def run(file, *words, model="llama"):
        return parity("weights", "--model", seeded(model) if isinstance(model, str) else model, file, *words)

    return run


def causes(result):
    breaches = [breach(result), *result.report["later_breaches"]]
    assert all(found["cause"] and found["cause"]["confirmed"] for found in breaches), result.stdout
    return {found["stage"].removeprefix(LAYER): found["cause"]["name"] for found in breaches}


@pytest.mark.parametrize(
    ("model", "kind"), [("llama", "Q4_0"), ("llama", "F16"), ("qwen2", "Q5_1"), ("gemma3_text", "Q8_0")]
)
def test_an_honest_gguf_passes_with_every_tensor_judged(judge, seeded, tmp_path, model, kind):
    result = judge(write_gguf(seeded(model), tmp_path / "file", kind), model=model)
    assert_passes(result)
    judged = set(stages(result))
    assert {f"weights.{name}" for name in load_file(seeded(model) / "model.safetensors")} < judged
    assert {"config.rms_norm_eps", "config.rope_theta", "config.num_key_value_heads"} < judged


def test_each_fault_of_a_converter_is_named(judge, seeded, tmp_path):
    def convert_badly(tensors):
        gate, up = "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
        tensors["blk.0.attn_output.weight"] = tensors["blk.0.attn_output.weight"].T
        tensors["blk.0.attn_norm.weight"] += 1
        tensors["blk.1.attn_v.weight"] = tensors["blk.0.attn_v.weight"]
        tensors["blk.1.ffn_up.weight"] = tensors["blk.1.ffn_gate.weight"]
        tensors["blk.1.attn_q.weight"] = original["model.layers.1.self_attn.q_proj.weight"].numpy()
        tensors["blk.1.attn_output.weight"] *= 1.05
        tensors["blk.1.ffn_norm.weight"][:] = 1
        del tensors["blk.1.ffn_down.weight"]

    original = load_file(seeded("llama") / "model.safetensors")
    settings = {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 5e5, "attention.scale": 0.0625}
    path = write_gguf(seeded("llama"), tmp_path / "file", "Q4_0", convert_badly, settings)
    # Q4_0 stores two codes in each byte, after a scale of two bytes.
    down = next(t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "blk.0.ffn_down.weight")
    codes = down.data.reshape(-1, 18)[:, 2:]
    codes[:] = np.minimum((codes & 15) + 1, 15) | np.minimum((codes >> 4) + 1, 15) << 4
    down.data.flush()

    result = judge(path, "--keep-going")
    assert causes(result) == {
        "config.rms_norm_eps": "wrong-setting",
        "config.rope_theta": "wrong-setting",
        "config.attention_scale": "wrong-setting",
        "0.input_layernorm.weight": "offset-weight",
        "0.mlp.down_proj.weight": "shifted-zero-point",
        "0.mlp.gate_proj.weight": "swapped-weights",
        "0.mlp.up_proj.weight": "swapped-weights",
        "0.self_attn.o_proj.weight": "transposed-weight",
        "1.mlp.down_proj.weight": "missing-weight",
        "1.mlp.up_proj.weight": "copied-weight",
        "1.post_attention_layernorm.weight": "constant-weight",
        "1.self_attn.o_proj.weight": "scaled-weight",
        "1.self_attn.q_proj.weight": "rotary-order",
        "1.self_attn.v_proj.weight": "another-layers-weight",
    }
    assert "is 1e-5; the checkpoint's rms_norm_eps is 1e-6" in result.stdout


def affine_codes(weight, block=64):
    blocks = weight.reshape(len(weight), -1, block)
    scale = (blocks.amax(-1, keepdim=True) - blocks.amin(-1, keepdim=True)) / 15
    zero = (-blocks.amin(-1, keepdim=True) / scale).round()
    return (blocks / scale + zero).round().clamp(0, 15), scale, zero


def packed(codes, order=range(8)):
    words = codes.long().reshape(len(codes), -1, 8)[..., list(order)] << 4 * torch.arange(8)
    return words.sum(-1).int().contiguous()


def as_dequantised(weight):
    codes, scale, zero = affine_codes(weight)
    return {"weight": ((codes - zero) * scale).flatten(1).half()}


def as_gptq(weight, stored_less=1):
    codes, scale, zero = affine_codes(weight)
    zeros = packed(zero[..., 0].T - stored_less)
    return {"qweight": packed(codes).T, "qzeros": zeros, "scales": scale[..., 0].T}


def as_awq(weight):
    (codes, scale, zero), order = affine_codes(weight), (0, 2, 4, 6, 1, 3, 5, 7)
    zeros = packed(zero[..., 0].T, order)
    return {"qweight": packed(codes.flatten(1).T, order), "qzeros": zeros, "scales": scale[..., 0].T}


def as_fp8(weight):
    scale = weight.abs().max() / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def as_dequantised_fp8(weight):
    parts = as_fp8(weight)
    return {"weight": parts["weight"].float() * parts["weight_scale"]}


def as_dequantised_int8(weight):
    step = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / step).round() * step}


def save_with(folder, path, formats):
    tensors = load_file(folder / "model.safetensors")
    for module, convert in formats.items():
        parts = convert(tensors.pop(f"model.layers.{module}.weight"))
        tensors |= {f"model.layers.{module}.{part}": value.contiguous() for part, value in parts.items()}
    save_file(tensors, path)
    return path


def test_safetensors_are_held_to_the_format_that_each_tensor_shows(judge, seeded, tmp_path):
    formats = [as_dequantised, as_gptq, as_awq, as_fp8, as_dequantised_fp8, as_dequantised_int8]
    modules = [f"0.self_attn.{part}_proj" for part in "qkvo"] + [f"0.mlp.{p}_proj" for p in ("gate", "down")]
    faults = {
        "1.mlp.down_proj": lambda weight: as_gptq(weight, stored_less=0),
        "1.mlp.up_proj": lambda weight: {"weight": weight * 1.001},
    }
    formats = dict(zip(modules, formats, strict=True)) | faults
    result = judge(save_with(seeded("llama"), tmp_path / "file", formats), "--keep-going")
    assert causes(result) == {"1.mlp.down_proj.weight": "shifted-zero-point", "1.mlp.up_proj.weight": "scaled-weight"}
    for module in modules:
        stage = stages(result, "pass")[f"{LAYER}{module}.weight"]
        assert 0.6 < stage["own_error"] / stage["noise_floor"] < 1.2, stage


def test_calibrated_weights_need_their_flag_and_a_swap_still_shows(judge, seeded, tmp_path):
    scales = torch.linspace(0.5, 2, 256)
    formats = {
        "0.input_layernorm": lambda weight: {"weight": weight / scales},
        "0.self_attn.q_proj": lambda weight: as_awq(weight * scales),
    }
    path = save_with(seeded("llama"), tmp_path / "file", formats)
    assert "--calibrated" in " ".join(breach(judge(path))["pattern"])
    result = judge(path, "--calibrated")
    assert_passes(result)
    assert f"{LAYER}0.input_layernorm.weight" in result.report["trusted"]

    other = load_file(seeded("llama") / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    save_with(seeded("llama"), path, formats | {"0.mlp.up_proj": lambda _: as_awq(other)})
    assert causes(judge(path, "--calibrated")) == {"0.mlp.up_proj.weight": "another-layers-weight"}


def test_a_damaged_or_foreign_file_is_refused(judge, seeded, shared_checkpoint, tmp_path):
    path = write_gguf(seeded("llama"), tmp_path / "file")
    path.write_bytes(path.read_bytes()[:-1000])
    assert_refused(judge(path), "cut off or damaged")
    assert_refused(judge(write_gguf(shared_checkpoint("llama"), path)), "another size", "--model")
    path.write_text("<html>")
    assert_refused(judge(path), "not a GGUF, ONNX or safetensors file")


def on_a_grid(weight, bits, block):
    blocks = weight.reshape(-1, block)
    step = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((blocks / step).round() * step).reshape(weight.shape)


MATRICES = [
    f"{layer}.{module}_proj" for layer in (0, 1) for module in ("self_attn.q", "self_attn.o", "mlp.up", "mlp.down")
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dequantised_values_are_held_to_their_own_grid_whatever_float_holds_them(judge, seeded, tmp_path, dtype):
    """A checkpoint in bf16 gives steps that have common divisors, so a finer grid fits too."""
    folder = shutil.copytree(seeded("llama"), tmp_path / "model")
    edit_weights(folder, lambda tensors: {name: tensor.bfloat16().float() for name, tensor in tensors.items()})
    grids = [(8, 256), (8, 256 * 256), (8, 32), (6, 16), (4, 128), (4, 256), (3, 64), (3, 32)]
    formats = {
        module: lambda weight, grid=grid: {"weight": on_a_grid(weight, *grid).to(dtype)}
        for module, grid in zip(MATRICES, grids, strict=True)
    }
    result = judge(save_with(folder, tmp_path / "file", formats), model=folder)
    assert_passes(result)
    for module in MATRICES:
        stage = stages(result)[f"{LAYER}{module}.weight"]
        assert 0.75 < stage["own_error"] / stage["noise_floor"] < 1.3, stage


def test_a_small_part_that_is_wrong_fails_at_four_bits(judge, seeded, tmp_path):
    def damaged(place, change):
        def convert(weight):
            values = on_a_grid(weight, 4, 32)
            values[place] = change(values[place])
            return {"weight": values}

        return convert

    every = slice(None)
    zeroed = [(every, 255), (7, every), (9, slice(64, 96))]
    faults = [damaged(place, torch.zeros_like) for place in zeroed]
    faults += [damaged((every, 3), torch.neg), damaged((slice(4), slice(8)), torch.flipud)]
    result = judge(
        save_with(seeded("llama"), tmp_path / "file", dict(zip(MATRICES, faults, strict=False))), "--keep-going"
    )
    found = {
        own["stage"].removeprefix(LAYER): own["cause"] for own in (breach(result), *result.report["later_breaches"])
    }
    assert [(found[f"{module}.weight"] or {}).get("detail") for module in MATRICES[: len(found)]] == [
        "its column 255 is all zeros",
        "its row 7 is all zeros",
        "32 of its values are zeros in runs, from row 9, column 64",
        None,
        None,
    ]


# Mixtral's modules are renamed as they load, and GLM's router has a buffer.
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "glm4_moe": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 0,
    },
}


def mixture(seeded, model_type):
    folder = seeded(model_type, **MIXTURES[model_type])
    return folder, transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("model_type", MIXTURES)
def test_a_mixtures_own_state_dict_is_judged_expert_by_expert(judge, parity, seeded, tmp_path, model_type):
    folder, port = mixture(seeded, model_type)
    for layer in port.model.layers:
        for weight in (layer.mlp.gate.weight, *layer.mlp.experts.parameters()):
            weight.data = on_a_grid(weight.data, 4, 32)
    save_file(port.state_dict(), tmp_path / "file")
    recorder = Recorder(tmp_path / "trace")
    with recorder.attach(port), torch.no_grad():
        port(input_ids=torch.arange(16)[None])
    result = parity("run", "--model", folder, "--trace", recorder.save(), "--weights", "file")
    assert_passes(result)
    assert {f"weights.{name}" for name in load_file(folder / "model.safetensors")} < set(stages(result))

    for layer in port.model.layers:
        layer.mlp.experts.down_proj.data = layer.mlp.experts.down_proj.data.roll(1, 0)
    save_file(port.state_dict(), tmp_path / "file")
    assert breach(judge("file", model=folder))["cause"]["name"] == "another-layers-weight"


def test_an_unread_tensor_leaves_the_run_incomplete_and_confirms_no_cause(judge, seeded, tmp_path):
    def in_an_unknown_format(weight):
        return {"trellis": torch.zeros(16, 16, dtype=torch.int16)}

    for unread in (in_an_unknown_format, lambda weight: {"weight": weight, "lora_A": torch.rand(4, 256)}):
        result = judge(save_with(seeded("llama"), tmp_path / "file", {"0.mlp.up_proj": unread}))
        assert (result.code, result.report["verdict"], result.report["first_breach"]) == (2, "incomplete", None)
        assert all(name.startswith(f"{LAYER}0.mlp.up_proj.") for name in stages(result, "not_run"))
    formats = {"0.mlp.up_proj": unread, "1.mlp.up_proj": lambda weight: {"weight": weight * 2}}
    first = breach(judge(save_with(seeded("llama"), tmp_path / "file", formats)), f"{LAYER}1.mlp.up_proj.weight")
    assert not first["cause"]["confirmed"]
    assert "lora_A is unread" in " ".join(first["pattern"])


def test_a_converted_folders_config_is_judged_as_transformers_reads_it(judge, seeded, tmp_path):
    folder = shutil.copytree(seeded("llama"), tmp_path / "converted")

    def as_an_older_tool_writes(config):
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "torch_dtype": "float16"}
        del config["attention_bias"]

    edit_json(folder / "config.json", as_an_older_tool_writes)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_passes(judge(folder))

    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    wrong = {"rms_norm_eps": 1e-2, "hidden_act": "gelu", "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config | wrong))
    failed = {f"config.{key}" for key in ("rms_norm_eps", "hidden_act", "rope_parameters.factor")}
    assert failed < set(causes(judge(folder, "--keep-going")))

    (folder / "config.json").write_text(json.dumps(config | {"attention_sinks": 4}))
    assert list(stages(judge(folder), "not_run")) == ["config.attention_sinks"]
    (folder / "config.json").write_text("{,}")
    assert_refused(judge(folder), "converted/config.json", "invalid JSON")
