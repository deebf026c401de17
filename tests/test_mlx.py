"""IREE, mlx-vlm and Hugging Face on the same weights. Each way in which mlx-vlm differs is pinned as a breach."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file

from helpers import PICTURES, ROOT, assert_exact_tokens, assert_passes, kept, shallow

pytestmark = pytest.mark.skipif(not find_spec("mlx_vlm"), reason="needs the mlx extra")

OPTIONS = ("--max-new-tokens", 3, "--keep-going", "--keep-tensors")
PLANS = {"grid", "window_index", "cu_window_seqlens", "cu_seqlens", "input_ids", "position_ids"}
RESIZED = "image.0.resized"


def names(result, case, status=None):
    (found,) = (each for each in result.report["cases"] if each["name"] == case)
    return {stage["name"] for stage in found["stages"] if status in (None, stage["status"])}


def three_ways(parity, family, case, breaches, *more_mlx_cases):
    iree = parity("run", *shallow(family), "--case", case, *OPTIONS)
    cases = [word for name in (case, *more_mlx_cases) for word in ("--case", name)]
    mlx = parity("run", *shallow(family), "--port", "mlx", *cases, *OPTIONS)
    assert_passes(iree)
    assert mlx.code == (1 if breaches else 0), mlx
    assert mlx.report["provenance"]["port"]["name"] == "mlx"
    stages = names(iree, case)
    assert names(mlx, case, "fail") == breaches
    assert names(mlx, case, "pass") == stages - breaches
    assert {"input_ids", "position_ids", "vision.merger", "kv.1.value", "logits", "decode.1.logits"} <= stages
    for stage in PLANS & stages:
        ours, theirs = kept(iree, stage, case), kept(mlx, stage, case)
        assert ours["actual"].tolist() == theirs["actual"].tolist() == theirs["reference"].tolist(), stage
    return iree, mlx


def assert_resized_by_pillow(result, case, file):
    pixels = kept(result, RESIZED, case)["actual"].numpy()
    with PIL.Image.open(PICTURES / file) as picture:
        assert np.array_equal(pixels, picture.convert("RGB").resize(pixels.shape[1::-1], PIL.Image.BICUBIC))


def test_qwen2_5_vl(parity):
    _, mlx = three_ways(parity, "qwen2_5_vl", "window_padding", {RESIZED}, "multi_window", "text_only")
    assert_resized_by_pillow(mlx, "window_padding", "large.png")
    assert names(mlx, "text_only", "pass") == names(mlx, "text_only")

    # An edge of whole windows leaves empty windows, which mlx-vlm fails to drop.
    assert names(mlx, "multi_window", "fail") == {RESIZED, "cu_window_seqlens"}
    bounds = kept(mlx, "cu_window_seqlens", "multi_window")
    assert bounds["actual"].unique_consecutive().tolist() == bounds["reference"].tolist()


def test_qwen2_vl(parity):
    _, mlx = three_ways(parity, "qwen2_vl", "wide_image", {RESIZED}, "video")
    assert_resized_by_pillow(mlx, "wide_image", "wide.png")

    # mlx-vlm enlarges frames to its own minimum, and ignores that of preprocessor_config.json.
    assert names(mlx, "video", "fail") == {RESIZED}
    frames = kept(mlx, RESIZED, "video")
    assert (frames["actual"].shape, frames["reference"].shape) == ((3, 224, 504, 3), (3, 56, 140, 3))


def test_youtu_vl_and_its_assembled_oracle(parity):
    iree, mlx = three_ways(parity, "youtu_vl", "multi_window", set())
    assert mlx.report["provenance"]["oracle"]["origin"] == "assembled"
    order = kept(mlx, "window_index", "multi_window")["actual"]
    assert len(kept(mlx, "cu_window_seqlens", "multi_window")["actual"]) > 2
    assert order.tolist() != sorted(order.tolist())
    layers = {f"vision.layer.{at}" for at in range(3)} | {f"text.layer.{at}" for at in range(2)}
    assert layers | {"vision.norm", "kv.0.key", "decode.1.kv.1.value"} <= names(mlx, "multi_window", "pass")
    assert_exact_tokens(mlx)
    assert mlx.report["cases"][0]["tokens"] == iree.report["cases"][0]["tokens"]
    assert any("stand-in" in change for change in mlx.report["provenance"]["port"]["changes"])


def test_llava(parity):
    _, mlx = three_ways(parity, "llava", "two_images", {RESIZED, "image.1.resized"})
    pixels = kept(mlx, RESIZED, "two_images")
    assert (pixels["actual"].int() - pixels["reference"].int()).abs().max() == 1


def test_a_siglip_tower_gets_clips_activation_and_epsilon(parity):
    mlx = parity("run", "--family", "llava", "--geometry", "siglip", "--port", "mlx", "--case", "wide_image", *OPTIONS)
    breaches = {RESIZED, *(f"vision.layer.{at}" for at in range(6))}
    assert names(mlx, "wide_image", "fail") == breaches
    assert names(mlx, "wide_image", "pass") == names(mlx, "wide_image") - breaches


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_a_transformers_5_checkpoint_is_staged_in_the_published_layout(
    family, shared_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "python/adapters")
    from parity_mlx.staging import INDEX, stage

    published, saved, staged = shared_checkpoint(family), tmp_path / "saved", tmp_path / "staged"
    model = transformers.AutoModelForImageTextToText.from_pretrained(published)
    model.save_pretrained(saved, save_original_format=False)
    shards = dict.fromkeys(load_file(saved / "model.safetensors"), "model.safetensors")
    (saved / INDEX).write_text(json.dumps({"weight_map": shards}))
    staged.mkdir()

    assert any("renamed" in change for change in stage(family, saved, staged))
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (staged, published)), rtol=0, atol=0)
    configs = (json.loads((folder / "config.json").read_text()) for folder in (staged, published))
    converted, wanted = (config.get("text_config", config) for config in configs)
    for key in ("model_type", "hidden_size", "rope_theta"):
        assert converted[key] == wanted[key]
    assert (converted["rope_scaling"] or {}).items() >= wanted.get("rope_scaling", {}).items()


def test_a_missing_mlx_names_the_pip_command():
    script = "import sys; sys.modules['mlx'] = None; import parity_mlx; parity_mlx.main('unread.json')"
    result = subprocess.run(
        [sys.executable, "-B", "-c", script], cwd=ROOT / "python/adapters", capture_output=True, text=True
    )
    assert result.returncode == 3
    assert "pip install" in result.stderr.splitlines()[-1]
