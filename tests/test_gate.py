"""`parity gate` and `parity report`."""

import json
import os
import re
import shutil
import signal
from xml.etree import ElementTree

import pytest

import forked
from helpers import assert_refused, edit_json, edit_weights, shallow, wait_for
from test_robustness import hang_in_the_second_layer

SOUND = '[[run]]\nfamilies = ["llama", "qwen2"]\ngolden = true\ncases = ["text_only"]\n'
FAULTY = '[[run]]\nname = "bug"\nfamilies = ["llama"]\ngolden = true\ncases = ["text_only"]\nfault = "tied-head"\n'


def known(stage, run="bug-*", bound="at_most = 1e9\n"):
    return f'[[known_breach]]\nrun = "{run}"\nstage = "{stage}"\nreason = "upstream ties it"\n{bound}'


def line_to_add(result):
    assert (result.code, "INCOMPLETE" in result.stdout) == (2, True), result
    return re.search(r"`(at_most = .*?)`", result.stdout)[1] + "\n"


@pytest.fixture
def gate(parity, tmp_path):
    def call(config, *words, **encoding):
        (tmp_path / "parity.toml").write_text(config, **encoding)
        return parity("gate", *words)

    return call


def junit(folder):
    root = ElementTree.parse(folder / "junit.xml").getroot()
    return int(root.get("failures")), int(root.get("errors"))


def states(folder):
    """How each run stands, as each of the gate's files words it. They must agree."""
    in_markdown = dict(re.findall(r"^\| `(.*?)` \| (\w+) \|", (folder / "summary.md").read_text(), re.MULTILINE))
    rows = re.findall(r'>(\w+)</span></td><th scope="row">(?:<a [^>]*>)?([^<]*)', (folder / "index.html").read_text())
    tests = ElementTree.parse(folder / "junit.xml").findall(".//testcase[@name='gate']")
    assert [test[0].get("type") if len(test) else "PASS" for test in tests] == [state for state, _ in rows]
    assert in_markdown == {name: state for state, name in rows}
    return in_markdown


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


def test_what_a_known_breach_leaves_unjudged_must_be_known_too(parity, gate):
    positions = FAULTY.replace("tied-head", "position-routing").replace("llama", "qwen2_vl")
    positions = positions.replace("text_only", "wide_image") + known("position_ids")
    result = gate(positions)
    assert (result.code, states(result.out)) == (2, {"bug-qwen2_vl-golden": "INCOMPLETE"}), result
    assert "was not judged" in result.stdout
    assert parity("report", result.out).code == 2
    assert gate(positions + known("*")).code == 0


def test_a_known_breach_needs_a_bound_and_excuses_nothing_larger(parity, gate):
    unbounded = gate(FAULTY + known("*logits", bound=""))
    assert parity("report", unbounded.out).code == 2
    assert gate(FAULTY + known("*logits", bound=line_to_add(unbounded))).code == 0

    grown = gate(FAULTY + known("*logits", bound="at_most = 1000"))
    assert (grown.code, states(grown.out)) == (1, {"bug-llama-golden": "FAIL"})
    assert "accepts at most 1000" in grown.stdout
    assert parity("report", grown.out).code == 1
    # The most specific entry decides, whichever is the wider.
    assert gate(FAULTY + known("*") + known("decode.1.logits", bound="at_most = 1000")).code == 1
    assert gate(FAULTY + known("*", bound="at_most = 1000\n") + known("*logits")).code == 0


def test_a_breach_without_floors_is_bounded_by_its_wrong_elements_or_not_at_all(parity, gate):
    def run(fault, family):
        return FAULTY.replace("tied-head", fault).replace("llama", family).replace("text_only", "wide_image")

    unjudged, positions = known("*", bound=""), run("position-routing", "qwen2_vl")
    count = int(line_to_add(gate(positions + known("position_ids", bound="") + unjudged)).split()[-1])
    for bound, code in ((count, 0), (count - 1, 1)):
        assert gate(positions + unjudged + known("position_ids", bound=f"at_most = {bound}")).code == code

    misshapen = run("placeholder-count", "smolvlm")
    assert line_to_add(gate(misshapen + unjudged)) == "at_most = inf\n"
    assert gate(misshapen + known("*")).code == 1
    excused = gate(misshapen + known("*", bound="at_most = inf"))
    assert (excused.code, parity("report", excused.out).code) == (0, 0)


def test_a_known_breach_with_a_cause_excuses_no_other(gate):
    live = FAULTY.replace("golden = true", 'geometry = "shallow"\nmax_new_tokens = 1')
    assert gate(live + known("logits") + 'cause = "tied-head"').code == 0
    other = gate(live + known("logits") + 'cause = "activation"')
    assert (other.code, "not confirmed as `activation`" in other.stdout) == (1, True), other
    unsought = gate(FAULTY + known("*logits") + 'cause = "tied-head"')
    assert (unsought.code, "Remove `cause`" in unsought.stdout) == (2, True), unsought


def test_known_stale_and_refused_are_states_of_their_own_in_every_file(parity, gate):
    absent = '[[run]]\nmodels = ["./absent"]\n'
    result = gate(SOUND + FAULTY + absent + known("*logits") + known("logits", "qwen2-*"))
    expected = {"llama-golden": "PASS", "qwen2-golden": "STALE", "bug-llama-golden": "KNOWN", "absent": "REFUSED"}
    assert (result.code, states(result.out)) == (1, expected)
    assert {name: state for state, name in re.findall(r"^(\w+) +(\S+): ", result.stdout, re.MULTILINE)} == expected
    assert (parity("report", result.out).code, states(result.out)) == (1, expected)

    for name, code, counts in (("bug-llama-golden", 0, (0, 0)), ("qwen2-golden", 1, (1, 0))):
        folder = result.out / "runs" / name
        again = parity("report", folder)
        assert (again.code, junit(folder), f"\n{expected[name]}  " in again.stdout) == (code, counts, True)
        assert (folder / "summary.md").read_text().startswith(f"## parity: {expected[name]}")
        for file in ("summary.md", "junit.xml", "report.html"):
            assert "upstream ties it" in (folder / file).read_text()


def test_junit_has_what_jenkins_schema_allows_and_time_throughout(gate):
    counts = {"name", "tests", "failures", "errors", "time"}
    attributes = {"testsuites": counts, "testsuite": counts | {"skipped"}, "testcase": {"name", "classname", "time"}}
    result = gate(FAULTY + known("logits"))
    for file in result.out.rglob("junit.xml"):
        root = ElementTree.parse(file).getroot()
        for element in root.iter():
            if element.tag in attributes:
                assert set(element.attrib) == attributes[element.tag]
                assert re.fullmatch(r"\d+\.\d{3}", element.get("time"))
            else:
                assert element.tag in ("failure", "error", "skipped")
                assert set(element.attrib) <= {"type", "message"}
        assert int(root.get("tests")) == len(root.findall(".//testcase"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (SOUND + 'dtpyes = ["f32"]', "line 5: unknown key `dtpyes`. Did you mean `dtypes`?"),
        (SOUND.replace("qwen2", "qwn2"), "Did you mean `qwen2`?"),
        (SOUND + 'dtypes = ["f8"]', "f32, bf16 and f16"),
        (SOUND + known("logits", "lama-golden"), "Did you mean `llama-golden`?"),
        (SOUND + known("logits", "*", "at_most = nan"), "line 9: `at_most` must be above 0"),
        (SOUND + known("logits", "*", 'at_most = "many"'), "line 9: `at_most` must be a number"),
        (SOUND + SOUND, "both called"),
        ("schema = 2\nfuture = 1", "Upgrade"),
        ("", "check nothing"),
    ],
)
def test_a_bad_file_is_refused_before_any_run(gate, config, words):
    result = gate(config)
    assert_refused(result, "parity.toml", words)
    assert not result.out.exists()


def test_each_key_reaches_the_run_as_its_flag(gate):
    keys = "require_coverage = true\nno_below_floor = true\ndiagnosis_seconds = 7\nreproducer_weights = true\n"
    report = json.loads((gate(FAULTY + keys).out / "runs/bug-llama-golden/report.json").read_text())
    assert {"--require-coverage", "--no-below-floor", "--diagnosis-seconds=7", "--reproducer-weights"} <= set(
        report["command"].split()
    )

    # The command line's own parser takes the others, and only then is the model found missing.
    absent = '[[run]]\nname = "{}"\nmodels = ["./absent"]\nprompt = "Hi"\n{}\n'
    llama = 'port = "llama.cpp"\nartifact = "a"\nmmproj = "b"\ncache_type = "f32"\nflash_attn = "on"\ncalibrated = true'
    others = [llama, 'fast = true\nray = "local"', 'oracle_device = "cpu"\nno_diagnosis = true']
    result = gate("".join(absent.format(at, keys) for at, keys in enumerate(others)))
    assert list(states(result.out).values()) == ["REFUSED"] * 3, result


def test_a_stablehlo_module_is_a_run_without_a_model(gate):
    keys = 'port = "stablehlo"\nartifact = "a.mlir"\ninputs = "a.npz"\nentry = "f"\niree_flags = ["--x=1"]'
    result = gate(f"[[run]]\n{keys}")
    assert (states(result.out), "cannot read ./a." in result.stdout) == ({"a.mlir": "REFUSED"}, True), result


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


def test_a_merge_judges_each_run_again_from_its_report(parity, gate, tmp_path):
    for part in (1, 2):
        gate(SOUND, "--partition", f"{part}/2", "--out", f"parts/{part}")
    report = tmp_path / "parts/2/runs/qwen2-golden/report.json"
    edit_json(report, lambda report: report["cases"][0]["stages"][3].update(status="not_run"))
    assert (parity("report", "parts").code, states(tmp_path / "parts")["qwen2-golden"]) == (2, "INCOMPLETE")
    report.unlink()
    assert "missing or damaged" in parity("report", "parts").stdout


def test_a_stray_run_changes_no_gates_verdict_and_gates_are_indexed_apart(parity, gate, tmp_path):
    parity("run", "--family", "llama", "--golden", "--case", "text_only", "--out", "all/stray")
    gate(SOUND, "--partition", "1/2", "--out", "all/monday/1")
    assert (parity("report", "all").code, states(tmp_path / "all")["qwen2-golden"]) == (2, "INCOMPLETE")
    gate(SOUND, "--partition", "2/2", "--out", "all/monday/2")
    assert parity("report", "all").code == 0

    # Its run's own report is a pass, and only the gate knows better.
    gate(SOUND + known("logits", "llama-*"), "--out", "all/stale")
    shutil.copytree(tmp_path / "all/monday", tmp_path / "all/tuesday")
    shutil.rmtree(tmp_path / "all/tuesday/1")
    result = parity("report", "all")
    assert (result.code, re.findall(r"^(\w+)  (gate .*|runs of no gate): Of", result.stdout, re.MULTILINE)) == (
        1,
        [
            ("PASS", "gate monday/1 + monday/2"),
            ("FAIL", "gate stale"),
            ("INCOMPLETE", "gate tuesday/2"),
            ("PASS", "runs of no gate"),
        ],
    )
    suites = [suite.get("name") for suite in ElementTree.parse(tmp_path / "all/junit.xml").getroot()]
    assert len(suites) == len(set(suites))

    shutil.copytree(tmp_path / "all/stray", tmp_path / "all/tuesday/2/runs/stray")
    assert parity("report", "all/tuesday").code == 2


def test_parts_that_saw_different_things_are_refused(parity, gate, checkpoint, tmp_path):
    model = checkpoint("llama")
    run = '[[run]]\nname = "{}"\nmodels = ["{}"]\ntraces = ["trace.safetensors"]\npartial = true\n'
    config = run.format("a", "model") + run.format("b", "./model/")

    def merged_with_a_new_second_part():
        shutil.rmtree(tmp_path / "parts/2", ignore_errors=True)
        gate(config, "--partition", "2/2", "--out", "parts/2")
        return parity("report", "parts")

    parity("capture", "--model", model, "--prompt", "Hi", "--out", "trace.safetensors")
    gate(config, "--partition", "1/2", "--out", "parts/1")
    assert merged_with_a_new_second_part().code == 0
    (report,) = (tmp_path / "parts/2").rglob("report.json")
    edit_json(report, lambda report: report["provenance"].update(build="another"))
    assert_refused(parity("report", "parts"), "parts/1 and parts/2 saw different builds of parity", "another")

    (tmp_path / "trace.safetensors").unlink()
    parity("capture", "--model", model, "--prompt", "Ho", "--out", "trace.safetensors")
    assert_refused(merged_with_a_new_second_part(), "different traces as trace.safetensors")
    edit_weights(model, lambda tensors: {name: tensor * 2 for name, tensor in tensors.items()})
    assert_refused(merged_with_a_new_second_part(), "different checkpoints as model: model.safetensors is")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_gate_links_the_run_that_it_stopped_in(parity, tmp_path, sent):
    live = '[[run]]\nfamilies = ["llama"]\ngeometry = "shallow"\ncases = ["text_only"]\nfault = "gqa-order"\n'
    (tmp_path / "parity.toml").write_text(SOUND + live + FAULTY + known("text.layer.9", "llama"))
    running = forked.Running("gate", "--out", "out", cwd=tmp_path, before=hang_in_the_second_layer)
    wait_for((tmp_path / "hanging").exists)
    os.kill(running.process.pid, sent)
    out = running.wait(60).out
    assert json.loads((out / "gate.json").read_text())["verdict"] == "incomplete"
    if sent == signal.SIGKILL:
        assert parity("report", out).code == 2
    else:
        assert "interrupted after a breach: text.layer.0" in (out / "index.html").read_text()
    assert list(states(out).values()) == ["PASS", "PASS", "INCOMPLETE", "INCOMPLETE"]
    assert 'href="./runs/llama/report.html"' in (out / "index.html").read_text()


def test_a_baseline_shows_each_stages_change_and_traces_count_from_the_file(parity, gate, tmp_path):
    parity("capture", *shallow("llama"), "--prompt", "Hi", "--out", "ci/données.safetensors")
    (tmp_path / "ci/gate.toml").write_text(
        '[[run]]\nfamilies = ["llama"]\ngeometry = "shallow"\npartial = true\ntraces = ["donne\u0301es.safetensors"]'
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
