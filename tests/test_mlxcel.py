"""`--port mlxcel`, on captures that the IREE port writes in mlxcel's layout. None is from mlxcel itself."""

import pytest

from helpers import PICTURES, assert_passes, breach, stages
from runtimes.to_mlxcel import iree_arrays, write_capture

REQUEST = ("--image", PICTURES / "large.png", "--prompt", "Hi")


@pytest.fixture
def capture(shared_checkpoint, tmp_path):
    return lambda family, *words: iree_arrays(shared_checkpoint(family), tmp_path / "iree", *REQUEST, *words)


@pytest.fixture
def judge(parity, shared_checkpoint, tmp_path):
    def run(family, arrays, *words):
        folder = write_capture(arrays, tmp_path / "capture")
        return parity("run", "--model", shared_checkpoint(family), "--port", "mlxcel", "--artifact", folder, *words)

    return run


def test_a_llava_capture_passes(capture, judge):
    result = judge("llava", capture("llava"), *REQUEST)
    assert_passes(result)
    assert {"input.pixel_values", "model.vision_tower.encoder.layers.0", "lm_head", "greedy_tokens"} < set(
        stages(result)
    )


def test_a_bf16_youtu_capture_passes_and_must_repeat_itself(capture, judge):
    arrays = capture("youtu_vl", "--dtype", "bf16")
    result = judge("youtu_vl", arrays, "--dtype", "bf16")
    assert_passes(result)
    assert {"reuse_selected_kv", "visual.merger", "kv.1.value", "text.lm_head"} < set(stages(result))
    arrays["reuse_prefill_logits"][7] *= 1.000001
    assert breach(judge("youtu_vl", arrays, "--dtype", "bf16"), "reuse_prefill_logits")["flat_index"] == 7


def test_a_youtu_port_that_stalls_at_its_first_full_layer_gets_its_cause(capture, judge):
    arrays = capture("youtu_vl", "--fault", "window-attention-everywhere")
    block = next(name for name in arrays if name.endswith(".full")).split(".")[1]
    first = breach(judge("youtu_vl", arrays), f"visual.blocks.{block}")
    assert (first["cause"]["name"], first["cause"]["confirmed"]) == ("window-attention-everywhere", True)
