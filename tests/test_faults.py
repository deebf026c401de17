"""Every fault at least once, through `parity selftest`."""

import json

import pytest

from helpers import FAMILIES, assert_refused

# Each fault in one family, and the faults that Youtu-VL's own parts have in that family too.
FAULTS = {
    "qwen2_5_vl": "exif-ignored channel-order resize-rounding resize-filter normalise-constants patch-row-order"
    " full-attention-everywhere window-attention-everywhere images-not-isolated frames-not-isolated window-restore"
    " mask-from-positions mrope-delta-lost mrope-delta-shared",
    "qwen3_vl": "position-table deepstack-dropped deepstack-layer mrope-sections qk-norm-skipped",
    "youtu_vl": "patch-channel-order extra-projection position-routing window-restore",
    "llava": "class-token feature-layer extra-norm",
    "smolvlm": "placeholder-count",
    "qwen2": "bias-dropped rope-missing rope-theta activation norm-epsilon attention-scale gqa-order",
    "llama": "tied-head rope-low-precision bf16-accumulator softmax-low-precision f16-overflow"
    " cache-write-lost stale-slot padding-unmasked",
    "youtu": "rope-pairing",
}
# No hypothesis can guess a projector's weights.
UNNAMED = {"extra-projection"}


def test_the_table_above_has_every_fault(parity):
    listed = json.loads(parity("faults", "--json").stdout)
    assert {fault["name"] for fault in listed} == set(" ".join(FAULTS.values()).split())
    assert len(listed) == 42
    assert [family["name"] for family in json.loads(parity("families", "--json").stdout)] == FAMILIES


@pytest.mark.parametrize("family", FAULTS)
def test_each_fault_is_caught_at_its_stage_and_named(parity, family):
    faults = FAULTS[family].split()
    result = parity(
        "selftest", "--family", family, "--geometry", "shallow", "--json", *(f"--fault={name}" for name in faults)
    )
    runs = json.loads(result.stdout)["runs"]
    assert sorted(run["fault"] for run in runs) == sorted(faults)
    assert [run for run in runs if not run["right_stage"] or run["wrong_cause"]] == []
    assert {run["fault"] for run in runs if run["kind"] == "function" and not run["cause_named"]} <= UNNAMED
    assert result.code == 0


def test_a_fault_that_does_not_apply_is_refused(parity):
    assert_refused(parity("run", "--family", "llama", "--fault", "window-restore"), "does not apply")
    assert_refused(parity("selftest", "--family", "llama", "--fault", "window-restore"), "none of those")
