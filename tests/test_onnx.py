"""`--port onnx`, on seeded models. What every port must do is in test_every_port.py."""

import numpy as np
import onnx
import pytest
import torch

from helpers import PICTURES, assert_passes, assert_refused, breach, stages
from runtimes.converters import to_onnx, twin
from runtimes.to_onnx import export, export_in_parts, load, to_bitsandbytes, to_four_bits, to_int8, without_names

TIED = {"tie_word_embeddings": True}


@pytest.fixture
def judge(parity):
    words = ("--port", "onnx", "--max-new-tokens", 2)
    return lambda folder, file, *more: parity("run", "--model", folder, "--artifact", file, *words, *more)


def as_it_is(path, _):
    return path


def to_blocks_of_int8(path, out):
    return to_four_bits(path, out, accuracy_level=4)


@pytest.mark.parametrize(
    ("model", "settings", "dtype", "convert", "stage"),
    [
        ("bert", {}, torch.float32, without_names, "encoder.layer.0"),
        ("bert", {}, torch.float32, to_bitsandbytes, "encoder.layer.0"),
        ("gpt2", {}, torch.float32, to_int8, "step.1.transformer.h.0"),
        ("llama", TIED, torch.float16, as_it_is, "step.1.model.layers.0"),
        ("llama", TIED, torch.float32, to_blocks_of_int8, "step.1.model.layers.0"),
    ],
)
def test_an_honest_export_passes(judge, seeded, tmp_path, model, settings, dtype, convert, stage):
    folder = seeded(model, **settings)
    result = judge(folder, convert(export(load(folder, dtype), tmp_path / "plain"), tmp_path / "file"))
    assert_passes(result)
    own = next(found for found in result.report["cases"][0]["stages"] if found["name"] == stage)
    assert own["noise_floor"] < 4 * own["own_error"]
    assert f"{stage.removeprefix('step.1.')} is " in result.stdout


def test_a_dynamo_export_with_its_weights_beside_it_passes(judge, seeded, tmp_path):
    folder = seeded("llama", num_hidden_layers=1)
    (tmp_path / "blobs").mkdir()
    export(load(folder), tmp_path / "blobs/file.onnx", dynamo=True)
    # As in the hub's cache, each file is a link to one of another name.
    for at, name in enumerate(("file.onnx", "file.onnx.data")):
        (tmp_path / name).symlink_to((tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{at}"))
    result = judge(folder, tmp_path / "file.onnx", "--require-coverage")
    assert_passes(result)
    assert {"weights.model.layers.0.mlp.up_proj.weight", "step.1.model.layers.0"} < set(stages(result))
    (tmp_path / "file.onnx.data").unlink()
    assert_refused(judge(folder, tmp_path / "file.onnx"), "data file")


def test_a_wrong_attention_scale_is_located_and_named_in_int8(judge, seeded, tmp_path):
    model = load(seeded("bert"))
    model.encoder.layer[1].attention.self.scaling = 256**-0.5
    first = breach(
        judge(seeded("bert"), to_int8(export(model, tmp_path / "plain"), tmp_path / "file")), "encoder.layer.1"
    )
    assert first["cause"]["confirmed"]
    assert "scal" in first["cause"]["name"]


def test_wrong_weights_and_settings_are_named_in_int8(parity, seeded, tmp_path):
    model = load(seeded("llama"))
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-5
    graph = onnx.load(to_int8(export(model, tmp_path / "plain"), tmp_path / "file"))
    product = next(n for n in graph.graph.node if n.op_type == "MatMulInteger" and "layers.1/mlp/down" in n.name)
    zero = next(tensor for tensor in graph.graph.initializer if tensor.name == product.input[3])
    zero.CopyFrom(onnx.numpy_helper.from_array(np.array(1, np.int8), zero.name))
    onnx.save(graph, tmp_path / "file")
    result = parity("weights", "--model", seeded("llama"), "file", "--keep-going")
    assert {found["stage"]: found["cause"]["name"] for found in (breach(result), *result.report["later_breaches"])} == {
        "config.rms_norm_eps": "wrong-setting",
        "weights.model.layers.0.mlp.gate_proj.weight": "swapped-weights",
        "weights.model.layers.0.mlp.up_proj.weight": "swapped-weights",
        "weights.model.layers.1.mlp.down_proj.weight": "shifted-zero-point",
    }


def test_a_swap_in_a_graph_without_names_shows_in_its_layer(judge, seeded, tmp_path):
    model = load(seeded("llama"))
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight
    result = judge(
        seeded("llama"), without_names(export(model, tmp_path / "plain"), tmp_path / "file"), "--no-diagnosis"
    )
    breach(result, "model.layers.1")
    assert "matched by value" in result.stdout


@pytest.mark.parametrize("model", ["bert", "llama"])
def test_a_graph_that_ignores_its_mask_fails_on_the_padded_batch(judge, seeded, tmp_path, model):
    graph = onnx.load(export(load(seeded(model)), tmp_path / "file"))
    for node in graph.graph.node:
        node.input[:] = ["ones" if name == "attention_mask" else name for name in node.input]
    graph.graph.node.insert(0, onnx.helper.make_node("GreaterOrEqual", ["attention_mask"] * 2, ["true"]))
    graph.graph.node.insert(1, onnx.helper.make_node("Cast", ["true"], ["ones"], to=onnx.TensorProto.INT64))
    onnx.save(graph, tmp_path / "file")
    assert breach(judge(seeded(model), tmp_path / "file", "--no-diagnosis"))["case"] == "padded"


def test_a_run_keeps_the_gaps_of_its_weights(judge, seeded, tmp_path):
    result = judge(seeded("bert"), export(load(seeded("bert")), tmp_path / "file"))
    assert "weights.pooler.dense.weight" in result.report["uncovered"]


def test_optimums_encoder_and_decoders_are_judged_together(judge, tmp_path):
    folder = twin("bart", tmp_path / "model", encoder_layers=2, decoder_layers=2, num_hidden_layers=2)
    to_onnx((folder, tmp_path, {}))
    layers = {"model.encoder.layers.1", "model.decoder.layers.1", "step.1.model.decoder.layers.1"}
    for artifact in ("onnx", "onnx/decoder_model.onnx"):
        result = judge(folder, tmp_path / artifact)
        assert_passes(result)
        assert layers < set(stages(result))
        assert "padded" in [case["name"] for case in result.report["cases"]]

    # Only the branch for later steps is wrong.
    merged = onnx.load(tmp_path / "onnx/decoder_model_merged.onnx")
    later = next(own.g for own in merged.graph.node[0].attribute if own.name == "then_branch")
    next(node for node in later.node if node.op_type == "Erf" and "layers.1" in node.name).op_type = "Tanh"
    onnx.save(merged, tmp_path / "onnx/decoder_model_merged.onnx")
    breach(judge(folder, tmp_path / "onnx", "--no-diagnosis"), "step.1.model.decoder.layers.1")
    (tmp_path / "onnx/encoder_model.onnx").unlink()
    assert_refused(judge(folder, tmp_path / "onnx"), "encoder_model.onnx")


def test_optimums_exports_of_unusual_layers_pass(judge, tmp_path):
    """Layers in several lists, a 1 folded into the norms, a layer that ends in a transpose, and a table of angles."""
    kinds = ("xlm", "nemotron", "squeezebert", "codegen")
    folders = [twin(kind, tmp_path / kind / "model", num_hidden_layers=2) for kind in kinds]
    to_onnx(*((folder, folder.parent, {}) for folder in folders))
    for folder in folders:
        assert_passes(judge(folder, folder.parent / "onnx", "--prompt", "Hello"))


def test_a_vision_language_export_in_three_files_passes(judge, shared_checkpoint, tmp_path):
    folder, model = shared_checkpoint("llava"), load(shared_checkpoint("llava"))
    side = model.config.vision_config.image_size
    parts = export_in_parts(model, tmp_path / "parts", torch.zeros(1, 3, side, side))
    result = judge(folder, parts, "--image", PICTURES / "small.png", "--prompt", "Hi")
    assert_passes(result)
    assert {"model.vision_tower.encoder.layers.0", "step.1.model.language_model.layers.0"} < set(stages(result))
