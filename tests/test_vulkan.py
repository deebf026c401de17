"""`--device vulkan`, on Mesa's lavapipe."""

from pathlib import Path

import jax.numpy as jnp
import pytest

from helpers import assert_passes, assert_refused, shallow
from hlo_sweep import honest
from hlo_sweep.exporting import export


@pytest.fixture
def on_vulkan(parity):
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*"))
    if not drivers:
        pytest.skip("Mesa's lavapipe is not installed: Debian has it in mesa-vulkan-drivers")
    return lambda *words: parity(*words, "--device", "vulkan", env={"VK_ICD_FILENAMES": str(drivers[0])})


def test_a_module_in_f16_and_f32_passes(on_vulkan, tmp_path):
    assert_passes(on_vulkan(*export(tmp_path, honest.rms_norm, *honest.arguments(((4, 32), (32,)), jnp.float16))))


def test_bf16_is_refused_by_name_for_a_built_in_port(parity):
    assert_refused(parity("run", *shallow("llama"), "--dtype", "bf16", "--device", "vulkan"), "bf16 for vulkan")
