"""Traces that hold unusual tensors, or very many files."""

import io
import os

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from helpers import assert_passes, assert_refused, breach, stages
from test_traces import IDS, load, record, rewrite


def test_a_complex_rotary_table_is_judged_by_both_its_parts(parity, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}
    ranks = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
    config = transformers.DeepseekV2Config(
        vocab_size=300, num_hidden_layers=1, first_k_dense_replace=1, **sizes, **ranks
    )
    torch.manual_seed(0)
    transformers.DeepseekV2ForCausalLM(config).save_pretrained(tmp_path / "model")
    modules = ["model.rotary_emb", "model.layers.0", "lm_head"]
    trace = record(load(tmp_path / "model"), {"input_ids": IDS}, tmp_path / "trace", modules=modules)
    assert load_file(trace)["model.rotary_emb"].dtype == torch.complex64
    result = parity("run", "--model", "model", "--trace", trace)
    assert_passes(result)
    assert "model.rotary_emb" in stages(result)

    rewrite(trace, lambda tensors: tensors | {"model.rotary_emb": tensors["model.rotary_emb"].conj().resolve_conj()})
    breach(parity("run", "--model", "model", "--trace", trace), "model.rotary_emb")


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cache_kept_in_fp8_passes_and_a_wrong_one_does_not(parity, shared_checkpoint, tmp_path, monkeypatch, fp8):
    update, folder = transformers.Cache.update, shared_checkpoint("llama")

    def rounding(self, key, value, *args, **kwargs):
        return update(self, key.to(fp8).float(), value.to(fp8).float(), *args, **kwargs)

    monkeypatch.setattr(transformers.Cache, "update", rounding)
    trace = record(load(folder), {"input_ids": IDS}, tmp_path / "trace", steps=1, cache=True)
    rewrite(trace, lambda tensors: {name: value.to(fp8) if "kv." in name else value for name, value in tensors.items()})
    assert_passes(parity("run", "--model", folder, "--trace", trace))

    rewrite(trace, lambda tensors: tensors | {"kv.1.value": (tensors["kv.1.value"].float() * 1.5).to(fp8)})
    breach(parity("run", "--model", folder, "--trace", trace), "kv.1.value")


@pytest.fixture
def folder_trace(shared_checkpoint, tmp_path):
    """An honest trace of three steps, as a folder of `.npy` files, and the words that judge it."""
    model = shared_checkpoint("llama")
    (tmp_path / "dump").mkdir()
    for name, tensor in load_file(record(load(model), {"input_ids": IDS}, tmp_path / "trace", steps=2)).items():
        np.save(tmp_path / f"dump/{name}.npy", tensor.numpy())
        os.utime(tmp_path / f"dump/{name}.npy", (2e9, 2e9))
    return "run", "--model", model, "--trace", "dump"


def test_a_string_in_a_trace_is_named_and_a_map_can_ignore_it(parity, folder_trace, tmp_path):
    np.save(tmp_path / "dump/prompt.npy", np.array("Hello"))
    assert_refused(parity(*folder_trace), "`prompt`", "strings", "`ignore`")
    (tmp_path / "map.toml").write_text('ignore = ["prompt"]')
    assert_passes(parity(*folder_trace, "--map", "map.toml"))


def test_a_breach_in_a_step_that_an_earlier_run_left_gets_a_hint(parity, folder_trace, tmp_path):
    for file in (tmp_path / "dump").glob("step.2.*"):
        if "layers.0" in file.name:
            np.save(file, -np.load(file))
        os.utime(file, (1e9, 1e9))
    result = parity(*folder_trace)
    breach(result, "step.2.model.layers.0")
    assert "from step.2 on are older" in result.stderr


def test_a_folder_may_hold_more_files_than_a_process_may_have_mappings(parity, folder_trace, tmp_path):
    one = io.BytesIO()
    np.save(one, np.float32([1, 2]))
    for at in range(66_000):
        (tmp_path / f"dump/extra.{at}.npy").write_bytes(one.getvalue())
    # The rule is applied once every file has been read.
    (tmp_path / "map.toml").write_text('[reshape]\n"extra.65999" = [3]')
    assert_refused(parity(*folder_trace, "--map", "map.toml"), "`extra.65999`, whose shape is [2]")
    result = parity("compare", "dump", "dump")
    assert result.code == 0
    assert len(stages(result, "pass")) > 66_000
