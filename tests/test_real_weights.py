"""Trained checkpoints, which have the outlier activations that seeded weights lack."""

import json
from pathlib import Path

import PIL.Image
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import sweep
from helpers import PICTURES, SMOLLM, SMOLVLM, assert_exact_tokens, assert_passes, breach, skip_unless_served, stages


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distilgpt2_passes_with_fused_attention_and_a_cache(parity, tmp_path, dtype):
    model = "distilbert/distilgpt2"
    inputs = AutoTokenizer.from_pretrained(model)("The capital of France is", return_tensors="pt")
    sweep.record(AutoModelForCausalLM.from_pretrained(model, dtype=dtype), dict(inputs), tmp_path / "trace")
    result = parity("run", "--model", model, "--trace", tmp_path / "trace")
    assert_passes(result)
    assert {"transformer.h.5", "step.2.transformer.h.5"} <= stages(result, "pass").keys()
    assert result.report["provenance"]["checkpoint"]["weights"] == "published"


def test_smollm2_passes_in_f32_and_bf16(parity):
    skip_unless_served(SMOLLM)
    words = ("run", "--model", SMOLLM, "--prompt", "What is the capital of France?", "--max-new-tokens", 7)
    exact = parity(*words)
    assert_passes(exact)
    assert_exact_tokens(exact)
    assert "Paris" in exact.report["cases"][0]["answers"][0]["text"]
    assert exact.report["provenance"]["checkpoint"]["weights"] == "published"
    assert_passes(parity(*words[:-1], 2, "--dtype", "bf16"))
    assert parity("floor", "--model", SMOLLM, env={"HF_HUB_OFFLINE": "1"}).stderr.count("text-only") == 1


def test_smolvlm_passes_and_faint_faults_do_not(parity, tmp_path):
    # One tile, since the thinnest split has five and takes minutes. The fixture covers splitting.
    published = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    (tmp_path / "model").mkdir()
    for file in published.iterdir():
        if file.name == "preprocessor_config.json":
            config = {**json.loads(file.read_text()), "do_image_splitting": False}
            (tmp_path / "model" / file.name).write_text(json.dumps(config))
        else:
            (tmp_path / "model" / file.name).symlink_to(file)
    picture = PICTURES / "wide.png"
    words = ("run", "--model", "model", "--image", picture, "--prompt", "Describe it.", "--max-new-tokens", 3)
    result = parity(*words)
    assert_passes(result)
    assert_exact_tokens(result)

    wrong = parity(*words, "--fault", "norm-epsilon", "--atol", 0.02, "--rtol", 0.02, "--no-diagnosis")
    breach(wrong, "vision.layer.0")
    assert stages(wrong)["vision.layer.0"]["gate"]["misses"] == 0
    imprecise = parity(*words, "--dtype", "bf16", "--fault", "bf16-accumulator")
    assert breach(imprecise, "vision.embed")["kind"] == "precision"


def test_smolvlms_floor_counts_the_tokens_of_a_split_picture(parity):
    picture = PICTURES / "wide.png"
    floor = json.loads(parity("floor", "--model", SMOLVLM, "--image", picture, "--json").stdout)
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    ids = list(processor(text="<image>", images=[PIL.Image.open(picture).convert("RGB")])["input_ids"][0])
    boundaries = [at for at, token in enumerate(ids) if token == 49189]
    assert (floor["floor"], floor["images"][0]["tokens"]) == (1127, boundaries[-1] - boundaries[0] + 1)
