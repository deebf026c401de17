"""The example workflow's own commands, in a repository whose parity.toml has one run."""

import os
import shutil
import subprocess

import yaml

from helpers import BINARY, ROOT

TEXT = (ROOT / "examples/github-actions.yml").read_text()
JOBS = yaml.safe_load(TEXT)["jobs"]


def test_the_workflow_gates_a_config_of_one_run_with_no_variable(stored):
    def run(job, name):
        (step,) = (step for step in JOBS[job]["steps"] if step.get("name") == name)
        env = {
            "PATH": f"{BINARY.parent}:{os.environ['PATH']}",
            "RUNNER_TEMP": str(stored),
            "GITHUB_STEP_SUMMARY": "shown",
        }
        for key, value in step.get("env", {}).items():
            env[key] = value.replace("${{ matrix.part }}", str(part)).replace("${{ strategy.job-total }}", "1")
        return subprocess.run(["bash", "-ec", step["run"]], cwd=stored, env=os.environ | env).returncode

    assert ("vars." in TEXT, "secrets." in TEXT) == (False, False)
    (part,) = JOBS["gate"]["strategy"]["matrix"]["part"]
    shutil.rmtree(stored / "parts")
    assert run("verdict", "Merge the parts") == 2

    one_run = 'models = ["model"]\nprompt = "Hi"\nmax_new_tokens = 2\ngolden = true\ngolden_dir = "goldens"\n'
    (stored / "parity.toml").write_text(f"schema = 1\n[[run]]\n{one_run}")
    assert run("gate", "Run the gate") == 0
    shutil.copytree(stored / "part", stored / "parts/part-1")
    assert (run("verdict", "Merge the parts"), run("verdict", "Show the summary")) == (0, 0)
    assert "PASS" in (stored / "shown").read_text()
