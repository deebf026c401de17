"""`parity run --watch` judges each version of a port's files once it is whole."""

import json
import os
import signal
import time

import pytest

import forked
import tracing
from helpers import wait_for


class Watching:
    def __init__(self, folder, model):
        words = ["run", "--model", model, "--trace", "trace.safetensors", "--watch", "--out", "out", "--no-diagnosis"]
        self.running, self.out = forked.Running(*words, "--threads", 1, cwd=folder), folder / "out"

    def wait_for_runs(self, count):
        wait_for(lambda: self.running.stderr().count("Watching trace.safetensors") > count)

    def report(self, number):
        self.wait_for_runs(number)
        return json.loads((self.out / str(number) / "report.json").read_text())


@pytest.fixture
def watching(tmp_path, tiny):
    watching = Watching(tmp_path, tiny("llama"))
    yield watching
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


def test_each_whole_version_gets_a_report_and_a_broken_one_an_error(watching, versions, tmp_path):
    honest, wrong = versions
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


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--family", "llama"], "no file to watch"), (["--model", "m", "--trace", ".", "--out", "o"], "--out outside")],
)
def test_what_cannot_be_watched_is_refused(parity, words, message):
    result = parity("run", *words, "--watch")
    assert result.code == 2
    assert message in result.stderr
