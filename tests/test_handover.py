"""Models whose `generate` runs the tower and hands over to a member's, so that their `forward` is never called."""

import pytest

import sweep
from helpers import assert_passes, breach, stages
from tracing import record_generation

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
