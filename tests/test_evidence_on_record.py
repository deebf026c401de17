"""Goldens and qualifications stand in for a run, so neither may outlive or overstate its evidence."""

import gzip
import hashlib
import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from helpers import BINARY, assert_passes, assert_refused, edit_weights
from test_goldens import upgrade_transformers_and_change_its_norm

PROMPT = ("--model", "model", "--prompt", "Hi", "--max-new-tokens", 2)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def spoil_goldens(folder, name, value):
    """Sets the first element of a recorded tensor, and renews the hashes, as if it had been recorded so."""
    capture, manifest_file = folder / "goldens/custom.safetensors.gz", folder / "goldens/manifest.json"
    data = bytearray(gzip.decompress(capture.read_bytes()))
    length = int.from_bytes(data[:8], "little")
    start = 8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0]
    data[start : start + 4] = np.float32(value).tobytes()
    assert not np.isfinite(safetensors.numpy.load(bytes(data))[name]).all()
    capture.write_bytes(gzip.compress(data))

    manifest = json.loads(manifest_file.read_text()) | {"sha256": ""}
    manifest["checkpoint"]["model.safetensors"] = sha256((folder / "model/model.safetensors").read_bytes())
    next(iter(manifest["captures"].values()))["sha256"] = sha256(capture.read_bytes())
    manifest["sha256"] = sha256(json.dumps(manifest, separators=(",", ":")).encode())
    manifest_file.write_text(json.dumps(manifest))


def spoil_weight(folder, name):
    edit_weights(folder / "model", lambda tensors: tensors[name].view(-1).__setitem__(0, float("nan")))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["text.layer.0", "decode.0.logits", "logits:noise"])
def test_goldens_that_are_not_finite_neither_agree_nor_pass_a_port(parity, stored, name, value):
    spoil_goldens(stored, name, value)
    stage = name.removesuffix(":noise")
    assert_refused(parity("golden", "check", *PROMPT, "--golden-dir", "goldens"), stage, "custom.safetensors.gz")
    replayed = parity("run", *PROMPT, "--golden", "--golden-dir", "goldens")
    assert (replayed.code, stage in replayed.stdout + replayed.stderr) == (2, True), replayed


def test_goldens_do_not_agree_with_an_oracle_that_has_the_same_nan(parity, stored):
    spoil_weight(stored, "lm_head.weight")
    spoil_goldens(stored, "logits", np.nan)
    spoil_goldens(stored, "decode.0.logits", np.nan)
    assert_refused(parity("golden", "check", *PROMPT, "--golden-dir", "goldens"), "logits")


@pytest.mark.parametrize(
    ("weight", "stage"), [("lm_head.weight", "logits"), ("model.layers.1.mlp.up_proj.weight", "text.layer.1")]
)
def test_nan_is_not_recorded_and_the_old_goldens_stay(parity, stored, weight, stage):
    before = {path: path.read_bytes() for path in (stored / "goldens").iterdir()}
    spoil_weight(stored, weight)
    assert_refused(parity("golden", "record", *PROMPT, "--out", "goldens", "--overwrite"), stage, "NaN")
    assert {path: path.read_bytes() for path in (stored / "goldens").iterdir()} == before


def test_another_build_and_a_whole_run_that_breaks_both_void_a_qualification(parity, stored, own_cache):
    def generate(binary):
        words = [binary, "generate", *map(str, PROMPT), "--threads", "1"]
        return subprocess.run(words, cwd=stored, env=os.environ | own_cache, capture_output=True, text=True)

    # The lock file would refuse the changed oracle below before anything ran.
    (stored / "parity.lock").unlink()
    whole = parity("run", "--model", "model", env=own_cache)
    assert_passes(whole)
    assert generate(BINARY).returncode == 0

    build, other = whole.report["provenance"]["build"].encode(), stored / "other-build"
    other.write_bytes(BINARY.read_bytes().replace(build, b"0" * len(build)))
    other.chmod(0o755)
    assert "no passing run" in generate(other).stderr

    broken = {"env": own_cache, "before": upgrade_transformers_and_change_its_norm}
    assert parity("run", "--model", "model", "--case", "text_only", **broken).code == 3
    assert generate(BINARY).returncode == 0
    assert parity("run", "--model", "model", **broken).code == 3
    assert "no passing run" in generate(BINARY).stderr
