"""The score of `parity selftest`, and whether `--fast` reaches the same verdict and stage in each of its runs."""

import json
import tempfile
from typing import Any

import forked


def _is_the_same_when_fast(run: dict[str, Any]) -> bool:
    words = ["--family", run["family"], "--dtype", run["dtype"], *(["--fault", run["fault"]] if run["fault"] else [])]
    with tempfile.TemporaryDirectory() as out:
        report = forked.run("run", *words, "--fast", "--no-diagnosis", "--out", out).report
    stage = report["first_breach"] and report["first_breach"]["stage"]
    if is_different := (report["verdict"], stage) != (run["verdict"], run["stage"]):
        print(f"{' '.join(words)} --fast: {report['verdict']} at {stage}, not {run['verdict']} at {run['stage']}")
    return not is_different


def is_right(families: list[str]) -> bool:
    result = forked.Running("selftest", "--json", *(f"--family={name}" for name in families)).wait(timeout=6 * 3600)
    if result.code > 1:
        raise RuntimeError(result)
    score = json.loads(result.stdout)
    totals, runs = score["totals"], score["runs"]
    for run in runs:
        is_named = run["cause_named"] or run["kind"] != "function"
        if not (
            run["right_stage"] and is_named and not run["wrong_cause"] if run["fault"] else run["verdict"] == "pass"
        ):
            print(*(f"{key}={run[key]}" for key in ("family", "dtype", "fault", "verdict", "stage", "cause")))
    print(
        f"\n| rule | faults caught, of {totals['faults']} | false alarms, of {totals['honest_runs']} |\n|---|--:|--:|"
    )
    for rule, counts in {"parity": totals, **totals["rules"]}.items():
        print(f"| {rule} | {counts['caught']} | {counts['false_alarms']} |")
    print(
        f"\nAt the right stage: {totals['right_stage']}. Named: {totals['cause_named']} of "
        f"{totals['function_faults']} faults of function. Wrong causes: {totals['wrong_causes']}.",
        flush=True,
    )
    same = sum(map(_is_the_same_when_fast, runs))
    print(f"--fast gives the same verdict and stage in {same} of {len(runs)} runs.", flush=True)
    return result.code == 0 and same == len(runs)
