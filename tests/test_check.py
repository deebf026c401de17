"""`parity.check`, its warm worker and its pytest plugin."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file

import parity as package
from helpers import PICTURES, ROOT, wait_for
from parity import _command

MODEL, TRACE = ROOT / "tests/released/v1/model", ROOT / "tests/released/v1/trace.safetensors"


def traced(model, **inputs):
    recorder = package.Recorder()
    with recorder.attach(model), torch.no_grad():
        model(**(inputs or {"input_ids": torch.tensor([[5, 6, 7, 8]])}))
    return recorder


def test_it_takes_dicts_and_any_librarys_dtype():
    renamed = {name.replace("model.layers", "blk"): tensor.numpy() for name, tensor in load_file(TRACE).items()}
    tables = {"rename": {"blk.*": "model.layers.*"}, "ignore": ('odd "naïve" name',), "dtype": {"kv": np.float32}}
    trace, weights = renamed | {'odd "naïve" name': [1.0]}, load_file(MODEL / "model.safetensors")
    report = package.check(trace, MODEL, map=tables, dtype=torch.bfloat16, weights=weights)
    assert (report["verdict"], report["dtype"]) == ("pass", "bf16")

    weights["lm_head.weight"] = -weights["lm_head.weight"]
    with pytest.raises(AssertionError, match="lm_head"):
        package.check(trace, MODEL, map=tables, dtype=np.dtype("float32"), weights=weights)


def test_a_model_in_memory_gives_its_weights_and_not_its_code(monkeypatch, tmp_path):
    class Port(transformers.LlamaForCausalLM):
        pass

    torch.manual_seed(0)
    model = Port(transformers.AutoConfig.from_pretrained(MODEL)).eval()
    stages = package.check(traced(model), model)["cases"][0]["stages"]
    assert "lm_head" in [stage["name"] for stage in stages]

    block = type(model.model.layers[0].mlp)
    monkeypatch.setattr(block, "forward", lambda self, hidden: self.down_proj(self.up_proj(hidden)))
    with pytest.raises(AssertionError, match=r"model\.layers\.0"):
        package.check(traced(model), model, out=tmp_path / "out")


def test_a_picture_in_memory_is_checked_against_the_processor(shared_checkpoint, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(shared_checkpoint("llava"), dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(shared_checkpoint("llava"))
    picture = PIL.Image.open(PICTURES / "small.png")
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "-Hi"}]}]
    text = processor.apply_chat_template(turn, add_generation_prompt=True)
    trace = traced(model, **processor(text=[text], images=[[picture]], return_tensors="pt"))
    assert package.check(trace, model, processor=processor, images=[picture], prompt="-Hi")["verdict"] == "pass"
    with pytest.raises(AssertionError, match=r"input\.pixel_values"):
        package.check(trace, model, processor=processor, image=picture.rotate(180), prompt="-Hi", out=tmp_path / "out")


def test_the_commands_other_flags_are_arguments(tmp_path):
    report = package.check(TRACE, MODEL, require_coverage=True, lock=None, atol=0.5, threads=1, keep_tensors=False)
    flags = {flag for flag in report["command"].split()[2:] if not flag.startswith(("--trace", "--model"))}
    assert flags == {"--require-coverage", "--atol=0.5", "--threads=1"}
    with pytest.raises(RuntimeError, match=r"absent\.lock"):
        package.check(TRACE, MODEL, lock=tmp_path / "absent.lock")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trace": np.ones(3)}, "`trace` must be"),
        ({"trace": {"lm_head": None}}, "`trace`: `lm_head`"),
        ({"model": 3}, "`model` must be"),
        ({"map": ["a"]}, "`map` must be"),
        ({"map": {"rename": {"a": None}}}, "`map` takes"),
        ({"weights": 3}, "`weights` must be"),
        ({"processor": object()}, "`processor`"),
        ({"require_coverage": "no"}, "`require_coverage` must be True or False"),
        ({"atol": True}, "`atol` must be"),
        ({"require_covrage": True}, "no argument `require_covrage`. Did you mean `require_coverage`"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(TypeError, match=words):
        package.check(**{"trace": TRACE, "model": MODEL} | arguments)


def test_one_worker_serves_each_check_in_the_callers_folder_until_it_dies(stored, monkeypatch):
    package.check(TRACE, MODEL)
    worker = _command._worker._process
    (stored / "parity.lock").unlink()
    monkeypatch.chdir(stored)
    package.check("trace.safetensors", "model", out="here")
    assert (_command._worker._process, (stored / "here/report.json").exists()) == (worker, True)

    with monkeypatch.context() as patch:
        patch.setenv("HF_HOME", str(stored))
        assert not _command._worker.is_usable()
    worker.kill()
    worker.wait()
    assert package.check(TRACE, MODEL)["verdict"] == "pass"


def children(process):
    return [int(child) for child in Path(f"/proc/{process}/task/{process}/children").read_text().split()]


def is_running(process):
    try:
        return "State:\tZ" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


def test_the_worker_and_its_command_end_with_a_parent_that_is_killed():
    # A server stands for a check that is still at work. The fork holds the worker's pipes open.
    script = f"""
import os, sys
from parity import _command
_command._worker = _command._Worker()
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(_command._worker._process.pid, flush=True)
_command.run_warm(["serve", "--model", {str(MODEL)!r}, "--unqualified", "--port", "0"])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        wait_for(lambda: any(len(os.listdir(f"/proc/{child}/task")) > 2 for child in children(worker)))
        (command,) = children(worker)
        os.kill(parent.pid, signal.SIGKILL)
        wait_for(lambda: not is_running(worker) and not is_running(command))


def test_the_plugin_keeps_and_lists_the_reports_of_failing_tests_only(tmp_path):
    (tmp_path / "test_port.py").write_text(f"""
import parity, pytest
from safetensors.numpy import load_file

RIGHT = load_file({str(TRACE)!r})
WRONG = RIGHT | {{"lm_head": -RIGHT["lm_head"]}}

@pytest.mark.parametrize("trace", [RIGHT, WRONG], ids=["right", "../wrong"])
def test_port(trace):
    parity.check(trace, {str(MODEL)!r})

def test_a_breach_that_is_expected():
    with pytest.raises(AssertionError):
        parity.check(WRONG, {str(MODEL)!r})
""")
    words = [sys.executable, "-m", "pytest", "-p", "parity.pytest_plugin", "--junitxml=junit.xml"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 2 passed" in done.stdout, done
    (kept,) = (tmp_path / "parity-reports").iterdir()
    assert json.loads((kept / "report.json").read_text())["first_breach"]["stage"] == "lm_head"
    assert f"test_port.py::test_port[../wrong]: {kept / 'report.html'}" in done.stdout
    assert f'name="parity_report" value="{kept}' in (tmp_path / "junit.xml").read_text()
