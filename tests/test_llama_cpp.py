"""`--port llama.cpp`, on seeded models. What every port must do is in test_every_port.py."""

import json
import shutil

import pytest

from helpers import assert_passes, assert_refused, breach, edit_json, save_texture, stages
from runtimes.converters import to_gguf, twin
from runtimes.to_gguf import quantise, write_gguf

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
# llama.cpp needs one layer of full attention, and that is every sixth.
GEMMA = {"num_hidden_layers": 6, "sliding_window": 16, "query_pre_attn_scalar": 64}


@pytest.fixture
def judge(parity, llama_cpp):
    def run(folder, file, *words):
        words = ("--port", "llama.cpp", "--artifact", file, "--max-new-tokens", 2, *words)
        return parity("run", "--model", folder, *words, env={"LLAMA_CPP": str(llama_cpp)})

    return run


@pytest.mark.parametrize(
    ("model", "settings", "kind", "flags"),
    [
        ("llama", {}, "F32", ("--cache-type", "f32", "--flash-attn", "off")),
        ("llama", {"tie_word_embeddings": True}, "F16", ("--prompt", "Hi")),
        ("qwen2", {}, "Q4_0", ("--cache-type", "q8_0")),
        ("gemma3_text", GEMMA, "F16", ("--prompt", "Hi")),
        ("qwen3_moe", EXPERTS, "Q8_0", ("--prompt", "Hi")),
    ],
)
def test_an_honest_file_passes(judge, seeded, tmp_path, model, settings, kind, flags):
    folder = seeded(model, **settings)
    result = judge(folder, write_gguf(folder, tmp_path / "file", kind), *flags, "--require-coverage")
    assert_passes(result)
    judged = stages(result)
    assert {"input.input_ids", "model.layers.1", "output.logits", "step.1.model.layers.0"} < set(judged)
    # A floor that is far above the port's error would hide faults.
    assert judged["step.1.model.layers.1"]["noise_floor"] < 4 * judged["step.1.model.layers.1"]["own_error"]


def test_the_table_of_gelu_is_allowed_for_though_the_config_names_no_activation(judge, tmp_path):
    folder = twin("bloom", tmp_path / "model", num_hidden_layers=2, n_layer=2)
    file = to_gguf(folder, tmp_path / "file", "--outtype=f32", plain_vocabulary=True)
    assert_passes(judge(folder, file, "--prompt", "Hello", "--cache-type", "f32", "--flash-attn", "off"))


def test_k_quants_pass_over_two_batches_and_report_their_divergence(judge, seeded, llama_cpp, tmp_path):
    file = quantise(llama_cpp, write_gguf(seeded("llama"), tmp_path / "plain"), tmp_path / "file", "Q4_K_M")
    result = judge(seeded("llama"), file, "--prompt", "1234567890" * 51)
    assert_passes(result)
    assert "Q4_K" in result.stdout
    assert stages(result)["model.layers.0"]["detail"]["shape"][1] > 512
    agreement = stages(result)["output.logits"]["agreement"]
    assert 1e-3 < agreement["kl_divergence"] < 0.5
    assert 0 < agreement["same_top_token"] <= agreement["positions"] == 32
    assert "KL divergence" in result.stdout


def test_a_fault_that_no_setting_shows_is_found_in_its_layer(judge, seeded, tmp_path):
    """The file has no place for an activation."""
    folder = seeded("llama", hidden_act="relu")
    breach(judge(folder, write_gguf(folder, tmp_path / "file", "Q8_0"), "--no-diagnosis"), "model.layers.0")


def test_the_files_own_tokenizer_and_template_are_judged(judge, seeded, tmp_path):
    other = shutil.copytree(seeded("llama"), tmp_path / "other")
    edit_json(other / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop(0))
    breach(judge(seeded("llama"), write_gguf(other, tmp_path / "file"), "--no-diagnosis"), "input.input_ids")


def test_the_tower_is_judged_through_mtmd(judge, checkpoint, tmp_path):
    folder = checkpoint("smolvlm")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(architectures=["LlamaForCausalLM"]))
    file, projector = write_gguf(folder, tmp_path / "file"), to_gguf(folder, tmp_path / "projector.gguf", "--mmproj")
    result = judge(
        folder, file, "--mmproj", projector, "--image", save_texture(tmp_path / "picture.png", 96, 96), "--keep-going"
    )
    passed = stages(result, "pass")
    assert {"model.vision_model.encoder.layers.1", "model.connector.modality_projection.proj"} < set(passed), result
    assert {"weights.model.vision_model.post_layernorm.bias", "config.vision_config.hidden_size"} < set(passed)
    # mtmd resizes in a way of its own, and the fixture's template treats a list of parts otherwise than text.
    assert "corners aligned" in breach(result, "input.pixel_values")["cause"]["detail"]
    assert {stage["id"]["role"] for stage in stages(result, "fail").values()} == {"input"}


def test_a_crash_is_reported_as_the_runtimes(parity, seeded, tmp_path):
    (tmp_path / "build/lib").mkdir(parents=True)
    (tmp_path / "build/include").mkdir()
    (tmp_path / "build/lib/libllama.so").touch()
    (tmp_path / "build/include/llama.h").touch()
    # This stands in for the compiler, and makes a dumper that aborts.
    compiler = tmp_path / "compiler"
    compiler.write_text(
        '#!/bin/sh\nprintf \'#!/bin/sh\\necho GGML_ASSERT >&2\\nkill -ABRT $$\\n\' > "$3"\nchmod +x "$3"\n'
    )
    compiler.chmod(0o755)
    env = {"LLAMA_CPP": str(tmp_path / "build"), "CXX": str(compiler), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    words = ("run", "--model", seeded("llama"), "--port", "llama.cpp", "--artifact")
    file = write_gguf(seeded("llama"), tmp_path / "file")
    result = parity(*words, file, env=env)
    assert_refused(result, "llama.cpp: the runtime crashed with SIGABRT", "GGML_ASSERT", code=3)
    assert json.loads((result.out / "report.json").read_text())["verdict"] == "incomplete"
    assert_refused(parity(*words, file, env={"LLAMA_CPP": str(tmp_path)}), "micromamba create", code=3)


def test_homebrews_layout_is_found_and_the_device_is_recorded(parity, seeded, llama_cpp, tmp_path):
    """There ggml's headers and libraries are in a formula of their own."""
    kegs = {"llama": tmp_path / "Cellar/llama.cpp/1", "ggml": tmp_path / "opt/ggml"}
    for folder, pattern in (("include", "*.h"), ("lib", "lib*")):
        for file in (llama_cpp / folder).glob(pattern):
            if keg := kegs["llama"] if "llama" in file.name else kegs["ggml"] if "gg" in file.name else None:
                (keg / folder).mkdir(parents=True, exist_ok=True)
                (keg / folder / file.name).symlink_to(file.resolve())
    # Those that ggml itself needs are found by a path that is relative to its libraries.
    env = {"LLAMA_CPP": str(kegs["llama"]), "LD_LIBRARY_PATH": str(llama_cpp / "lib"), "XDG_CACHE_HOME": str(tmp_path)}
    words = ("--port", "llama.cpp", "--artifact", write_gguf(seeded("llama"), tmp_path / "file"), "--prompt", "Hi")
    result = parity("run", "--model", seeded("llama"), *words, "--max-new-tokens", 1, env=env)
    assert_passes(result)
    assert result.report["provenance"]["port"]["versions"]["device"] == "CPU"


# Where llama.cpp itself differs: docs/llama-cpp.md says how.
@pytest.mark.parametrize(
    ("family", "differs"), [("qwen2_5_vl", "language_model.norm"), ("qwen3_vl", "visual.blocks.0")]
)
def test_a_qwen_tower_is_judged_through_mtmd(judge, shared_checkpoint, tmp_path, family, differs):
    folder, picture = shared_checkpoint(family), save_texture(tmp_path / "picture.png", 224, 224)
    file, projector = write_gguf(folder, tmp_path / "file"), to_gguf(folder, tmp_path / "projector.gguf", "--mmproj")
    result = judge(folder, file, "--mmproj", projector, "--image", picture, "--keep-going", "--no-diagnosis")
    passed = {"input.pixel_values", "model.visual.blocks.1", "step.1.model.language_model.layers.0"}
    assert passed < set(stages(result, "pass")), result
    assert all(name.endswith(differs) for name in stages(result).keys() - stages(result, "pass").keys()), result
