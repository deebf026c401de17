"""Published checkpoints leave out weights that inference never reads, and may lack the head that they name."""

import pytest
import transformers

from helpers import assert_passes, assert_refused, breach, edit_json, edit_weights, stages
from tracing import IDS, load, record_calls, save_tiny, tensors_of

PROMPT = [{"input_ids": IDS}]


def without(folder, *names):
    edit_weights(folder, lambda weights: {name: weight for name, weight in weights.items() if name not in names})
    return folder


def test_a_weight_that_no_traced_tensor_needs_may_be_missing(judge_trace, tmp_path):
    folder = without(save_tiny("roberta", tmp_path / "model"), "pooler.dense.weight", "pooler.dense.bias")
    port = load(folder)
    result = judge_trace(folder, record_calls(port, PROMPT, ["encoder.layer.*"]))
    assert_passes(result)
    assert "lacks pooler.dense.bias, pooler.dense.weight, which no traced tensor" in str(result.report)

    whole = record_calls(port, PROMPT)
    assert_refused(judge_trace(folder, whole), "lacks pooler.dense.bias", "output.pooler_output", "in a map")
    assert_passes(judge_trace(folder, whole, map='ignore = ["pooler.*", "output.pooler_output"]'))


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_missing_weight_that_the_trace_needs_is_refused(judge_trace, tmp_path, name):
    folder = save_tiny("llama", tmp_path / "model")
    recorder = record_calls(load(folder), PROMPT)
    assert_refused(judge_trace(without(folder, name), recorder), f"lacks {name}", "at random")


def test_a_checkpoint_without_the_head_that_its_config_names_is_judged_as_the_body(judge_trace, tmp_path):
    folder = save_tiny("roberta", tmp_path / "model")
    recorder = record_calls(load(folder), PROMPT, ["encoder.layer.*"])
    edit_json(folder / "config.json", lambda config: config.update(architectures=["RobertaForMaskedLM"]))
    result = judge_trace(folder, recorder)
    assert_passes(result)
    assert "the oracle is RobertaModel, not the config's RobertaForMaskedLM" in str(result.report)


def test_inputs_that_do_not_fit_are_not_blamed_on_an_unused_weight(judge_trace, tmp_path):
    folder = without(save_tiny("roberta", tmp_path / "model"), "pooler.dense.bias")
    trace = tensors_of(record_calls(load(folder), PROMPT, ["encoder.layer.*"]), tmp_path)
    result = judge_trace(folder, trace | {"input.token_type_ids": IDS[:, :3] * 0})
    assert_refused(result, "trace")
    assert "pooler" not in result.stderr


def test_a_trace_of_auto_model_needs_no_map(judge_trace, tmp_path):
    folder = save_tiny("llama", tmp_path / "model")
    port = transformers.AutoModel.from_pretrained(folder)
    result = judge_trace(folder, record_calls(port, PROMPT), "--require-coverage")
    assert_passes(result)
    assert "output.last_hidden_state" in stages(result)

    port.layers[1].mlp.register_forward_hook(lambda _, args, output: output * 1.1)
    breach(judge_trace(folder, record_calls(port, PROMPT)), "layers.1")
