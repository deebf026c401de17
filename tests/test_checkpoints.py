"""Checkpoints as people have them. "Same" is the clean checkpoint's result, in port and oracle alike."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import forked
from helpers import PICTURES, assert_passes, assert_refused, edit_json, edit_weights, kept, stages

WORDS = ("--image", PICTURES / "small.png", "--prompt", "Hi", "--max-new-tokens", 2)
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
TEXT_KEYS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_theta",
    "rope_scaling",
]


def config(edit, file="config.json"):
    return lambda folder: edit_json(folder / file, edit)


def weights(edit):
    return lambda folder: edit_weights(folder, edit)


def shard(folder, index_names=SHARDS, twice=None):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    for at, file in enumerate(SHARDS):
        save_file({name: tensors[name] for name in [*list(tensors)[at::2], *filter(None, [twice])]}, folder / file)
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {name: index_names[at % 2] for at, name in enumerate(tensors)}})
    )


def stray(folder):
    shard(folder)
    save_file({"lm_head.weight": torch.zeros(512, 64)}, folder / "model.safetensors")


def new_name(name):
    return f"model.{name}" if name.startswith("visual") else name.replace("model.", "model.language_model.")


def nest(keep_root):
    def edit(values):
        values["text_config"] = {key: values.pop(key) for key in TEXT_KEYS}
        if keep_root:
            values |= dict.fromkeys(TEXT_KEYS[:4]) | {key: values["text_config"][key] for key in TEXT_KEYS[4:]}
            values["text_config"] |= dict.fromkeys(TEXT_KEYS[5:])

    return config(edit)


def move_template(file):
    def move(folder):
        template = (folder / "chat_template.jinja").read_text()
        (folder / "chat_template.jinja").unlink()
        held = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
        (folder / file).write_text(json.dumps(held | {"chat_template": template}))

    return move


def combine_processor(folder):
    (folder / "processor_config.json").write_text(
        f'{{"image_processor": {(folder / "preprocessor_config.json").read_text()}}}'
    )
    (folder / "preprocessor_config.json").unlink()


def resave(encoding, newline):
    def save(folder):
        for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
            path.write_text(path.read_text(), encoding=encoding, newline=newline)

    return save


def link_like_the_hub(folder):
    (folder.parent / "blobs").mkdir()
    for at, path in enumerate(list(folder.iterdir())):
        path.rename(folder.parent / f"blobs/{at}")
        path.symlink_to(f"../blobs/{at}")


def declare_tokens_in(file):
    """As in Qwen2-VL-2B-Instruct, whose `tokenizer.json` ends before the picture's and the video's tokens."""

    def move(folder):
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        tokens = {token.pop("id"): token for token in json.loads(json.dumps(tokenizer["added_tokens"]))}
        for token in (tokenizer["added_tokens"].pop() for _ in range(2)):
            del tokenizer["model"]["vocab"][token["content"]]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        if file == "added_tokens.json":
            (folder / file).write_text(json.dumps({token["content"]: id for id, token in reversed(tokens.items())}))
        else:
            edit_json(
                folder / file, lambda settings: settings.update(added_tokens_decoder=dict(reversed(tokens.items())))
            )

    return move


def tie(folder):
    edit_json(folder / "config.json", lambda values: values.update(tie_word_embeddings=True))


def overwrite(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


SAME = {
    "wrong shards in the index": (lambda folder: shard(folder, SHARDS[::-1]), "wrong shard"),
    "an index of shards that are gone": (lambda folder: shard(folder, ["a.safetensors", "b.safetensors"]), "are gone"),
    "a stray single file": (stray, None),
    "the newer names": (weights(lambda tensors: {new_name(name): tensor for name, tensor in tensors.items()}), None),
    "unused tensors": (weights(lambda tensors: tensors | {"unused": torch.zeros(2, dtype=torch.float8_e4m3fn)}), None),
    "nested text_config": (nest(False), None),
    "flat and nested, with nulls": (nest(True), None),
    "rope_parameters": (
        config(
            lambda c: c.update(
                rope_parameters={
                    "rope_type": "default",
                    "rope_theta": c.pop("rope_theta"),
                    "mrope_section": c.pop("rope_scaling")["mrope_section"],
                }
            )
        ),
        None,
    ),
    "size for min_pixels": (
        config(
            lambda c: c.update(size={"shortest_edge": c.pop("min_pixels"), "longest_edge": c.pop("max_pixels")}),
            "preprocessor_config.json",
        ),
        None,
    ),
    "min_pixels wins over size": (
        config(lambda c: c.update(size={"shortest_edge": 50000, "longest_edge": 60000}), "preprocessor_config.json"),
        None,
    ),
    "processor_config.json": (combine_processor, None),
    "chat_template.json": (move_template("chat_template.json"), None),
    "template in tokenizer_config.json": (move_template("tokenizer_config.json"), None),
    "tokens only in added_tokens_decoder": (declare_tokens_in("tokenizer_config.json"), None),
    "tokens only in added_tokens.json": (declare_tokens_in("added_tokens.json"), None),
    "an image processor's former name": (
        config(lambda c: c.update(image_processor_type="Qwen2_5_VLImageProcessor"), "preprocessor_config.json"),
        None,
    ),
    "generation tags": (
        overwrite(
            "chat_template.jinja",
            lambda text: (
                b"{%generation%}{% set messages = [] %}{%+ endgeneration%} {%- generation -%} "
                + text.strip()
                + b" {%-  endgeneration -%}"
            ),
        ),
        None,
    ),
    "bare constants": (
        config(lambda c: c.update(limit=[float("inf"), float("-inf")], loss=float("nan"), note="NaN")),
        None,
    ),
    "a byte-order mark and CRLF": (resave("utf-8-sig", "\r\n"), None),
    "UTF-16": (resave("utf-16", "\n"), None),
    "tied, with a head of its own": (tie, None),
    "f32 weights": (weights(lambda tensors: {name: tensor.float() for name, tensor in tensors.items()}), None),
    "symlinks": (link_like_the_hub, None),
}


@pytest.fixture(scope="module")
def clean_logits(shared_checkpoint, tmp_path_factory):
    result = forked.run(
        "run",
        "--model",
        shared_checkpoint("qwen2_5_vl"),
        *WORDS,
        "--keep-tensors",
        "--out",
        tmp_path_factory.mktemp("clean"),
    )
    return kept(result, "decode.0.logits")


@pytest.mark.parametrize("form", SAME)
def test_the_same_result(parity, checkpoint, clean_logits, form):
    (change, warning), folder = SAME[form], checkpoint("qwen2_5_vl", "mon modèle 模型")
    change(folder)
    result = parity("run", "--model", folder, *WORDS, "--keep-tensors")
    assert_passes(result)
    for side, logits in kept(result, "decode.0.logits").items():
        torch.testing.assert_close(logits, clean_logits[side], atol=1e-4, rtol=0)
    assert ("warning" in result.stderr) == bool(warning)
    assert (warning or "") in result.stderr


def test_f16_weights_and_a_tied_head_that_is_absent(parity, checkpoint):
    folder = checkpoint("llama")
    tie(folder)
    edit_weights(
        folder, lambda tensors: {name: tensor.half() for name, tensor in tensors.items() if "lm_head" not in name}
    )
    result = parity("run", "--model", folder, "--case", "text_only")
    assert_passes(result)
    assert "logits" in stages(result)


def without(name):
    return weights(lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name})


def rename_weights(file):
    return lambda folder: (folder / "model.safetensors").rename(folder / file)


REFUSED = {
    "a missing shard": (lambda folder: (shard(folder), (folder / SHARDS[1]).unlink()), SHARDS[1]),
    "a missing tensor": (without("visual.blocks.1.norm2.weight"), "visual.blocks.1.norm2.weight"),
    "an untied head that is absent": (without("lm_head.weight"), "lack lm_head.weight"),
    "a tensor in two shards": (
        lambda folder: shard(folder, twice="model.norm.weight"),
        "`model.norm.weight` is in both",
    ),
    "mixed names": (
        weights(lambda t: {new_name(n) if "visual" in n else n: v for n, v in t.items()}),
        "layouts are mixed",
    ),
    "another shape": (config(lambda c: c.update(intermediate_size=99)), "config.json makes it [64, 99]"),
    "a real conflict": (config(lambda c: c.update(text_config={"hidden_size": 32})), "root says 64"),
    "an unsupported rope type": (config(lambda c: c["rope_scaling"].update(type="yarn")), "yarn"),
    "a syntax error": (overwrite("config.json", lambda text: b'{"a": NaN,\n "b": Infinity oops}'), "line 2 column 16"),
    "a code page": (
        overwrite("config.json", lambda text: text.replace(b"{", '{"é": 1,'.encode("cp1252"), 1)),
        "not UTF-8",
    ),
    "UTF-16 without its mark": (resave("utf-16-le", "\n"), "not UTF-8"),
    "deep nesting": (overwrite("config.json", lambda text: b"[" * 100_000), "recursion limit"),
    "an LFS pointer": (
        overwrite("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        "git lfs pull",
    ),
    "a cut-off download": (overwrite("model.safetensors", lambda data: data[:-100]), "cut off"),
    "MLX quantisation": (config(lambda c: c.update(quantization={"bits": 4})), "quantised"),
    "AWQ or GPTQ": (
        weights(lambda t: t | {"model.layers.0.mlp.up_proj.qweight": torch.zeros(2, dtype=torch.int32)}),
        "quantised",
    ),
    "only .bin": (rename_weights("pytorch_model.bin"), "safetensors"),
    "only GGUF": (rename_weights("model.gguf"), "model.gguf"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
    "an endless template": (
        overwrite("chat_template.jinja", lambda _: b"{% for a in range(99999) %}" * 2 + b"{% endfor %}" * 2),
        "template",
    ),
}
STILL_HAS_A_FLOOR = {"MLX quantisation", "AWQ or GPTQ", "only .bin", "only GGUF"}


@pytest.mark.parametrize("form", REFUSED)
def test_a_refusal(parity, checkpoint, form):
    (change, words), folder = REFUSED[form], checkpoint("qwen2_5_vl")
    change(folder)
    assert_refused(parity("run", "--model", folder, *WORDS), words)
    if form in STILL_HAS_A_FLOOR:
        assert "16384" in parity("floor", "--model", folder).stdout


def test_the_oracle_never_runs_on_a_weight_that_it_did_not_find(parity, checkpoint):
    folder = checkpoint("llama")
    without("model.norm.weight")(folder)
    assert_refused(
        parity("capture", "--model", folder, "--prompt", "Hi", "--out", "x"), "model.norm.weight", "at random"
    )
