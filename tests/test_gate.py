"""`parity gate` and `parity report`."""

import shutil
from xml.etree import ElementTree

import pytest

from helpers import assert_refused, shallow, wait_for

SOUND = '[[run]]\nfamilies = ["llama", "qwen2"]\ngolden = true\ncases = ["text_only"]\n'
FAULTY = '[[run]]\nname = "bug"\nfamilies = ["llama"]\ngolden = true\ncases = ["text_only"]\nfault = "tied-head"\n'


def known(stage, run="bug-*"):
    return f'[[known_breach]]\nrun = "{run}"\nstage = "{stage}"\nreason = "upstream ties it"\n'


@pytest.fixture
def gate(parity, tmp_path):
    def call(config, *words, **encoding):
        (tmp_path / "parity.toml").write_text(config, **encoding)
        return parity("gate", *words)

    return call


def junit(folder):
    root = ElementTree.parse(folder / "junit.xml").getroot()
    return int(root.get("failures")), int(root.get("errors"))


def test_one_exit_code_one_junit_file_and_one_summary(gate):
    sound = gate(SOUND, encoding="utf-8-sig", newline="\r\n")
    assert (sound.code, junit(sound.out)) == (0, (0, 0)), sound
    failing = gate(SOUND + FAULTY)
    assert (failing.code, junit(failing.out)) == (1, (2, 0))
    summary = (failing.out / "summary.md").read_text()
    assert all(words in summary for words in ("2 passed, 1 failed", "logits is", "--fault=tied-head"))
    absent = gate(SOUND + '[[run]]\nmodels = ["./absent"]')
    assert (absent.code, junit(absent.out)) == (2, (0, 1))


def test_a_known_breach_excuses_only_itself_and_must_still_happen(gate):
    excused = gate(FAULTY + known("*logits"))
    assert (excused.code, junit(excused.out)) == (0, (0, 0)), excused
    assert "upstream ties it" in excused.stdout
    assert "decode.0.logits" in gate(FAULTY + known("logits")).stdout
    assert gate(FAULTY + known("logits")).code == 1
    mended = gate(SOUND + known("logits", "llama-golden"))
    assert (mended.code, "no longer happens" in mended.stdout) == (1, True)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (SOUND + 'dtpyes = ["f32"]', "line 5: unknown key `dtpyes`. Did you mean `dtypes`?"),
        (SOUND.replace("qwen2", "qwen3"), "Did you mean `qwen2`?"),
        (SOUND + 'dtypes = ["f8"]', "f32, bf16 and f16"),
        (SOUND + known("logits", "lama-golden"), "Did you mean `llama-golden`?"),
        (SOUND + SOUND, "both called"),
        ("schema = 2\nfuture = 1", "Upgrade"),
        ("", "check nothing"),
    ],
)
def test_a_bad_file_is_refused_before_any_run(gate, config, words):
    result = gate(config)
    assert_refused(result, "parity.toml", words)
    assert not result.out.exists()


def test_parts_merge_and_a_missing_one_fails(parity, gate, tmp_path):
    for part in (1, 2):
        assert gate(SOUND, "--partition", f"{part}/2", "--out", f"parts/{part}").stdout.count("golden:") == 1
    assert (parity("report", "parts").code, junit(tmp_path / "parts")) == (0, (0, 0))
    assert "./2/runs/qwen2-golden/report.html" in (tmp_path / "parts/index.html").read_text()
    shutil.rmtree(tmp_path / "parts/2")
    merged = parity("report", "parts")
    assert (merged.code, junit(tmp_path / "parts"), "Part 2/2 is missing" in merged.stdout) == (2, (0, 1), True)
    gate(SOUND + FAULTY, "--partition", "2/2", "--out", "parts/2")
    assert_refused(parity("report", "parts"), "not different parts of one gate")
    assert_refused(gate(SOUND, "--partition", "1/3"), "check nothing")


def test_a_baseline_shows_each_stages_change_and_traces_count_from_the_file(parity, gate, tmp_path):
    parity("capture", *shallow("llama"), "--prompt", "Hi", "--out", "ci/données.safetensors")
    (tmp_path / "ci/gate.toml").write_text(
        '[[run]]\nfamilies = ["llama"]\ngeometry = "shallow"\ntraces = ["donne\u0301es.safetensors"]'
    )
    assert parity("gate", "--config", "ci/gate.toml").code == 0

    earlier = gate(FAULTY.replace('fault = "tied-head"\n', ""))
    later = gate(FAULTY, "--baseline", earlier.out)
    assert "text_only logits: own error" in (later.out / "summary.md").read_text()
    changes = (later.out / "runs/bug-llama-golden/changes.md").read_text()
    assert next(line for line in changes.splitlines() if "`text.layer.1`" in line).endswith("| 1.00x |")


def test_report_prints_a_run_again_indexes_a_folder_and_opens_it(parity, tmp_path):
    first = parity("run", *shallow("llama"), "--case", "text_only", "--fault", "gqa-order", "--out", "runs/a")
    again = parity("report", "runs/a")
    assert (again.code, again.stdout) == (1, first.stdout)
    assert "worst element" in parity("report", "runs/a", "--stage", "text.layer.0").stdout
    assert_refused(parity("report", "runs/a", "--stage", "text.layer0"), "nearest: text.layer.0")

    (tmp_path / "browser").write_text('#!/bin/sh\necho "$1" > opened.part && mv opened.part opened')
    (tmp_path / "browser").chmod(0o755)
    assert parity("report", "runs", "--open", env={"BROWSER": str(tmp_path / "browser")}).code == 1
    wait_for((tmp_path / "opened").exists)
    assert (tmp_path / "opened").read_text() == f"{tmp_path}/runs/index.html\n"
