"""Models as people run them: `generate`, beams, every kind of cache, chunks, and the tokens that were chosen."""

import json
import shutil

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from helpers import PICTURES, assert_passes, assert_refused, breach, edit_json, stages
from tracing import (
    IDS,
    load,
    picture_inputs,
    prompt_and_steps,
    proposed_map,
    record_calls,
    record_generation,
    tensors_of,
    write_trace,
)

QUICK = "--no-diagnosis"
WAYS = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "chunks": {"prefill_chunk_size": 13},
}


def padded_batch():
    mask = torch.ones(2, IDS.shape[1], dtype=torch.long)
    mask[1, :7] = 0
    return {"input_ids": torch.cat([IDS, IDS.flip(1)]) * mask, "attention_mask": mask}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["gemma2", "qwen2_5_vl"])
def test_generate_passes_however_it_is_run(judge_trace, tiny, shared_checkpoint, name, way):
    folder = tiny(name) if name == "gemma2" else shared_checkpoint(name)
    inputs = padded_batch() if name == "gemma2" else picture_inputs(folder, PICTURES / "wide.png")
    asking = () if name == "gemma2" else ("--image", PICTURES / "wide.png", "--prompt", "Hi")
    result = judge_trace(folder, record_generation(load(folder), inputs, **WAYS[way])[0], *asking, "--require-coverage")
    assert_passes(result)
    assert {"input.position_ids", "step.2.output.logits"} <= stages(result).keys()


@pytest.mark.parametrize(("name", "way"), [("t5", "beams"), ("t5", "no cache"), ("mamba", "beams")])
def test_generate_passes_for_encoder_decoder_and_recurrent_models(judge_trace, tiny, name, way):
    assert_passes(judge_trace(tiny(name), record_generation(load(tiny(name)), padded_batch(), **WAYS[way])[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_that_grows_with_the_sequence_is_each_passes_own(judge_trace, tiny, dtype):
    folder = tiny("dynamic_rope")
    assert_passes(judge_trace(folder, record_calls(load(folder, dtype), prompt_and_steps(3))))
    never_grows = load(folder, dtype, max_position_embeddings=64)
    breach(judge_trace(folder, record_calls(never_grows, prompt_and_steps(3)), QUICK), "model.layers.0")


def test_drafts_that_are_taken_back_leave_the_cache(judge_trace, tiny):
    repeating = {"input_ids": IDS[:, :6].repeat(1, 3)}
    model = load(tiny("llama"))
    drafter = load(tiny("granite"))
    recorder, _ = record_generation(model, repeating, assistant_model=drafter, max_new_tokens=5)
    result = judge_trace(tiny("llama"), recorder)
    assert_passes(result)
    assert "step.*.input.cache_length" in result.report["trusted"]


def test_beams_that_do_not_reorder_their_cache_are_caught(judge_trace, tiny, monkeypatch):
    monkeypatch.setattr(transformers.cache_utils.DynamicLayer, "reorder_cache", lambda layer, order: None)
    recorder, _ = record_generation(load(tiny("llama")), {"input_ids": IDS}, num_beams=3, max_new_tokens=5)
    assert breach(judge_trace(tiny("llama"), recorder, QUICK))["stage"].startswith("step.")


def test_cache_rows_are_matched_by_position(judge_trace, tiny, tmp_path):
    model = load(tiny("gemma2"))
    calls = [{"input_ids": IDS, "cache": transformers.DynamicCache()}, {"input_ids": IDS[:, :1]}]
    whole = tensors_of(record_calls(model, calls, states=True), tmp_path)

    def with_cache(change):
        return {name: change(tensor) if "kv." in name else tensor for name, tensor in whole.items()}

    for change in (lambda t: t, lambda t: t[:, :, -8:], lambda t: torch.nn.functional.pad(t, (0, 0, 0, 9), value=7.0)):
        assert_passes(judge_trace(tiny("gemma2"), with_cache(change)))
    breach(judge_trace(tiny("gemma2"), with_cache(lambda t: t[:, :, :8]), QUICK), "kv.0.key")


def with_tokenizer(folder, copy):
    shutil.copytree(folder, copy)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(256)}, unk_token="w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(copy)
    return copy


@pytest.mark.parametrize(("name", "state"), [("mamba", "kv.1.recurrent_states"), ("t5", "kv.1.cross_value")])
def test_any_state_is_captured_and_judged(parity, judge_trace, tiny, tmp_path, name, state):
    folder = with_tokenizer(tiny(name), tmp_path / "model")
    captured = parity("capture", "--model", folder, "--prompt", "w9 w8 w7 w6 w5", "--max-new-tokens", 3, "--out", "own")
    assert captured.code == 0, captured
    trace = load_file(tmp_path / "own")
    assert_passes(judge_trace(folder, trace, "--require-coverage"))
    wrong = breach(judge_trace(folder, trace | {f"step.1.{state}": trace[f"step.1.{state}"] * 1.01}), f"step.1.{state}")
    assert not any("cut short" in line for line in wrong["pattern"]), wrong


def adjacent_pairs(keys):
    return keys.unflatten(-1, (2, -1)).mT.flatten(-2)


@pytest.mark.parametrize(
    ("part", "change", "rules"),
    [
        ("layers", lambda t: torch.nn.functional.pad(t[0], (0, 0, 0, 1)), {"slice": {"model.layers.*": [":-1"]}}),
        ("layers", lambda t: t[:, -5:], {"rows": {"model.layers.*": "last"}}),
        (".key", adjacent_pairs, {"pairs": {"kv.*.key": 16}}),
    ],
)
def test_another_layout_gets_the_map_that_states_it(judge_trace, tiny, tmp_path, part, change, rules):
    trace = tensors_of(record_calls(load(tiny("llama")), prompt_and_steps(), states=True), tmp_path)
    changed = {name: change(tensor) if part in name else tensor for name, tensor in trace.items()}
    result = judge_trace(tiny("llama"), changed, QUICK)
    text, proposed = proposed_map(result)
    assert (result.code, proposed, result.report["proposed_map"]) == (1, rules, text.strip())
    assert_passes(judge_trace(tiny("llama"), changed, map=text))


def test_a_proposed_renaming_has_one_rule_for_all_layers_and_steps(judge_trace, tiny, tmp_path):
    trace = tensors_of(record_calls(load(tiny("llama")), prompt_and_steps(2)), tmp_path)
    renamed = {name.replace("model.layers.", "l_out-"): tensor for name, tensor in trace.items()}
    text, proposed = proposed_map(judge_trace(tiny("llama"), renamed, map=""))
    assert proposed == {"rename": {"l_out-*": "model.layers.*"}}
    assert_passes(judge_trace(tiny("llama"), renamed, map=text))


def test_tokens_are_judged_by_the_checkpoints_settings(judge_trace, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "generation_config.json", lambda config: config.update(repetition_penalty=3.0))
    prompt = torch.arange(3, 200)[None]

    def judged(change=lambda tokens: tokens, **options):
        recorder, output = record_generation(load(folder), {"input_ids": prompt}, max_new_tokens=6, **options)
        recorder.record("tokens", change(output[0, prompt.shape[1] :]))
        return judge_trace(folder, recorder)

    honest = judged()
    assert_passes(honest)
    assert honest.report["trusted"] == ["input.input_ids"]
    unpenalised = breach(judged(repetition_penalty=1.0))
    assert unpenalised["stage"].endswith("tokens")
    assert unpenalised["cause"]["confirmed"]
    assert "`repetition_penalty`" in unpenalised["cause"]["detail"]
    breach(judged(lambda tokens: tokens.flip(0)), "step.1.input.input_ids")


def test_a_trace_of_more_steps_than_python_can_recurse(judge_trace, tiny):
    result = judge_trace(tiny("llama"), record_calls(load(tiny("llama")), prompt_and_steps(1001), ["lm_head"]))
    assert_passes(result)
    assert len(stages(result)) == 1002


def test_a_suite_exposes_what_a_short_prompt_hides(parity, tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma2"), tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update(sliding_window=40))
    assert parity("capture", "--model", folder, "--suite", "--out", "suite").code == 0
    own = parity("run", "--model", folder, "--trace", "suite", "--partial", "--require-coverage")
    assert_passes(own)
    assert [case["name"] for case in own.report["cases"]] == ["padded_batch", "past_window", "short"]
    assert own.report["unexercised"] == []
    padded = load_file(tmp_path / "suite/padded_batch.safetensors")
    assert torch.equal(padded["step.1.input.attention_mask"][:, :-1], padded["input.attention_mask"])

    (tmp_path / "mine").mkdir()
    for name in ("past_window", "short"):
        ids = load_file(tmp_path / f"suite/{name}.safetensors")["input.input_ids"]
        record_calls(load(folder, sliding_window=41), [{"input_ids": ids}]).save(tmp_path / f"mine/{name}.safetensors")
    mine = parity("run", "--model", folder, "--trace", "mine", "--keep-going", QUICK)
    assert {found["case"] for found in [breach(mine), *mine.report["later_breaches"]]} == {"past_window"}


def test_a_suite_has_two_pictures_of_odd_sizes(parity, shared_checkpoint, tmp_path):
    assert parity("capture", "--model", shared_checkpoint("qwen2_5_vl"), "--suite", "--out", "suite").code == 0
    assert len(load_file(tmp_path / "suite/two_pictures.safetensors")["input.image_grid_thw"]) == 2
    assert_passes(parity("run", "--model", shared_checkpoint("qwen2_5_vl"), "--trace", "suite", "--partial"))


def break_the_oracle():
    from transformers.models.llama.modeling_llama import LlamaMLP

    def forward(self, hidden):
        raise RuntimeError("no kernel for this")

    LlamaMLP.forward = forward


def test_the_trace_is_blamed_only_for_its_own_inputs(parity, judge_trace, tiny, tmp_path):
    trace = tensors_of(record_calls(load(tiny("llama")), prompt_and_steps()), tmp_path)
    assert_refused(judge_trace(tiny("llama"), trace | {"input.input_ids": IDS + 300}), "the trace's inputs")
    path = write_trace(trace, tmp_path / "honest")
    broken = parity("run", "--model", tiny("llama"), "--trace", path, before=break_the_oracle)
    assert_refused(broken, "the oracle raised", "no kernel for this", code=3)
    assert "trace's inputs" not in json.dumps(broken.report)
