"""A twin keeps a model's depth, switches and form, and shrinks the rest."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from helpers import ROOT, assert_refused

sys.path.append(str(ROOT / "python/adapters"))
from parity_twin.checkpoint import twin_of_model
from parity_twin.config import shrink

LONGROPE = {"type": "longrope", "short_factor": [1 + at / 48 for at in range(48)], "long_factor": [*range(1, 49)]}
# Each in the form of its published checkpoints, at a size that no test could hold.
LARGE = {
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 4096,
        "head_dim": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "num_hidden_layers": 9,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
        "rope_theta": 1e6,
        "torch_dtype": "bfloat16",
        "vocab_size": 512,
        "quantization_config": {"quant_method": "fp8"},
    },
    "phi3": {
        "hidden_size": 3072,
        "num_attention_heads": 32,
        "num_hidden_layers": 2,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "rope_scaling": LONGROPE,
        "sliding_window": 262144,
        "vocab_size": 32064,
    },
    # 0.4 of a smaller head is no whole number of pairs.
    "phi": {"hidden_size": 2560, "num_attention_heads": 32, "num_hidden_layers": 2, "partial_rotary_factor": 0.4},
    "llava": {
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": {"model_type": "llama", "num_hidden_layers": 2, "torch_dtype": "bfloat16"},
        "vision_config": {"model_type": "clip_vision_model", "hidden_size": 768, "num_hidden_layers": 2},
    },
    "qwen2_5_vl": {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "vocab_size": 512,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"depth": 2, "hidden_size": 1280, "out_hidden_size": 2048, "window_size": 112},
    },
}


def settings_of(name, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": name} | LARGE[name]))
    return folder


def test_a_twin_is_made_from_settings_alone_and_says_what_it_changed(parity, tmp_path):
    model = settings_of("qwen3_moe", tmp_path / "model")
    (model / "tokenizer_config.json").write_text('{"chat_template": "é"}', encoding="utf-16")
    (model / "model.safetensors").write_text("never read")
    result = parity("twin", "--model", model, "--out", "twin")
    assert result.code == 0, result
    for change in ("hidden_size: 4096 -> 256", "num_experts: 128 -> 8", "quantization_config: left out"):
        assert change in result.stdout
    config = json.loads((result.out / "config.json").read_text())
    for kept in ("num_hidden_layers", "mlp_only_layers", "norm_topk_prob", "rope_theta", "torch_dtype", "vocab_size"):
        assert config[kept] == LARGE["qwen3_moe"][kept]
    assert config["num_attention_heads"] > config["num_key_value_heads"] > 1
    assert config["num_attention_heads"] * config["head_dim"] != config["hidden_size"]
    assert json.loads((result.out / "tokenizer_config.json").read_text()) == {"chat_template": "é"}

    weights = load_file(result.out / "model.safetensors")
    assert {"model.layers.8.mlp.experts.7.up_proj.weight", "model.layers.1.mlp.up_proj.weight"} < set(weights)
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}
    assert all(weight.shape[-1] % 256 == 0 for weight in weights.values() if weight.ndim == 2)
    assert all(weight.float().std() > 0.01 for weight in weights.values())
    assert_refused(parity("twin", "--model", model, "--out", "twin"), "not an empty folder")


@pytest.mark.parametrize("name", ["phi3", "phi", "llava", "qwen2_5_vl"])
def test_transformers_loads_a_twin_whole(name, tmp_path):
    (tmp_path / "twin").mkdir()
    twin_of_model(settings_of(name, tmp_path / "model"), name, tmp_path / "twin", width=64)
    loader = transformers.AutoModelForCausalLM if "phi" in name else transformers.AutoModelForImageTextToText
    model, found = loader.from_pretrained(tmp_path / "twin", output_loading_info=True)
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    assert model.num_parameters() < 8e6


def test_a_switch_comes_near_with_its_scale_and_a_window_that_is_off_stays_off():
    twin = shrink({"model_type": "phi3"} | LARGE["phi3"], 256)
    assert (twin["original_max_position_embeddings"], twin["max_position_embeddings"]) == (32, 1024)
    assert len(twin["rope_scaling"]["long_factor"]) == 32
    assert twin["sliding_window"] == 262144
    assert shrink({"model_type": "mistral"}, 256)["sliding_window"] == 16


def test_a_flat_config_stays_flat_and_a_towers_window_stays():
    twin = shrink({"model_type": "qwen2_5_vl"} | LARGE["qwen2_5_vl"], 256)
    assert "text_config" not in twin
    assert twin["rope_scaling"] == {"type": "mrope", "mrope_section": [8, 12, 12]}
    assert twin["vision_config"]["window_size"] == 112


def test_a_type_that_transformers_lacks_is_refused_and_nothing_is_left(parity, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "novel"}')
    assert_refused(parity("twin", "--model", "model", "--out", "twin"), "no model type 'novel'")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
