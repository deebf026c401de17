"""Anyone's port, from a dump. The ports here are Hugging Face's own models with SDPA, sound or changed."""

import re
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import parity as package
from helpers import BINARY, PICTURES, ROOT, SMOLVLM, assert_passes, assert_refused, breach, stages

IDS = torch.arange(40, 64)[None] * 7 % 300


def load(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, config.architectures[0]).from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa"
    )


def picture_inputs(folder, *files, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, **options)
    content = [*({"type": "image"} for _ in files), {"type": "text", "text": "Hi"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return dict(
        processor(text=[prompt], images=[[PIL.Image.open(PICTURES / file) for file in files]], return_tensors="pt")
    )


@torch.no_grad()
def record(model, inputs, path, steps=0, modules=None, cache=False):
    recorder = package.Recorder()
    with recorder.attach(model, modules):
        for _ in range(steps + 1):
            output = model(**inputs)
            for at, layer in enumerate(output.cache.layers if cache else ()):
                recorder.record(f"kv.{at}.key", layer.keys)
                recorder.record(f"kv.{at}.value", layer.values)
            if steps:
                mask = inputs.get("attention_mask")
                inputs = {"input_ids": output.logits[:, -1:].argmax(-1), "cache": output.cache}
                if mask is not None and not mask.all():
                    inputs["attention_mask"] = torch.nn.functional.pad(mask, (0, 1), value=1)
    return recorder.save(path)


def rewrite(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor.contiguous() for name, tensor in edit(tensors).items()}, path)


@pytest.fixture
def judge(parity, tmp_path):
    return lambda folder, *words: parity("run", "--model", folder, "--trace", tmp_path / "trace", *words)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava", "youtu"])
def test_an_honest_trace_passes_with_its_decode_steps_and_cache(judge, shared_checkpoint, tmp_path, family, dtype):
    folder = shared_checkpoint(family)
    inputs = {"input_ids": IDS} if family == "youtu" else picture_inputs(folder, "wide.png")
    trace = record(load(folder, dtype), inputs, tmp_path / "trace", steps=2, cache=True)
    # Parity must rebuild these two.
    rewrite(
        trace, lambda tensors: {name: t for name, t in tensors.items() if not name.endswith(("_type_ids", "_mask"))}
    )
    result = judge(folder)
    assert_passes(result)
    assert (result.report["dtype"], result.report["coarse"]) == ("f32" if dtype == torch.float32 else "bf16", False)
    assert list(stages(result))[-3:] == ["step.2.kv.1.value", "step.2.lm_head", "step.2.output.logits"]


def with_arguments(module, change):
    module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | change(kwargs)), with_kwargs=True)


def with_table(layer, table):
    with_arguments(layer.self_attn, lambda kwargs: {"position_embeddings": table(*kwargs["position_embeddings"])})


def default_theta(cos, sin):
    angles = (torch.arange(cos.shape[1])[:, None] * 1e4 ** -(torch.arange(8) / 8)).repeat(1, 2)[None]
    return angles.cos(), angles.sin()


def reorder_outputs(order, *linears):
    for linear in linears:
        for parameter in linear.parameters():
            parameter.data = parameter.data[order]


def adjacent_pairs(layer):
    for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj):
        reorder_outputs(torch.arange(linear.out_features).reshape(-1, 8, 2).mT.flatten(), linear)


def tiled_heads(layer):
    order = torch.arange(64).reshape(4, 16)[[0, 2, 1, 3]].flatten()
    reorder_outputs(order, layer.self_attn.q_proj)
    layer.self_attn.o_proj.weight.data = layer.self_attn.o_proj.weight.data[:, order]


TEXT_FAULTS = {
    "norm-epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1e-5),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()),
    "attention-scale": lambda layer: setattr(layer.self_attn, "scaling", 64**-0.5),
    "bias-dropped": lambda layer: layer.self_attn.v_proj.bias.data.zero_(),
    "rope-missing": lambda layer: with_table(layer, lambda cos, sin: (torch.ones_like(cos), torch.zeros_like(sin))),
    "rope-theta": lambda layer: with_table(layer, default_theta),
    "rope-pairing": adjacent_pairs,
    "gqa-order": tiled_heads,
}


@pytest.mark.parametrize("fault", TEXT_FAULTS)
def test_one_changed_layer_fails_there_and_nowhere_else_with_its_cause(judge, shared_checkpoint, tmp_path, fault):
    folder = shared_checkpoint("qwen2", "default")
    model = load(folder)
    TEXT_FAULTS[fault](model.model.layers[1])
    record(model, {"input_ids": IDS}, tmp_path / "trace")
    result = judge(folder, "--keep-going")
    first = breach(result, "model.layers.1")
    assert (list(stages(result, "fail")), stages(result, "not_run")) == (["model.layers.1"], {})
    assert (first["cause"]["name"], first["cause"]["confirmed"]) == (fault, True), result
    assert "model.layers.1.self_attn" in first["dump_next"]
    assert "model.layers.1.mlp.up_proj.weight" in (result.out / "reproducer/weights.json").read_text()


@pytest.mark.parametrize(
    ("block", "bounds", "cause"),
    [
        (2, [0, 60, 200], "full-attention-everywhere"),
        (1, [0, 200], "images-not-isolated"),
        (1, [0, 48, 60, 124, 140, 188, 200], "window-attention-everywhere"),
    ],
)
def test_wrong_segments_in_one_vision_block_are_named(judge, shared_checkpoint, tmp_path, block, bounds, cause):
    folder = shared_checkpoint("qwen2_5_vl")
    model = load(folder)
    with_arguments(model.model.visual.blocks[block], lambda _: {"cu_seqlens": torch.tensor(bounds)})
    record(model, picture_inputs(folder, "strip.png", "tall.png"), tmp_path / "trace")
    result = judge(folder, "--keep-going")
    assert list(stages(result, "fail")) == [f"model.visual.blocks.{block}"]
    assert (breach(result)["cause"]["name"], breach(result)["cause"]["confirmed"]) == (cause, True)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda x: x + 0.25, "the reference plus 2.5000e-1"),
        (lambda x: x.flip(1), "rows permuted"),
        (lambda x: x.mT.reshape(x.shape), "transposed"),
        (lambda x: x.index_fill(1, torch.tensor([3, 4]), 0.5), "2 of 24 rows: 3-4"),
        (lambda x: x.index_fill(1, torch.tensor([5]), torch.nan), "first NaN is at [0, 5, 0]"),
    ],
)
def test_an_error_with_no_known_cause_gets_its_shape_and_no_cause(judge, shared_checkpoint, tmp_path, change, pattern):
    model = load(shared_checkpoint("llama"))
    model.model.layers[0].register_forward_hook(lambda _, args, output: change(output))
    record(model, {"input_ids": IDS}, tmp_path / "trace")
    result = judge(shared_checkpoint("llama"), "--keep-going")
    assert list(stages(result, "fail")) == ["model.layers.0"]
    assert pattern in " ".join(breach(result)["pattern"])
    assert breach(result)["cause"] is None


def test_padding_is_neither_judged_nor_substituted(judge, shared_checkpoint, tmp_path):
    folder, mask = shared_checkpoint("llama"), torch.ones(2, 24, dtype=torch.long)
    mask[1, :9] = 0
    trace = record(
        load(folder),
        {"input_ids": torch.cat([IDS, IDS.flip(1)]), "attention_mask": mask},
        tmp_path / "trace",
        1,
        cache=True,
    )

    def spoil(row):
        def edit(tensors):
            tensors["model.layers.0"][1, row] = tensors["kv.0.key"][1, :, row] = torch.nan
            return tensors | {"lm_head": tensors["lm_head"][:, -1:]}

        rewrite(trace, edit)

    spoil(8)
    assert_passes(judge(folder))
    spoil(9)
    breach(judge(folder), "model.layers.0")


def test_a_sparse_trace_says_what_it_leaves_open(judge, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("llama", "default")
    record(load(folder, torch.bfloat16), {"input_ids": IDS}, tmp_path / "trace", modules=["model.layers.1"])
    result = judge(folder, "--partial")
    assert_passes(result)
    assert "coarse" in result.stdout
    assert result.report["uncovered"] == ["model.layers.2", "model.norm", "lm_head"]


def test_a_wrong_rotary_table_is_not_blamed_on_the_layers(judge, shared_checkpoint, tmp_path):
    model = load(shared_checkpoint("llama"))
    model.model.rotary_emb.inv_freq *= 1.5
    record(model, {"input_ids": IDS}, tmp_path / "trace", modules=["model.rotary_emb", "model.layers.*"])
    result = judge(shared_checkpoint("llama"), "--keep-going")
    assert (list(stages(result, "fail")), len(stages(result, "not_run"))) == (["model.rotary_emb"], 2)


def test_other_names_get_a_proposal_that_works_as_a_map(judge, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("llama")
    trace = record(load(folder), {"input_ids": IDS}, tmp_path / "trace")
    rewrite(
        trace,
        lambda t: {
            "input.input_ids": IDS[0].int(),
            "l_out-0": t["model.layers.0"][0].T,
            "model.layer.1": t["model.layers.1"],
        },
    )
    assert list(stages(judge(folder), "pass")) == ["model.layers.0", "model.layers.1"]
    (tmp_path / "map.toml").write_text("")
    result = judge(folder, "--map", "map.toml")
    assert_refused(result, "`model.layer.1` matches no module. Nearest: model.layers.1", "not applied")
    (tmp_path / "map.toml").write_text(result.stderr[result.stderr.index("[rename]") :])
    assert list(stages(judge(folder, "--map", "map.toml"), "pass")) == ["model.layers.0", "model.layers.1"]


def test_a_map_ignores_reshapes_and_slices(judge, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("llama")
    tensors = load_file(record(load(folder), {"input_ids": IDS}, tmp_path / "full"))
    padded = {
        f"blk.{at}.café": torch.nn.functional.pad(tensors[f"model.layers.{at}"], (0, 0, 0, 8)).flatten()
        for at in (0, 1)
    }
    with (tmp_path / "trace").open("wb") as file:
        np.savez(file, **padded, **{"input.input_ids": IDS, "debug.x": IDS})
    rules = 'ignore = ["debug.*"]\n[rename]\n"blk.*.cafe\u0301" = "model.layers.*"\n[reshape]\n"model.*" = [-1, 64]\n'
    (tmp_path / "map.toml").write_text(rules + '[slice]\n"model.*" = [":-8"]\n', encoding="utf-16", newline="\r\n")
    assert_passes(judge(folder, "--map", "map.toml", "--partial"))
    (tmp_path / "map.toml").write_text(rules + '[slices]\n"model.*" = [":24"]\n')
    assert_refused(judge(folder, "--map", "map.toml"), "map.toml: line 6", "Did you mean `slice`?")


def test_mixed_precision_is_judged_as_stated_and_never_guessed(judge, shared_checkpoint, tmp_path, monkeypatch):
    folder = shared_checkpoint("llama")
    trace = record(load(folder, torch.bfloat16), {"input_ids": IDS}, tmp_path / "trace")
    rewrite(trace, lambda tensors: {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()})
    assert_refused(judge(folder), "every value in it fits bf16", "--dtype")
    assert_passes(judge(folder, "--dtype", "bf16"))
    (tmp_path / "map.toml").write_text('[dtype]\n"model.layers.*" = "bf16"\n"model.norm" = "bf16"\nlm_head = "bf16"')
    assert_passes(judge(folder, "--map", "map.toml"))

    update = transformers.cache_utils.Cache.update
    monkeypatch.setattr(
        transformers.cache_utils.Cache,
        "update",
        lambda cache, k, v, *a, **o: update(cache, k.half().float(), v.half().float(), *a, **o),
    )
    record(load(folder), {"input_ids": IDS}, trace, steps=1, cache=True)
    assert stages(judge(folder))["model.layers.0"]["statistics"][0]["ratio"] > 200
    (tmp_path / "map.toml").write_text('[dtype]\nkv = "f16"')
    assert_passes(judge(folder, "--map", "map.toml"))


def test_a_quantised_port_is_judged_on_its_arithmetic(judge, shared_checkpoint, tmp_path):
    folder = shared_checkpoint("llama")
    model = load(folder)
    weights = {name: weight for name, weight in model.named_parameters() if "proj" in name}
    for weight in weights.values():
        step = weight.data.abs().amax(1, keepdim=True) / 7
        weight.data = (weight.data / step).round() * step
    save_file({name: weight.data for name, weight in weights.items()}, tmp_path / "weights")
    record(model, {"input_ids": IDS}, tmp_path / "trace")
    breach(judge(folder, "--no-diagnosis"), "model.layers.0")
    result = judge(folder, "--weights", "weights")
    assert_passes(result)
    assert stages(result)["lm_head"]["quantisation_loss"] > 0.01


@pytest.mark.parametrize(("backend", "library"), [("torchvision", "torchvision"), ("pil", "Pillow")])
def test_inputs_are_checked_against_either_backend(judge, shared_checkpoint, tmp_path, backend, library):
    folder = shared_checkpoint("qwen2_5_vl")
    record(load(folder), picture_inputs(folder, "large.png", backend=backend), tmp_path / "trace")
    result = judge(folder, "--image", PICTURES / "large.png", "--prompt", "Hi")
    assert_passes(result)
    assert result.report["provenance"]["processor_backend"] == library
    breach(judge(folder, "--image", PICTURES / "large.png", "--prompt", "Ho"), "input.input_ids")


@pytest.mark.parametrize("family", ["smolvlm", "youtu_vl"])
def test_a_capture_is_a_trace_whose_stages_pass(parity, judge, shared_checkpoint, tmp_path, family):
    folder = shared_checkpoint(family)
    words = ("capture", "--model", folder, "--image", PICTURES / "wide.png", "--max-new-tokens", 2, "--out", "trace")
    assert "input.pixel_values" in parity(*words).stdout
    assert_refused(parity(*words), "exists")
    result = judge(folder, "--partial")
    assert_passes(result)
    assert (result.report["uncovered"], "step.1.kv.0.key" in stages(result)) == ([], True)
    rewrite(tmp_path / "trace", lambda tensors: {name: t for name, t in tensors.items() if name.startswith("input.")})
    assert_refused(judge(folder), "nothing to compare")


def real_inputs(model):
    torch.manual_seed(0)
    if "whisper" in model:
        return {
            "input_features": torch.randn(1, 80, 3000) / 3,
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
        }
    return (
        {"pixel_values": torch.randn(1, 3, 224, 224)}
        if "vit" in model
        else picture_inputs(model, "wide.png", do_image_splitting=False)
    )


@pytest.mark.parametrize("model", ["google/vit-base-patch16-224", "openai/whisper-tiny", SMOLVLM])
def test_real_models_need_no_family_code(judge, tmp_path, model):
    port, inputs = load(model), real_inputs(model)
    wrong = next(path for path, _ in port.named_modules() if re.search(r"layers?\.2$", path))
    port.get_submodule(wrong).register_forward_hook(lambda _, args, output: output * 1.001)
    record(port, inputs, tmp_path / "trace")
    result = judge(model, "--keep-going", "--no-diagnosis")
    assert (list(stages(result, "fail")), stages(result, "not_run")) == ([wrong], {}), result
    assert len(stages(result, "pass")) >= 7


def test_the_docs_example_finds_its_bug_in_gpt2(tmp_path):
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", (ROOT / "docs/your-port.md").read_text(), re.DOTALL)[:2]
    assert len([line for line in code.splitlines() if line.strip()]) <= 10
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    headline = re.escape(shown.splitlines()[0].removeprefix("FAIL  "))
    assert re.search("(?s)AssertionError.*" + re.sub(r"\d+x", r"\\d+x", headline), done.stderr), done.stderr


def test_python_picks_another_environment(shared_checkpoint, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    words = [
        "capture",
        "--model",
        shared_checkpoint("llama"),
        "--prompt",
        "Hi",
        "--out",
        "x",
        "--python",
        tmp_path / "empty",
    ]
    for command in ([BINARY], [sys.executable, "-m", "parity"]):
        done = subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 3, done.stderr
        assert f"{tmp_path}/empty/bin/python -m pip install 'msgspec>=" in done.stderr
