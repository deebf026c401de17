"""Checkpoints in the forms that their makers publish, where the result differs from a clean one's."""

import json
import shutil
import string
from importlib.util import find_spec

import pytest
import tokenizers
import torch
import transformers

from helpers import PICTURES, assert_exact_tokens, assert_passes, assert_refused, breach, edit_json, stages
from test_traces import load, record

PROMPT = "Steps:\n\n1. Look"


def notes(result):
    return "\n".join(result.report["notes"])


def split_digits_first(folder):
    """As SmolLM2's file does, and its class does not."""
    steps = [tokenizers.pre_tokenizers.Digits(True), tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(tokenizer_class="GPT2Tokenizer"))


def open_each_piece_with_a_space(folder):
    """As Llama 2's file does after a special token, and its class does not."""
    vocabulary = {token: at for at, token in enumerate(["<unk>", "<s>", "</s>", "▁", *string.printable])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")


@pytest.mark.parametrize("publish", [split_digits_first, open_each_piece_with_a_space])
def test_either_tokenisation_is_right_and_a_third_is_not(parity, checkpoint, tmp_path, publish):
    folder = checkpoint("llama")
    publish(folder)
    built_in = parity("run", "--model", folder, "--prompt", PROMPT, "--max-new-tokens", 2)
    assert_passes(built_in)
    assert "tokenise a prompt differently, and either is right: the port's ids match tokenizer.json" in notes(built_in)

    own = transformers.AutoTokenizer.from_pretrained(folder)
    text = own.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True, tokenize=False)
    rebuilt = own.encode(text, add_special_tokens=False)
    filed = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    assert rebuilt != filed
    for ids, matched in ((rebuilt, "transformers' own"), (filed, "tokenizer.json"), ([*filed[:-1], 9], "neither")):
        trace = record(load(folder), {"input_ids": torch.tensor([ids])}, tmp_path / "trace")
        result = parity("run", "--model", folder, "--trace", trace, "--prompt", PROMPT)
        assert f"the port's ids match {matched}" in notes(result)
        breach(result, "input.input_ids") if matched == "neither" else assert_passes(result)


@pytest.mark.skipif(not find_spec("mlx_vlm"), reason="needs the mlx extra")
def test_a_family_is_judged_on_from_transformers_tokenisation_too(parity, checkpoint):
    folder = checkpoint("qwen2_vl")
    spread = {"type": "Replace", "pattern": {"String": "o"}, "content": "oo"}
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(normalizer=spread))
    result = parity("run", "--model", folder, "--port", "mlx", "--prompt", PROMPT, "--max-new-tokens", 2)
    assert_passes(result)
    assert "the port's ids match transformers' own" in notes(result)


def test_a_config_without_its_class_defaults_is_the_same_model(parity, shared_checkpoint, tmp_path):
    """transformers 4.49 saved a sub-config as its difference from the class's defaults."""
    folder = shutil.copytree(shared_checkpoint("qwen2_5_vl", "default"), tmp_path / "model")
    defaults = json.loads(transformers.Qwen2_5_VLConfig().vision_config.to_json_string(use_diff=False))
    config = json.loads((folder / "config.json").read_text())
    left_out = {key for key, value in config["vision_config"].items() if defaults.get(key) == value}
    assert {"depth", "window_size", "fullatt_block_indexes"} <= left_out
    config["vision_config"] = {key: value for key, value in config["vision_config"].items() if key not in left_out}
    (folder / "config.json").write_text(json.dumps(config))

    result = parity("run", "--model", folder, "--case", "multi_window", "--max-new-tokens", 1)
    assert_passes(result)
    assert result.report["family"] == "qwen2_5_vl"
    assert [stages(result)[f"vision.layer.{at}"]["label"] for at in (6, 7)] == ["window", "full"]
    assert "vision_config.fullatt_block_indexes = [7,15,23,31]" in notes(result)


@pytest.mark.parametrize("family", ["llama", "qwen2", "youtu", "qwen2_vl", "qwen2_5_vl"])
def test_a_default_that_the_weights_do_not_fit_is_refused(parity, checkpoint, family):
    folder = checkpoint(family)
    edit_json(folder / "config.json", lambda config: config.pop("intermediate_size"))
    default = transformers.AutoConfig.from_pretrained(folder).get_text_config().intermediate_size
    assert_refused(parity("run", "--model", folder), "config.json makes it", default)


def test_smolvlm2_passes_with_pictures_and_with_a_video(parity, tmp_path):
    model = ("run", "--family", "smolvlm", "--geometry", "smolvlm2", "--max-new-tokens", 2)
    result = parity(*model, "--case", "two_images", "--case", "video")
    assert_passes(result)
    assert_exact_tokens(result)

    (tmp_path / "frames").mkdir()
    for at in range(21):
        shutil.copy(PICTURES / f"frame{at % 3}.png", tmp_path / f"frames/{at}.png")
    assert_passes(parity(*model, "--video", "frames", "--fps", 0.3, "--prompt", "What changes?"))
    assert_refused(parity("run", "--family", "smolvlm", "--video", "frames"), "takes no video")
