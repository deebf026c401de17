"""Context floors, from the published configs' figures."""

import json

import pytest
import transformers

from helpers import edit_json, save_texture, texture

CLIP = {
    "model_type": "clip_vision_model",
    "image_size": 336,
    "patch_size": 14,
    "hidden_size": 1024,
    "num_attention_heads": 16,
}
SIGLIP = {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 14}
FULL = {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}


def floor(parity, *words):
    result = parity("floor", *words, "--json")
    assert result.code == 0, result
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ({"model_type": "llava", "vision_config": CLIP}, 576),
        ({"model_type": "llava", "vision_config": SIGLIP, **FULL, "quantization": {"bits": 4}}, 729),
        ({"model_type": "llava", "vision_config": SIGLIP, "mm_tokens_per_image": 196}, 196),
        ({"model_type": "llava_next", "vision_config": CLIP, "text_config": {"model_type": "mistral"}}, 576),
    ],
)
def test_llava_needs_its_config_alone(parity, tmp_path, config, tokens):
    (tmp_path / "config.json").write_text(json.dumps(config))
    answer = floor(parity, "--model", tmp_path)
    assert answer["floor"] == tokens
    assert ("anyres" in (answer["note"] or "")) == (config["model_type"] == "llava_next")


def test_one_llava_next_tile_has_as_many_features_as_the_floor():
    processor = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}
    )
    tiles = [
        processor(texture(*size))["pixel_values"][0][0].shape for size in ((20, 3000), (3000, 20), (9, 9), (900, 900))
    ]
    assert {(height // 14) * (width // 14) for _, height, width in tiles} == {576}


@pytest.mark.parametrize(("family", "geometry"), [("qwen2_5_vl", "qwen2.5-vl-3b"), ("qwen2_vl", "qwen2-vl-2b")])
def test_qwen(parity, tmp_path, checkpoint, family, geometry):
    images = [f"--image={save_texture(tmp_path / f'{size[0]}.bmp', *size)}" for size in ((224, 224), (768, 1024))]
    answer = floor(parity, "--family", family, "--geometry", geometry, *images)
    assert [answer["floor"], *(image["tokens"] for image in answer["images"])] == [16384, 64, 999]

    folder = checkpoint(family)
    edit_json(folder / "preprocessor_config.json", lambda config: config.pop("max_pixels"))
    assert floor(parity, "--model", folder)["floor"] == 1280


def test_qwen3_vl(parity, tmp_path):
    images = [f"--image={save_texture(tmp_path / f'{size[0]}.bmp', *size)}" for size in ((224, 224), (768, 1024))]
    answer = floor(parity, "--family", "qwen3_vl", "--geometry", "qwen3-vl-2b", *images)
    assert [answer["floor"], *(image["tokens"] for image in answer["images"])] == [16384, 64, 768]


def test_molmo2s_floor_is_the_worst_that_transformers_gives(parity, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "molmo2"}')
    processor = transformers.Molmo2ImageProcessor()
    processor.save_pretrained(tmp_path)
    sizes = [
        (1, 1),
        (378, 378),
        (4000, 100),
        (2300, 300),
        (100, 4000),
        (1200, 700),
        (700, 1200),
        (1500, 1500),
        (640, 480),
    ]
    images = [f"--image={save_texture(tmp_path / f'{at}.bmp', *size)}" for at, size in enumerate(sizes)]
    grids = [processor(texture(*size), return_tensors="pt")["image_grids"][0].tolist() for size in sizes]
    # Each view has a token after each row, and a start and an end.
    expected = [a * (b + 1) + c * (d + 1) + 4 for a, b, c, d in grids]
    answer = floor(parity, "--model", tmp_path, *images)
    assert [image["tokens"] for image in answer["images"]] == expected
    assert answer["floor"] == max(expected) == 1414
