"""Models whose `generate` runs the tower and hands over to a member's, so that their `forward` is never called."""

from dataclasses import replace

import pytest

import sweep
from helpers import assert_passes, breach, stages
from sweep.architecture import Architecture, Kind
from sweep.table import PLAIN, TOKENS, TOWER
from tracing import record_generation, tensors_of

WAYS = {"greedy": {}, "beams": {"num_beams": 3}, "no cache": {"use_cache": False}}


def port_and_prompt(name, folder):
    architecture = sweep.ARCHITECTURES[name]
    sweep.save_checkpoint(architecture, folder, seed=1)
    prompt = {argument: value for argument, value in architecture.inputs(1).items() if argument != "decoder_input_ids"}
    return sweep.load_port(architecture, folder, "f32"), prompt


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["blip", "blip_2", "instructblip", "kosmos2"])
def test_generate_passes_however_it_is_run(judge_trace, tmp_path, name, way):
    recorder, _ = record_generation(*port_and_prompt(name, tmp_path / "model"), **WAYS[way])
    result = judge_trace(tmp_path / "model", recorder, "--require-coverage")
    assert_passes(result)
    assert "step.2.output.logits" in stages(result)


def test_a_fault_in_a_later_step_is_named_where_generate_makes_up_the_prompt(judge_trace, tmp_path):
    port, prompt = port_and_prompt("blip_2", tmp_path / "model")
    layer = port.language_model.model.decoder.layers[1]
    layer.fc2.register_forward_hook(lambda _, args, output: output * (1.5 if output.shape[-2] == 1 else 1))
    recorder, _ = record_generation(port, {"pixel_values": prompt["pixel_values"]})
    found = breach(judge_trace(tmp_path / "model", recorder), "step.1.language_model.model.decoder.layers.1")
    assert "1.5" in found["cause"]["detail"]


XLM = TOKENS | {"emb_dim": 48, "n_layers": 2, "n_heads": 4, "causal": True}
OWN_WAYS = {
    "xlm": Architecture("xlm", Kind.DENSE, "XLMWithLMHeadModel", XLM, eager_only=True),
    "flaubert": Architecture("flaubert", Kind.DENSE, "FlaubertWithLMHeadModel", XLM, eager_only=True),
    "xlnet": Architecture(
        "xlnet",
        Kind.DENSE,
        "XLNetLMHeadModel",
        TOKENS | {"d_model": 48, "n_layer": 2, "n_head": 4, "d_head": 12, "d_inner": 80},
        eager_only=True,
    ),
    "bert_generation": Architecture("bert_generation", Kind.DENSE, "BertGenerationDecoder", PLAIN),
    "blip_vqa": replace(sweep.ARCHITECTURES["blip"], model_class="BlipForQuestionAnswering").with_settings(
        vision_config=TOWER | {"hidden_size": 48}
    ),
}


@pytest.mark.parametrize("name", OWN_WAYS)
def test_a_generate_that_makes_its_steps_in_its_own_way_gets_a_verdict(judge_trace, tmp_path, name):
    architecture, folder = OWN_WAYS[name], tmp_path / "model"
    sweep.save_checkpoint(architecture, folder, seed=1)
    recorder, _ = record_generation(sweep.load_port(architecture, folder, "f32"), architecture.inputs(1))
    trace = tensors_of(recorder, tmp_path)
    assert_passes(judge_trace(folder, trace))
    trace["step.2.output.logits"] *= 1.01
    breach(judge_trace(folder, trace, "--no-diagnosis"), "step.2.output.logits")
