"""mlx-lm needs no family and no map."""

import sys

import pytest

from helpers import PICTURES, ROOT, assert_passes, assert_refused, breach, edit_json, stages

pytest.importorskip("mlx_lm")
sys.path.append(str(ROOT / "python/adapters"))
from parity_convert.mlx_lm import convert
from parity_twin.checkpoint import twin_of_architecture

BRIEFLY = ("--port", "mlx-lm", "--prompt", "More bytes than a twin's window has.", "--max-new-tokens", 2)


@pytest.fixture
def twin(tmp_path):
    def make(model_type, **settings):
        (tmp_path / "twin").mkdir()
        twin_of_architecture(model_type, tmp_path / "twin", width=128, **settings)
        return tmp_path / "twin"

    return make


def test_a_checkpoint_runs_as_it_is_in_16_bits_under_transformers_names(parity, twin):
    result = parity("run", "--model", twin("gpt2", n_layer=2, num_hidden_layers=2), *BRIEFLY, "--dtype", "bf16")
    assert_passes(result)
    assert result.report["dtype"] == "bf16"
    assert {"transformer.h.1", "step.1.transformer.h.0", "step.1.output.logits"} < set(stages(result))


def test_a_quantised_folder_passes_and_a_wrong_setting_in_it_fails(parity, twin, tmp_path):
    model = twin("llama", num_hidden_layers=2)
    folder = convert(model, tmp_path, quantize=True, dtype="bfloat16")
    result = parity("run", "--model", model, *BRIEFLY, "--artifact", folder)
    assert_passes(result)
    assert {"weights.model.layers.1.mlp.up_proj.weight", "model.layers.1"} < set(stages(result))
    edit_json(folder / "config.json", lambda config: config.update(rope_theta=100.0))
    assert "theta" in str(breach(parity("run", "--model", model, *BRIEFLY, "--artifact", folder))["cause"])


@pytest.mark.parametrize(
    ("model_type", "words"),
    [("falcon_h1", "the scores' scale"), ("glm", "`partial_rotary_factor` is ignored"), ("mamba2", "the whole row")],
)
def test_a_real_difference_gets_its_cause(parity, twin, tmp_path, model_type, words):
    """Falcon-H1's converter folds the other multipliers into the weights, which is no fault."""
    model = twin(model_type, num_hidden_layers=2)
    found = breach(parity("run", "--model", model, *BRIEFLY, "--artifact", convert(model, tmp_path)))
    assert (found["stage"].endswith("layers.0"), found["cause"]["confirmed"]) == (True, True)
    assert words in found["cause"]["detail"]


def test_what_mlx_lm_cannot_take_is_refused(parity, twin):
    model = twin("bloom")
    assert_refused(parity("run", "--model", model, *BRIEFLY), "bloom not supported")
    assert_refused(parity("run", "--model", model, *BRIEFLY, "--image", PICTURES / "small.png"), "only text")
    assert_refused(parity("run", "--model", model, *BRIEFLY, "--artifact", model / "model.safetensors"), "a folder")
