"""Goldens and pins."""

import json
import shutil
import subprocess
import sys

import pytest

from helpers import (
    BINARY,
    FAMILIES,
    PICTURES,
    ROOT,
    assert_passes,
    assert_refused,
    breach,
    edit_json,
    edit_weights,
    shallow,
)
from test_faults import FAULTS


def test_the_built_in_goldens_are_small_and_replay_without_torch(tmp_path):
    assert sorted(path.name for path in (ROOT / "golden/captures").iterdir()) == sorted(FAMILIES)
    assert sum(path.stat().st_size for path in (ROOT / "golden").rglob("*")) < 20_000_000
    (tmp_path / "torch.py").write_text("raise ImportError('torch was imported')")
    words = [BINARY, "run", "--family", "llama", "--case", "text_only"]
    codes = [
        subprocess.run(words + more, cwd=tmp_path, env={"PYTHONPATH": tmp_path}, capture_output=True).returncode
        for more in (["--golden"], [])
    ]
    assert codes == [0, 3]


@pytest.mark.parametrize("family", FAULTS)
def test_replay_catches_the_same_faults_at_the_same_stages(parity, family):
    listed = {fault["name"]: fault for fault in json.loads(parity("faults", "--json").stdout)}
    # The shallow towers have their first full block earlier.
    for name in (name for name in FAULTS[family].split() if listed[name]["dtype"] == "f32"):
        expected = listed[name]["first_stage"][family].replace("layer.7", "layer.1").split("*")[0]
        assert breach(parity("run", "--family", family, "--golden", "--fault", name))["stage"].startswith(expected), (
            name
        )


def test_a_users_goldens_are_immutable_and_checked(parity, checkpoint, tmp_path):
    folder = checkpoint("llama")
    record = ("golden", "record", "--model", folder, "--prompt", "Hi", "--out", "goldens")
    replay = ("run", "--model", folder, "--prompt", "Hi", "--golden", "--golden-dir", "goldens")
    assert parity(*record).code == 0
    assert_passes(parity(*replay))
    assert_refused(parity(*record), "immutable", "--overwrite")
    assert_refused(parity(*replay[:4], "Ho", *replay[5:]), "no capture of these inputs")

    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    assert_refused(parity(*replay), "model.safetensors has changed")
    changes = parity(*record, "--overwrite").stdout
    assert all(words in changes for words in ("model.safetensors has changed", "stages changed", "tokens were"))
    assert_passes(parity(*replay))

    capture = tmp_path / "goldens/custom.safetensors.gz"
    capture.write_bytes(capture.read_bytes()[:-1])
    assert_refused(parity(*replay), "custom.safetensors.gz", "hash")
    edit_json(tmp_path / "goldens/manifest.json", lambda manifest: manifest.update(origin="edited"))
    assert_refused(parity(*replay), "its own hash")
    edit_json(tmp_path / "goldens/manifest.json", lambda manifest: manifest.update(schema=2))
    assert_refused(parity(*replay), "Upgrade parity")


def upgrade_transformers():
    sys.modules["transformers"].__version__ = "5.99.0"


def upgrade_transformers_and_change_its_norm():
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    upgrade_transformers()
    forward = LlamaRMSNorm.forward
    LlamaRMSNorm.forward = lambda self, hidden: forward(self, hidden) * 1.001


def test_a_live_run_notices_that_the_oracle_moved(parity):
    words = ("run", *shallow("llama"), "--case", "text_only")
    agreeing = parity(*words, before=upgrade_transformers)
    assert_passes(agreeing)
    assert "still agrees" in agreeing.stdout
    moved = parity(*words, before=upgrade_transformers_and_change_its_norm)
    assert_refused(moved, "the oracle moved, not the port", "text.layer.0", "is 5.99.0", code=3)
    assert (moved.report["verdict"], moved.report["first_breach"]) == ("incomplete", None)


@pytest.mark.parametrize("family", FAMILIES)
def test_this_machines_oracle_agrees_with_the_goldens(parity, family):
    assert "agrees" in parity("golden", "check", "--family", family).stdout


def test_a_pinned_run_refuses_any_mismatch_by_name(parity, checkpoint, tmp_path):
    folder = checkpoint("qwen2_5_vl")
    shutil.copy(PICTURES / "small.png", tmp_path / "a.png")
    words = ("--model", "model", "--image", "a.png", "--max-new-tokens", 2)
    assert parity("pin", *words).code == parity("pin", *shallow("llama")).code == 0
    lock = json.loads((tmp_path / "parity.lock").read_text())
    assert (lock["schema"], len(lock["models"]), str(tmp_path) in json.dumps(lock)) == (1, 2, False)
    assert_passes(parity("run", *words))

    assert_refused(parity("run", *words, before=upgrade_transformers), "transformers is pinned")
    assert_refused(parity("run", *words, "--prompt", "Other"), "case custom")
    assert_refused(parity("run", *shallow("qwen2"), "--lock", "parity.lock"), "does not pin")
    (folder / "generation_config.json").write_text("{}")
    assert_refused(parity("run", "--model", folder), "generation_config.json is new")
    assert "generation_config.json is new" in parity("pin", *words).stdout
    with open(folder / "model.safetensors", "r+b") as weights:
        weights.seek(-1, 2)
        weights.write(b"\x3c")
    assert_refused(parity("run", *words), "model.safetensors has changed")


def test_a_golden_does_not_stand_in_for_a_write_that_the_port_lost(parity):
    words = ("--golden", "--case", "text_only", "--fault", "cache-write-lost")
    assert breach(parity("run", "--family", "llama", *words), "kv.0.key")["actual"] == 0
