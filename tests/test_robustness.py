"""Kills, full disks, damaged caches, limits and missing tools: never a pass, and never a half-written file."""

import json
import os
import resource
import select
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import forked
from helpers import (
    BINARY,
    PICTURES,
    assert_passes,
    assert_refused,
    edit_json,
    png,
    save_texture,
    shallow,
    stages,
    wait_for,
)

QUICK = ("run", *shallow("llama"), "--case", "text_only", "--max-new-tokens", 1)
GOLDEN = ("run", "--family", "llama", "--golden", "--case", "text_only", "--max-new-tokens", 1)


def hang_in_the_second_layer(is_time=lambda: True):
    """Makes the oracle sleep in Python for good, so that only a signal can end the run."""
    from transformers.models.llama.modeling_llama import LlamaAttention

    forward = LlamaAttention.forward

    def hanging(self, *args, **kwargs):
        if self.layer_idx == 1 and is_time():
            open("hanging", "w").close()
            time.sleep(3600)
        return forward(self, *args, **kwargs)

    LlamaAttention.forward = hanging


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_a_signal_inside_python_leaves_a_valid_incomplete_report(tmp_path, sent, code):
    running = forked.Running(*QUICK, "--out", "out", cwd=tmp_path, before=hang_in_the_second_layer)
    wait_for((tmp_path / "hanging").exists)
    os.kill(running.process.pid, sent)
    result = running.wait(60)
    assert (result.code, result.report["verdict"]) == (code, "incomplete")
    assert "<error" in (result.out / "junit.xml").read_text()
    if sent != signal.SIGKILL:
        assert [stages(result)[f"text.layer.{at}"]["status"] for at in (0, 1)] == ["pass", "not_run"]


def break_the_oracle():
    from transformers.models.llama.modeling_llama import LlamaMLP

    LlamaMLP.forward = lambda self, x: {}["a missing key"]


def test_a_python_exception_is_one_readable_line(parity):
    result = parity(*QUICK, before=break_the_oracle, env={"PARITY_TRACEBACK": ""})
    assert_refused(result, "the oracle raised KeyError: 'a missing key'", code=3)
    assert ("Traceback" in result.stderr, result.report["verdict"]) == (False, "incomplete")


def limit_files_to_30_kb():
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


def test_a_full_disk_is_exit_3_and_leaves_nothing_to_believe(parity, tmp_path):
    np.savez(tmp_path / "x.npz", **{f"t{at}": np.ones(64) for at in range(200)})
    result = parity("compare", "x.npz", "x.npz", before=limit_files_to_30_kb)
    assert_refused(result, "cannot write", code=3)
    assert (result.report["verdict"], [path.name for path in result.out.iterdir()]) == ("incomplete", ["report.json"])

    before = set(tmp_path.iterdir())
    assert_refused(
        parity("fixture", "--family", "llama", "--out", "model", before=limit_files_to_30_kb), "cannot write", code=3
    )
    assert set(tmp_path.iterdir()) == before


def test_a_folder_that_cannot_be_written_or_is_not_empty_is_refused(parity, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert_refused(parity(*GOLDEN, "--out", "file/out"), "cannot write", code=3)
    assert_refused(parity(*GOLDEN, "--out", "."), "not an empty folder")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_cache_survives_two_runs_at_once_and_damage_and_is_not_needed(parity, tmp_path):
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    both = [forked.Running(*GOLDEN, "--out", name, cwd=tmp_path, env=env) for name in "ab"]
    for running in both:
        assert_passes(running.wait())
    entries = sorted((tmp_path / "cache/parity/programs").iterdir())
    assert entries
    no_compiler = env | {"PARITY_PYTHON": "nowhere"}
    assert_passes(parity(*GOLDEN, env=no_compiler))

    contents = [entry.read_bytes() for entry in entries]
    for at, entry in enumerate(entries):
        entry.write_bytes(contents[at][:-9] if at % 2 else contents[at - 1])
    assert_refused(parity(*GOLDEN, env=no_compiler), "pip install iree-base-compiler==3.13.0", code=3)
    assert_passes(parity(*GOLDEN, env=env))
    assert_passes(parity(*GOLDEN, env={"XDG_CACHE_HOME": str(entries[2])}))


def test_two_runs_cannot_share_a_folder(tmp_path):
    both = [forked.Running(*GOLDEN, "--out", "out", cwd=tmp_path) for _ in range(2)]
    assert sorted(running.wait().code for running in both) == [0, 2]


def test_a_closed_pipe_is_not_an_error_and_a_full_one_is(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([BINARY, *map(str, GOLDEN)], cwd=tmp_path, stdout=writer, stderr=writer).returncode == 0
    with open("/dev/full", "w") as full:
        assert subprocess.run([BINARY, "faults"], stdout=full, stderr=subprocess.DEVNULL).returncode == 3


def test_past_a_limit_the_refusal_needs_little_memory_and_time(tmp_path, checkpoint):
    def refusal(*words):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
            resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

        done = subprocess.run([BINARY, *map(str, words)], cwd=tmp_path, preexec_fn=cap, capture_output=True, text=True)
        assert done.returncode == 2, done.stderr
        return done.stderr

    generate = ("generate", *shallow("qwen2_vl"), "--unqualified")
    (tmp_path / "vast.png").write_bytes(png(60000, 60000, 8, 2, []))
    (tmp_path / "large.png").write_bytes(png(4000, 4000, 8, 2, []))
    assert "128000000 pixels" in refusal(*generate, "--image", "vast.png")
    assert "the limit is 65536" in refusal(
        *generate, "--image", "large.png", "--image", save_texture(tmp_path / "small.png", 9, 9)
    )
    assert "the limit is 64" in refusal(*generate, *[f"--image={PICTURES / 'small.png'}"] * 65)
    assert "1 to 32767" in refusal(*generate, "--prompt", "7" * 40000)

    header = json.dumps(
        {f"{at:x}": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for at in range(250_001)}
    ).encode()
    (tmp_path / "many").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "the limit is 250000" in refusal("compare", "many", "many")
    with open(checkpoint("qwen2_vl") / "config.json", "r+b") as config:
        config.truncate(1 << 32)
    assert "the limit is" in refusal("floor", "--model", "model")


def cap_memory_at_3_gb():
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"intermediate_size": 2**24 + 1}, "intermediate_size is 16777217: it must be from 1 to 16777216"),
        ({"text_config": {"n_layer": 1025}}, "text_config.n_layer is 1025: it must be from 1 to 1024"),
        ({"intermediate_size": 2**24}, "is [64, 176], and config.json makes it [64, 16777216]"),
        ({"rms_norm_eps": "1e-5"}, 'config.json: rms_norm_eps is "1e-5": that is a number typed as text'),
        ({"rope_scaling": {"long_factor": [1, " 2.5"]}}, "rope_scaling.long_factor is"),
        ({"rms_norm_eps": None}, "rejects config.json: Field 'rms_norm_eps' expected float"),
        ({"tie_word_embeddings": "False"}, "Write false, without quotes"),
    ],
)
def test_a_config_is_held_to_its_types_and_limits_without_a_built_in_port(parity, stored, settings, words):
    (stored / "parity.lock").unlink()
    text = {"transformers_version": "4.5", "id2label": {"0": "1"}, "label2id": {"1": 0}}
    edit_json(stored / "model/config.json", lambda config: config.update(text | settings))
    for command in (("run", "--trace", "trace.safetensors"), ("capture", "--prompt", "Hi", "--out", "new.safetensors")):
        assert_refused(parity(*command, "--model", "model", before=cap_memory_at_3_gb), words)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ('{"top_k": 5,}', "invalid JSON"),
        ("", "invalid JSON"),
        ("[]", "not a JSON object"),
        ('{"repetition_penalty": "1.1"}', "typed as text"),
        ('{"repetition_penalty": 0}', "positive"),
        ('{"eos_token_id": "</s>"}', "a token's id"),
    ],
)
def test_an_invalid_generation_config_is_refused_on_every_path(parity, stored, contents, words):
    (stored / "model/generation_config.json").write_text(contents)
    for command in (
        ("run", "--trace", "trace.safetensors"),
        ("run", "--prompt", "Hi"),
        ("capture", "--suite", "--out", "suite"),
        ("weights", "model/model.safetensors"),
        ("generate", "--prompt", "Hi", "--unqualified"),
    ):
        assert_refused(parity(*command, "--model", "model"), "generation_config.json", words)


def test_traces_and_captures_are_held_to_the_limit_on_tokens(parity, stored):
    def refusal(*words):
        assert_refused(parity(*words, "--model", "model", before=cap_memory_at_3_gb), "the limit is 32768")

    for lengths in ([32769], [20000, 12000, 769]):
        ids = {f"step.{at}.input.input_ids": np.ones((1, count), np.int64) for at, count in enumerate(lengths)}
        np.savez(stored / "long.npz", **ids, **{"step.0.output.logits": np.full((1, 1, 512), 0.1, np.float32)})
        refusal("run", "--trace", "long.npz")
    refusal("capture", "--prompt", "7" * 40000, "--out", "long.safetensors")
    refusal("capture", "--prompt", "7" * 40000, "--suite", "--out", "suite")
    refusal("capture", "--prompt", "Hi", "--max-new-tokens", 32768, "--out", "long.safetensors")


def with_a_stuck_adapter(folder):
    """Its Python is a script that starts a process of its own, and both hold the pipe `alive` open."""
    os.mkfifo(folder / "alive")
    (folder / "python").write_text("#!/bin/sh\nexec 3>alive\nsleep 600 >/dev/null 2>&1 &\necho $$ >&3\nwait\n")
    (folder / "python").chmod(0o755)
    words = ("weights", "--model", "model", "model/model.safetensors", "--out", "out")
    running = forked.Running(*words, cwd=folder, env={"PARITY_PYTHON": str(folder / "python")})
    alive = (folder / "alive").open()
    return running, int(alive.readline()), alive


def is_closed_by_all(pipe):
    with pipe:
        return bool(select.select([pipe], [], [], 60)[0]) and pipe.read() == ""


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_an_adapter_and_its_own_children_end_with_parity(stored, sent):
    running, adapter, alive = with_a_stuck_adapter(stored)
    os.kill(adapter, signal.SIGSTOP)
    os.kill(running.process.pid, sent)
    assert "error" not in running.wait(60).stderr
    assert is_closed_by_all(alive)


def test_a_killed_adapter_is_said_to_be_killed(stored):
    running, adapter, alive = with_a_stuck_adapter(stored)
    os.kill(adapter, signal.SIGKILL)
    assert_refused(running.wait(60), "killed by signal 9", "memory", code=3)
    assert is_closed_by_all(alive)


def limit_files_to_100_kb():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_full_scratch_disk_is_not_blamed_on_the_input(parity, stored):
    result = parity("weights", "--model", "model", "model/model.safetensors", before=limit_files_to_100_kb)
    assert_refused(result, "scratch", "XDG_CACHE_HOME", code=3)


def test_an_interruption_leaves_no_draft(stored):
    before = set(stored.iterdir())
    words = ("capture", "--model", "model", "--suite", "--out", "suite")
    running = forked.Running(*words, cwd=stored, before=hang_once_there_is_a_draft)
    wait_for((stored / "hanging").exists)
    os.kill(running.process.pid, signal.SIGINT)
    assert (running.wait(60).code, set(stored.iterdir()) - before) == (130, {stored / "hanging"})


def hang_once_there_is_a_draft():
    hang_in_the_second_layer(lambda: any(Path().glob(".draft-*")))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (("run", "--trace", "outputs.npz"), "no input"),
        (("run", "--trace", "notes.txt"), "not a safetensors file"),
        (("run", "--image", "notes.txt"), "not a picture"),
        (("run", "--port", "onnx", "--artifact", "notes.txt"), "not a GGUF, ONNX or safetensors file"),
        (("run", "--keep-gong"), "--keep-going"),
        (("capture", "--out", "new.safetensors"), "nothing to run"),
    ],
)
def test_a_refusal_that_needs_no_model_waits_for_neither_python_nor_the_hub(tmp_path, words, reason):
    np.savez(tmp_path / "outputs.npz", **{"model.layers.0": np.full((1, 3, 64), 0.1), "tokens": np.ones(1, int)})
    (tmp_path / "notes.txt").write_text("no tensors and no picture")
    options = {"cwd": tmp_path, "env": {"PARITY_PYTHON": "nowhere"}, "capture_output": True, "text": True}
    done = subprocess.run([BINARY, *words, "--model", "org/name"], **options)
    assert (done.returncode, reason in done.stderr) == (2, True), done.stderr


def test_a_missing_device_is_exit_3_and_another_gives_the_same_verdict(parity):
    assert_refused(parity(*GOLDEN, "--device", "cuda"), "cuda", "not available", code=3)
    assert_passes(parity(*GOLDEN, "--device", "local-sync"))


def test_doctor_says_what_it_found_and_what_mends_the_rest(parity):
    assert "transformers 5" in parity("doctor").stdout
    done = subprocess.run([BINARY, "doctor"], env={"PARITY_PYTHON": "nowhere"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("MISSING"), "PARITY_PYTHON" in done.stdout) == (3, 1, True)


def test_help_has_examples_and_a_mistyped_name_gets_the_nearest(parity):
    commands = [
        line.split()[0] for line in parity("--help").stdout.split("Commands:\n")[1].split("\n\n")[0].splitlines()
    ]
    assert len(commands) > 15
    for command in set(commands) - {"help"}:
        assert f"parity {command}" in parity(command, "--help").stdout.split("Example")[1]
    assert_refused(parity("run", "--family", "qwen25_vl"), "Did you mean `qwen2_5_vl`?")
    assert_refused(parity("run", "--family", "llama", "--case", "text-only"), "Did you mean `text_only`?")
    assert_refused(parity("run", "--family", "llama", "--fault", "gqa_order"), "Did you mean `gqa-order`?")
    assert "--keep-going" in parity("completions", "bash").stdout
