"""What each format gained by commit 40c9d72, which wrote the samples in v2/. They are never edited."""

import shutil

import pytest
import safetensors.numpy
from test_stored_files import keys_of, read_json

from helpers import ROOT, assert_passes, breach, stages
from test_gate import line_to_add, states

RUNS = {"mine-model-mapped.safetensors": "PASS", "bug-model-gelu.safetensors": "KNOWN"}


@pytest.fixture(autouse=True)
def _samples(tmp_path):
    shutil.copytree(ROOT / "tests/released/v2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/released/v1/model", tmp_path / "model")


@pytest.mark.parametrize("kind", ["trace", "built-in", "weights", "compare"])
def test_a_report_keeps_its_verdict_breaches_and_causes(parity, tmp_path, kind):
    report, shown = read_json(tmp_path / "reports" / kind / "report.json"), parity("report", f"reports/{kind}")
    assert shown.code == ["pass", "fail"].index(report["verdict"]), shown
    breaches = list(filter(None, [report["first_breach"], *report["later_breaches"]]))
    words = [*report["notes"], *(found["stage"] for found in breaches)]
    words += [found["cause"]["detail"] for found in breaches if found["cause"]]
    words += [] if breaches else [fault["detail"] for fault in report["below_floor"]["ruled_out"][:1]]
    assert words
    assert [word for word in words if word not in shown.stdout] == []


def test_a_traces_report_still_gets_every_key(parity, tmp_path):
    then = read_json(tmp_path / "reports/trace/report.json")
    again = parity(*then["command"].replace("--threads 1", "").split()[1:])
    assert breach(again, "model.layers.1")["cause"]["name"] == then["first_breach"]["cause"]["name"]
    assert keys_of(then) - keys_of(again.report) == set()


def test_parts_with_a_known_breach_and_a_baseline_merge_as_they_stood(parity, tmp_path):
    merged = parity("report", "parts")
    assert (merged.code, states(tmp_path / "parts")) == (0, RUNS), merged
    assert "the runtime has no SiLU" in merged.stdout
    assert read_json(tmp_path / "parts/1/gate.json")["runs"][0]["changes"][0] in merged.stdout
    assert (parity("report", "refused").code, set(states(tmp_path / "refused").values())) == (2, {"REFUSED"})


def test_a_config_runs_with_its_map_and_weights_once_its_known_breach_has_a_bound(parity, tmp_path):
    config = tmp_path / "parity.toml"
    config.write_text(config.read_text() + line_to_add(parity("gate")))
    gate = parity("gate", "--baseline", "parts")
    assert (gate.code, states(gate.out)) == (0, RUNS), gate
    then, now = (
        read_json(folder / "runs" / next(iter(RUNS)) / "report.json") for folder in (tmp_path / "parts/1", gate.out)
    )
    assert {stage["name"] for stage in then["cases"][0]["stages"]} <= {
        stage["name"] for stage in now["cases"][0]["stages"]
    }
    assert "input.position_ids" in now["trusted"]


def test_the_keys_of_other_runtimes_are_read(parity):
    gate = parity("gate", "--config", "runtimes.toml")
    assert list(states(gate.out).values()) == ["REFUSED", "REFUSED"], gate
    assert ("--mmproj" in gate.stdout, "absent.safetensors" in gate.stdout) == (True, True)


def test_a_trace_that_reorders_and_cuts_its_cache_is_judged_in_every_step(parity, tmp_path):
    result = parity("run", "--model", "model", "--trace", "steps.safetensors")
    assert_passes(result)
    names = safetensors.numpy.load_file(tmp_path / "steps.safetensors").keys()
    assert {"step.1.input.beam_idx", "step.2.input.cache_length"} <= names
    assert {name for name in names if "input." not in name} <= stages(result).keys()
