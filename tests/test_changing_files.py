"""Files that change or vanish during a run, and disks that fill: what is judged or served is what was hashed."""

import contextlib
import os
import resource
import shutil
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.numpy import save_file

import forked
from helpers import assert_passes, assert_refused, breach, wait_for
from test_traces import IDS, load, record


def overwrite(path):
    """Other values in the same file, with its old size and time of modification."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def replace(path):
    shutil.copy(path, f"{path}.new")
    overwrite(f"{path}.new")
    os.replace(f"{path}.new", path)


def in_mid_run(change, path):
    """Has the oracle change the file when it first reaches an MLP."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward

    pending = [path]

    def changing(self, x):
        if pending:
            change(pending.pop())
        return forward(self, x)

    LlamaMLP.forward = changing


@pytest.fixture
def judge(parity, checkpoint, tmp_path):
    record(load(checkpoint("llama")), {"input_ids": IDS}, tmp_path / "trace", steps=2)
    assert (tmp_path / "trace").stat().st_size > 64 << 10, "smaller files are read, not mapped"
    return lambda change, file: parity(
        "run", "--model", "model", "--trace", "trace", before=partial(in_mid_run, change, file)
    )


@pytest.mark.parametrize(
    ("change", "file"),
    [
        (overwrite, "trace"),
        (truncate, "trace"),
        (truncate, "model/model.safetensors"),
        (replace, "model/model.safetensors"),
        (os.remove, "model/config.json"),
    ],
)
def test_an_input_that_changes_during_a_run_voids_it(judge, change, file):
    result = judge(change, file)
    assert_refused(result, f"{file} was changed")
    assert not result.out.exists() or result.report["verdict"] == "incomplete"


@pytest.mark.parametrize("change", [replace, os.remove])
def test_a_trace_that_only_loses_its_name_is_judged_as_it_was_hashed(judge, change):
    assert_passes(judge(change, "trace"))


def stall_output():
    """A full pipe holds `compare` at its first line of output, which follows the opening of both dumps."""
    pipe = os.open("pipe", os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(pipe, bytes(4096))
    os.set_blocking(pipe, True)
    os.dup2(pipe, 1)


@pytest.mark.parametrize("change", [truncate, overwrite])
@pytest.mark.parametrize("file", ["candidate", "candidate/x.npy"])
def test_a_dump_that_changes_under_compare_is_named(tmp_path, change, file):
    values = np.ones(1 << 18, np.float32)
    save_file({"x": values}, tmp_path / "reference")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    np.save(tmp_path / file, values) if file.endswith(".npy") else save_file({"x": values}, tmp_path / file)
    os.mkfifo(tmp_path / "pipe")

    running = forked.Running("compare", "reference", "candidate", "--out", "out", cwd=tmp_path, before=stall_output)
    wait_for((tmp_path / "out/report.json").exists)
    change(tmp_path / file)
    with open(tmp_path / "pipe", "rb") as pipe:
        pipe.read()
    result = running.wait(60)
    assert_refused(result, f"{file} was changed")
    assert not result.out.exists() or result.report["verdict"] == "incomplete"


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_server_never_answers_from_other_weights(checkpoint, change):
    weights = checkpoint("llama") / "model.safetensors"
    running = forked.Running("serve", "--model", weights.parent, "--unqualified", "--port", 0, "--context", 64)
    try:
        wait_for(lambda: "\n" in running.stdout() or not running.process.is_alive())
        url = f"{running.stdout().split()[-1]}/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        ask = partial(httpx.post, url, json=body, timeout=600, trust_env=False)
        answer = ask().json()["choices"]

        moved = Path(shutil.move(weights, weights.with_name("moved")))
        weights.write_bytes(b"other weights")
        assert ask().json()["choices"] == answer
        os.replace(moved, weights)

        change(weights)
        with pytest.raises(httpx.TransportError):
            ask()
        assert_refused(running.wait(60), f"{weights} was changed")
    finally:
        running.process.kill()


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture
def large_pair(tmp_path):
    values = np.ones(1 << 20, np.float32)
    save_file({"a": values, "b": values}, tmp_path / "reference")
    save_file({"a": values, "b": -values}, tmp_path / "candidate")


def test_a_disk_too_full_for_the_tensors_keeps_the_breach(parity, large_pair):
    result = parity("compare", "reference", "candidate", before=partial(limit_files_to, 1 << 20))
    breach(result, "b")
    assert "FAIL" in result.stdout
    assert "cannot write" in result.stderr
    assert not list(result.out.rglob("*.safetensors"))

    asked_for = parity("compare", "reference", "reference", "--keep-tensors", before=partial(limit_files_to, 1 << 20))
    assert_refused(asked_for, "cannot write", code=3)


def test_a_disk_too_full_for_the_page_keeps_the_breach(parity, tmp_path):
    values = {f"t{at}": np.linspace(1, 2, 4096).reshape(64, 64) for at in range(30)}
    np.savez(tmp_path / "reference.npz", **values)
    np.savez(tmp_path / "candidate.npz", **{name: -value for name, value in values.items()})
    words = ("compare", "reference.npz", "candidate.npz", "--keep-going")
    page = (parity(*words).out / "report.html").stat().st_size
    result = parity(*words, before=partial(limit_files_to, page - 4096))
    assert_refused(result, "cannot write", code=3)
    assert "FAIL" in result.stdout
    assert (result.report["verdict"], result.report["first_breach"]["stage"]) == ("fail", "t0")
