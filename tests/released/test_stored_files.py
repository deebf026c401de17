"""Each file that the first release stored still opens whole. The samples in v1/ are never edited."""

import gzip
import json
import xml.etree.ElementTree as ET

import pytest
import safetensors.numpy

from helpers import assert_passes, assert_refused, breach, edit_json, edit_weights, stages
from test_gate import line_to_add

PROMPT = ("--model", "model", "--prompt", "Hi", "--max-new-tokens", 2)
RUNS = ["mine-model-f32-renamed.npz", "bug-model-golden"]


def read_json(path):
    return json.loads(path.read_text())


def test_a_failing_report_keeps_its_verdict_cause_and_stages(parity, stored):
    before = (stored / "report/report.json").read_bytes()
    report, shown = json.loads(before), parity("report", "report")
    assert shown.code == 1, shown
    for words in ("logits", "6.2e6x", report["first_breach"]["cause"]["detail"], "-0.28034562"):
        assert words in shown.stdout
    for stage in report["cases"][0]["stages"]:
        detail = parity("report", "report", "--stage", stage["name"], "--case", "custom")
        assert (detail.code, stage["name"] in detail.stdout) == (1, True), detail
    assert (stored / "report/report.json").read_bytes() == before


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for member in value for key in keys_of(member, path)}
    if isinstance(value, dict):
        return {path} | {key for name, member in value.items() for key in keys_of(member, f"{path}/{name}")}
    return {path}


def test_a_reports_command_still_gives_its_keys_files_and_finding(parity, stored):
    then = read_json(stored / "report/report.json")
    again = parity(*then["command"].split()[1:])
    assert breach(again, "logits")["cause"]["name"] == then["first_breach"]["cause"]["name"]
    assert keys_of(then) - keys_of(again.report) == set()
    statuses = {stage["name"]: stage["status"] for stage in then["cases"][0]["stages"]}
    assert statuses.items() <= {name: stage["status"] for name, stage in stages(again).items()}.items()

    promised = ["report.html", "junit.xml", "summary.md", "reproducer/run.sh"]
    promised += [path.relative_to(stored / "report") for path in (stored / "report/tensors").rglob("*.safetensors")]
    assert [name for name in promised if not (again.out / name).is_file()] == []


def test_a_gates_parts_merge(parity, stored):
    merged = parity("report", "parts")
    assert merged.code == 0, merged
    summary, cases = (stored / "parts/summary.md").read_text(), ET.parse(stored / "parts/junit.xml").iter("testcase")
    assert all(run in merged.stdout and run in summary for run in RUNS)
    assert "the head is tied upstream" in merged.stdout
    assert len(list(cases)) >= sum(len(list(ET.parse(path).iter("testcase"))) for path in stored.glob("parts/?/*.xml"))
    assert parity("report", "parts/1", "--out", "half").code == 2


def test_a_config_runs_with_its_lock_map_goldens_and_known_breach(parity, stored):
    config = stored / "parity.toml"
    # The two steps of the upgrade: this trace stops short of the logits, and the entry has no bound.
    config.write_text(config.read_text().replace('map = "map.toml"', 'map = "map.toml"\npartial = true'))
    config.write_text(config.read_text() + line_to_add(parity("gate")))
    gate = parity("gate", "--baseline", "parts")
    assert gate.code == 0, gate
    outcomes = {run["name"]: run["outcome"] for run in read_json(gate.out / "gate.json")["runs"]}
    assert outcomes == dict(zip(RUNS, ["pass", "known"], strict=True))
    assert "model.layers.1" in (gate.out / "runs" / RUNS[0] / "changes.md").read_text()
    assert "no such run" not in gate.stdout


def test_a_trace_is_judged_in_every_step(parity, stored):
    result = parity("run", "--model", "model", "--trace", "trace.safetensors")
    assert_passes(result)
    names = safetensors.numpy.load_file(stored / "trace.safetensors")
    assert {name for name in names if "input." not in name} <= stages(result).keys()


def test_a_map_applies_every_table(parity, stored):
    result = parity("run", "--model", "model", "--trace", "renamed.npz", "--map", "map.toml", "--partial")
    assert_passes(result)
    assert {"model.layers.0", "model.layers.1"} <= stages(result).keys()


def test_goldens_replay_and_agree_in_every_stage(parity, stored):
    recorded = safetensors.numpy.load(gzip.decompress((stored / "goldens/custom.safetensors.gz").read_bytes()))
    names = {name for name in recorded if not name.endswith(":noise")} | {"tokens"}
    replayed = parity("run", *PROMPT, "--golden", "--golden-dir", "goldens")
    assert_passes(replayed)
    assert names <= stages(replayed).keys()
    assert replayed.report["cases"][0]["tokens"] == [322, 508]
    checked = parity("golden", "check", *PROMPT, "--golden-dir", "goldens")
    assert (checked.code, f"agrees with {len(names)} " in checked.stdout) == (0, True), checked


def change_a_version(folder):
    edit_json(folder / "parity.lock", lambda lock: lock["models"]["./model"]["oracle"].update(torch="1.0.0"))


def change_a_weight(folder):
    edit_weights(folder / "model", lambda tensors: tensors | {"lm_head.weight": -tensors["lm_head.weight"]})


@pytest.mark.parametrize(
    ("change", "prompt", "words"),
    [
        (change_a_version, "Hi", "torch is pinned"),
        (change_a_weight, "Hi", "model.safetensors has changed"),
        (lambda folder: None, "Ho", "case custom"),
    ],
)
def test_a_lock_file_still_holds_versions_files_and_cases(parity, stored, change, prompt, words):
    change(stored)
    assert_refused(parity("run", "--model", "model", "--prompt", prompt, "--lock", "parity.lock"), words)


def test_pinning_again_changes_no_hash(parity, stored):
    then = read_json(stored / "parity.lock")["models"]["./model"]
    assert parity("pin", *PROMPT).code == 0
    now = read_json(stored / "parity.lock")["models"]["./model"]
    assert all(then[table].items() <= now[table].items() for table in ("files", "cases"))
