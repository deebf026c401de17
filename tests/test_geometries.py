"""Checkpoints of other shapes, as transformers' own `save_pretrained` writes them."""

import json
import os
import shutil
import subprocess

import pytest
import torch
import transformers

import older_oracle
from helpers import BINARY, PICTURES, assert_exact_tokens, assert_passes, assert_refused, edit_json, stages

TEXT = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
MROPE = {"rope_scaling": {"type": "mrope", "mrope_section": [6, 4, 2]}, "rope_theta": 5e4}
PATCHES = {"patch_size": 10, "temporal_patch_size": 1}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MLA = {
    "num_key_value_heads": 3,
    "q_lora_rank": None,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 12,
    "rope_interleave": False,
}

GEOMETRIES = {
    "qwen2_5_vl": (
        TEXT | MROPE | {"tie_word_embeddings": True},
        {
            "depth": 2,
            "hidden_size": 40,
            "num_heads": 2,
            "out_hidden_size": 72,
            "window_size": 90,
            "fullatt_block_indexes": [0],
            "spatial_merge_size": 3,
        }
        | PATCHES,
        PATCHES | {"merge_size": 3, "max_pixels": 30000},
    ),
    "qwen2_vl": (
        TEXT | MROPE,
        {"depth": 1, "embed_dim": 40, "num_heads": 5, "hidden_size": 72, "mlp_ratio": 2} | PATCHES,
        PATCHES | {"max_pixels": 10000},
    ),
    "llava": (
        {"vision_feature_layer": [0, -1], "multimodal_projector_bias": False},
        {"num_hidden_layers": 1, "patch_size": 14},
        {},
    ),
    "smolvlm": (
        {},
        {"num_hidden_layers": 1, "hidden_size": 20, "num_attention_heads": 2},
        {"do_image_splitting": False},
    ),
    "qwen2": (TEXT | {"rope_scaling": {"type": "linear", "factor": 2.0}}, None, None),
    "qwen3": (TEXT | {"head_dim": 10, "attention_bias": True, "tie_word_embeddings": False}, None, None),
    "llama": (TEXT | {"head_dim": 10, "attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3}, None, None),
    "youtu": (TEXT | MLA | {"attention_bias": True}, None, None),
}


@pytest.mark.parametrize("family", GEOMETRIES)
def test_another_geometry_saved_by_transformers_passes(parity, checkpoint, tmp_path, family):
    (root, vision, processor), source = GEOMETRIES[family], checkpoint(family)
    edit_json(
        source / "config.json",
        lambda config: (config.update(root), config.get("vision_config", {}).update(vision or {})),
    )
    if vision is not None:
        edit_json(source / "preprocessor_config.json", lambda config: config.update(processor))

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source)
    model = getattr(transformers, config.architectures[0])(config).float()
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(tmp_path / "saved")

    images = ("--image", PICTURES / "large.png", "--image", PICTURES / "tall.png") if vision is not None else ()
    result = parity("run", "--model", "saved", *images, "--prompt", "Is the 2nd one naïve? 🦓", "--max-new-tokens", 3)
    assert_passes(result)
    assert_exact_tokens(result)


def test_llava_with_a_siglip_tower_and_a_qwen2_decoder_passes(parity):
    assert_passes(parity("run", "--family", "llava", "--geometry", "siglip", "--case", "two_images"))


def test_youtu_vl_runs_against_the_checkpoints_own_code_only_when_trusted(parity, checkpoint):
    folder = checkpoint("youtu_vl")
    for file in ("modeling_youtu_vl.py", "youtu_tower.py"):
        shutil.copy(PICTURES.parent.parent / "tests/remote_code" / file, folder)
    classes = {"AutoConfig": "Config", "AutoModelForCausalLM": "Model"}
    auto_map = {key: f"modeling_youtu_vl.{name}" for key, name in classes.items()}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=auto_map))
    words = ("run", "--model", folder, "--case", "multi_window")
    env = {"HF_MODULES_CACHE": str(folder.parent / "modules")}

    trusted = parity(*words, "--trust-remote-code", env=env)
    assert_passes(trusted)
    assert trusted.report["provenance"]["oracle"]["origin"] == "remote code"

    code = folder / "youtu_tower.py"
    code.write_text(code.read_text().replace('approximate="tanh"', 'approximate="none"'))
    assert list(stages(parity(*words, "--trust-remote-code", env=env), "fail")) == ["vision.layer.0"]
    untrusted = parity(*words)
    assert_passes(untrusted)
    assert untrusted.report["provenance"]["oracle"]["origin"] == "assembled"

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "unheard_of"}))
    assert_refused(parity("capture", "--model", folder, "--prompt", "Hi", "--out", "x"), "--trust-remote-code")


def test_youtu_vl_runs_against_code_that_needs_transformers_4(parity, tmp_path):
    older_oracle.make_environment(tmp_path / "older")
    older_oracle.write_checkpoint(tmp_path / "model")
    words = ("run", "--model", "model", "--trust-remote-code", "--case", "two_images", "--max-new-tokens", "3")
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert_refused(parity(*words, env=env), "4.56 or 4.57", "--python")

    subprocess.run(
        [BINARY, *words, "--python", "older", "--out", "out"], cwd=tmp_path, env=os.environ | env, check=True
    )
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["verdict"], report["provenance"]["oracle"]["origin"]) == ("pass", "remote code")
    assert '"transformers": "4.57' in json.dumps(report["provenance"])
