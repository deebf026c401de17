"""A survey goes from a model type to a gate's row, through the runtime's own converter."""

import json
import sys

import pytest

from helpers import assert_refused

pytest.importorskip("mlx_lm")

# Stands between the survey and its converter, and crashes at one architecture.
UNRELIABLE = f"""#!{sys.executable}
import os, sys
sys.path.append(sys.argv[4])
import parity_survey
from parity_convert import mlx_lm

def convert(model, out, real=mlx_lm.convert):
    if out.name == "qwen2":
        print("my last words", file=sys.stderr, flush=True)
        os.abort()
    return real(model, out)

mlx_lm.convert = convert
parity_survey.serve()
"""


def survey(parity, *names, flags=(), out="survey"):
    return parity("survey", "--port", "mlx-lm", *(f"--architecture={name}" for name in names), *flags, "--out", out)


def rows(result):
    runs = json.loads((result.out / "gate.json").read_text())["runs"]
    return {run["name"]: (run["outcome"], run["headline"]) for run in runs}


def test_each_architecture_has_its_row_and_a_crash_costs_no_other(parity, tmp_path):
    (tmp_path / "python").write_text(UNRELIABLE)
    (tmp_path / "python").chmod(0o755)
    flags = ("--converter-python", tmp_path / "python")
    result = survey(parity, "qwen2", "llama", "gemma", "bloom", "nanochat", flags=flags)
    assert result.code == 1, result
    found = rows(result)
    assert [outcome for outcome, _ in found.values()] == ["broken", "pass", "fail", "refused", "refused"]
    assert "my last words" in found["qwen2"][1]
    assert "erf GELU" in found["gemma"][1]
    assert found["bloom"][1].startswith("Not supported")
    assert found["nanochat"][1].startswith("Could not be converted")
    assert json.loads((result.out / "runs/llama/report.json").read_text())["verdict"] == "pass"
    assert "runs/gemma/report.html" in (result.out / "index.html").read_text()
    assert (result.out / "models/gemma/twin/config.json").exists()
    assert not (result.out / "models/llama").exists()
    assert parity("report", result.out).code == 1


def test_a_part_takes_known_breaches(parity, tmp_path):
    (tmp_path / "known.toml").write_text(
        '[[known_breach]]\nrun = "gemma"\nstage = "*"\nreason = "erf"\nat_most = 1e5\n'
    )
    result = survey(parity, "llama", "gemma", flags=("--config", "known.toml", "--partition", "2/2", "--timeout", 60))
    assert result.code == 0, result
    assert {name: outcome for name, (outcome, _) in rows(result).items()} == {"gemma": "known"}


def test_a_missing_converter_is_said_once(parity):
    words = ("survey", "--port", "llama.cpp", "--out", "survey")
    result = parity(*words, env={"LLAMA_CPP_SOURCE": "nowhere"})
    assert_refused(result, "LLAMA_CPP_SOURCE", code=3)
    assert not result.out.exists()
