"""`parity run --watch` judges each version of a port's files once it is whole."""

import json
import os
import shutil
import signal
import time

import pytest
from safetensors.torch import load_file

import forked
import tracing
from helpers import edit_json, edit_weights, wait_for

DOWN = "model.layers.1.mlp.down_proj.weight"


class Watching:
    def __init__(self, folder, model, *flags):
        words = ["run", "--model", model, "--trace", "trace.safetensors", "--watch", "--out", "out", "--no-diagnosis"]
        self.running, self.out = forked.Running(*words, *flags, "--threads", 1, cwd=folder), folder / "out"

    def wait_for_runs(self, count):
        wait_for(lambda: self.running.stderr().count("Watching trace.safetensors") > count)

    def report(self, number):
        self.wait_for_runs(number)
        return json.loads((self.out / str(number) / "report.json").read_text())


@pytest.fixture
def watch(tmp_path):
    started = []

    def start(model, *flags):
        started.append(Watching(tmp_path, model, *flags))
        return started[-1]

    yield start
    for watching in started:
        watching.running.process.kill()


@pytest.fixture
def versions(tmp_path, tiny):
    """The bytes of an honest trace, and of one whose second layer is wrong."""
    honest = tracing.tensors_of(
        tracing.record_calls(tracing.load(tiny("llama")), tracing.prompt_and_steps(0)), tmp_path
    )
    traces = [honest, honest | {"model.layers.1": honest["model.layers.1"] * 1.1}]
    for number, trace in enumerate(traces):
        tracing.write_trace(trace, tmp_path / f"{number}.safetensors")
    return [(tmp_path / f"{number}.safetensors").read_bytes() for number in range(2)]


def test_each_whole_version_gets_a_report_and_a_broken_one_an_error(watch, tiny, versions, tmp_path):
    watching, (honest, wrong) = watch(tiny("llama")), versions
    trace = tmp_path / "trace.safetensors"
    watching.wait_for_runs(0)
    with trace.open("wb", buffering=0) as file:
        file.write(wrong[:1000])
        time.sleep(1)
        file.write(wrong[1000:])
    first = watching.report(1)
    assert (first["verdict"], first["first_breach"]["stage"]) == ("fail", "model.layers.1")
    assert "--watch" not in first["command"]
    assert "error:" not in watching.running.stderr()

    trace.write_bytes(honest[:1000])
    watching.wait_for_runs(2)
    assert "error:" in watching.running.stderr()

    trace.write_bytes(honest)
    assert watching.report(3)["verdict"] == "pass"
    os.kill(watching.running.process.pid, signal.SIGINT)
    assert watching.running.wait().code == 130


def test_the_model_is_loaded_again_once_its_files_change(watch, tiny, versions, tmp_path):
    model, trace = shutil.copytree(tiny("llama"), tmp_path / "model"), tmp_path / "trace.safetensors"
    trace.write_bytes(versions[0])
    watching = watch(model)
    assert watching.report(1)["verdict"] == "pass"

    edit_weights(model, lambda weights: weights | {DOWN: weights[DOWN] * 2})
    trace.write_bytes(versions[0])
    assert watching.report(2)["first_breach"]["stage"] == "model.layers.1"

    edit_json(model / "config.json", lambda config: config.update(hidden_act="relu"))
    trace.write_bytes(versions[0])
    assert watching.report(3)["first_breach"]["stage"] == "model.layers.0"


def test_a_ports_own_weights_are_gone_in_the_next_run(watch, tiny, versions, tmp_path):
    stored = load_file(tiny("llama") / "model.safetensors")
    (tmp_path / "trace.safetensors").write_bytes(versions[0])
    tracing.write_trace({DOWN: stored[DOWN].bfloat16()}, tmp_path / "own.safetensors")
    watching = watch(tiny("llama"), "--weights", "own.safetensors")
    assert watching.report(1)["first_breach"]["stage"] == "model.layers.1"

    tracing.write_trace({"model.norm.weight": stored["model.norm.weight"]}, tmp_path / "own.safetensors")
    assert watching.report(2)["verdict"] == "pass"


def test_a_table_that_grew_in_one_run_is_not_the_next_ones(watch, tiny, tmp_path):
    model = tiny("dynamic_rope")
    watching = watch(model)
    for number, length in enumerate((24, 12), start=1):
        watching.wait_for_runs(number - 1)
        recorder = tracing.record_calls(tracing.load(model), [{"input_ids": tracing.IDS[:, :length]}])
        recorder.save(tmp_path / "trace.safetensors")
        assert watching.report(number)["verdict"] == "pass"


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--family", "llama"], "no file to watch"), (["--model", "m", "--trace", ".", "--out", "o"], "--out outside")],
)
def test_what_cannot_be_watched_is_refused(parity, words, message):
    result = parity("run", *words, "--watch")
    assert result.code == 2
    assert message in result.stderr
