"""`parity weights` on what other projects' converters and quantisers write. `./dev qualify-runtimes` tries more."""

import onnx
import pytest

from helpers import assert_passes, breach, edit_weights, stages
from runtimes.converters import to_gguf, twin
from runtimes.damage import DAMAGE, is_named
from runtimes.install import python_of
from runtimes.quantisers import quantise
from runtimes.to_gguf import rewrite


@pytest.mark.parametrize(
    ("model_type", "flags", "change"),
    [
        ("qwen3_5_text", (), "A_log (permuted, as -exp)"),
        ("deepseek_v3", ("--outtype=q8_0",), "kv_b_proj.weight (split, transposed)"),
        ("gpt_oss", ("--outtype=bf16",), "gate_up_proj_bias (split)"),
        ("xlm-roberta", (), "position_embeddings.weight (cut)"),
        ("qwen2", ("--fuse-qkv",), "k_proj.bias (fused)"),
    ],
)
def test_a_layout_is_found_from_the_values_and_left_to_a_run(parity, tmp_path, model_type, flags, change):
    folder = twin(model_type, tmp_path / "model")
    result = parity("weights", "--model", folder, to_gguf(folder, tmp_path / "file.gguf", *flags))
    assert_passes(result)
    assert change in " ".join(result.report["notes"])
    assert any(change.split()[0] in what for what in result.report["trusted"])
    assert all("pooler" in name for name in result.report["uncovered"])


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_fails_with_its_causes(parity, tmp_path, name):
    damage = DAMAGE[name]
    folder = twin(damage.model_type, tmp_path / "model", **damage.config)
    file = rewrite(to_gguf(folder, tmp_path / "honest.gguf"), tmp_path / "file", "F16", damage.edit, damage.settings)
    result = parity("weights", "--model", folder, file, "--keep-going")
    assert is_named(damage, result.report), result


def test_a_setting_or_a_tensor_that_parity_does_not_know_leaves_the_file_incomplete(parity, seeded, tmp_path):
    def add_a_tensor(tensors):
        tensors["blk.0.ffn_down.bias"] = tensors["blk.0.ffn_norm.weight"] * 3

    honest = to_gguf(seeded("llama"), tmp_path / "honest.gguf", plain_vocabulary=True)
    result = parity(
        "weights", "--model", seeded("llama"), rewrite(honest, tmp_path / "file", "F32", add_a_tensor, {"swirl": 2.0})
    )
    assert result.code == 2
    assert set(stages(result, "not_run")) == {"weights.blk.0.ffn_down.bias", "config.llama.swirl"}


FORMATS = {"mlx-mxfp4": "MXFP4", "mlx-8": "MLX 8-bit", "bitsandbytes-nf4": "nf4", "compressed-W4A16_ASYM": "4-bit"}
FORMATS |= {"compressed-NVFP4": "NVFP4", "genai-int4": "4-bit blocks"}


@pytest.fixture(scope="module")
def quantised(seeded, tmp_path_factory):
    """Each format's checkpoint and folder."""
    # genai takes any layer with as many outputs as the vocabulary has tokens for the head.
    models = {"mlx-mxfp4": seeded("mixtral", num_local_experts=4), "genai-int4": seeded("phi3", vocab_size=640)}
    root = tmp_path_factory.mktemp("quantised")
    jobs = [(format, models.get(format) or seeded("llama"), root / format) for format in FORMATS]
    quantise(python_of("quantisers"), jobs)
    return {format: folders for format, *folders in jobs}


def test_each_quantisers_folder_passes_and_fails_once_it_is_damaged(parity, quantised):
    for format, (model, folder) in quantised.items():
        result = parity("weights", "--model", model, folder)
        assert_passes(result)
        assert FORMATS[format] in result.stdout
        assert result.report["uncovered"] == []

    model, folder = quantised["compressed-NVFP4"]
    edit_weights(
        folder,
        lambda tensors: tensors.update({(name := "model.layers.1.mlp.up_proj.weight_global_scale"): tensors[name] * 2}),
    )
    assert breach(parity("weights", "--model", model, folder))["cause"]["name"] == "scaled-weight"

    model, folder = quantised["genai-int4"]
    assert_passes(
        parity("run", "--model", model, "--port", "onnx", "--artifact", folder, "--max-new-tokens", 2, "--no-diagnosis")
    )
    graph = onnx.load(folder / "model.onnx")
    for scales in (tensor for tensor in graph.graph.initializer if "layers" in tensor.name and "scale" in tensor.name):
        scales.raw_data = bytes(len(scales.raw_data))
    onnx.save(graph, folder / "zeroed.onnx")
    assert breach(parity("weights", "--model", model, folder / "zeroed.onnx"))["cause"]["name"] == "constant-weight"
