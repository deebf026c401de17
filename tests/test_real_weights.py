"""Trained checkpoints, which have the outlier activations that seeded weights lack."""

import json

import PIL.Image

from helpers import PICTURES, SMOLLM, SMOLVLM, assert_exact_tokens, assert_passes, breach, kept, stages


def test_smollm2_passes_in_f32_and_bf16(parity):
    words = ("run", "--model", SMOLLM, "--prompt", "What is the capital of France?", "--max-new-tokens", 7)
    exact = parity(*words)
    assert_passes(exact)
    assert_exact_tokens(exact)
    assert "Paris" in exact.report["cases"][0]["answers"][0]["text"]
    assert exact.report["provenance"]["checkpoint"]["weights"] == "published"
    assert_passes(parity(*words[:-1], 2, "--dtype", "bf16"))
    assert parity("floor", "--model", SMOLLM, env={"HF_HUB_OFFLINE": "1"}).stderr.count("text-only") == 1


def test_smolvlm_passes_on_a_split_picture_and_a_wrong_epsilon_does_not(parity, tmp_path):
    # The thinnest split there is: four tiles and the overview.
    PIL.Image.open(PICTURES / "wide.png").crop((0, 0, 330, 80)).save(tmp_path / "strip.png")
    words = ("run", "--model", SMOLVLM, "--image", "strip.png", "--prompt", "Describe it.", "--max-new-tokens", 3)
    result = parity(*words)
    assert_passes(result)
    assert_exact_tokens(result)

    wrong = parity(*words, "--fault", "norm-epsilon", "--atol", 0.02, "--rtol", 0.02, "--no-diagnosis")
    breach(wrong, "vision.layer.0")
    assert stages(wrong)["vision.layer.0"]["gate"]["misses"] == 0

    floor = json.loads(parity("floor", "--model", SMOLVLM, "--image", "strip.png", "--json").stdout)
    ids = kept(wrong, "input_ids")["reference"].tolist()
    boundaries = [at for at, token in enumerate(ids) if token == 49189]
    assert (floor["floor"], floor["images"][0]["tokens"]) == (1127, boundaries[-1] - boundaries[0] + 1)
