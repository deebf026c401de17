"""Judges real vLLM on published SmolLM2, honest and with planted faults. Torch stands in for its kernels."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import forked
from runtimes.install import python_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the kind of engine and the trace: the stage, and the cause. An honest one has neither.
EXPECTED: dict[str, dict[str, tuple[str, str] | None]] = {
    "transformers": {
        "transformers": None,
        "neighbours-page": ("model.layers.0", "other-request-cache"),
        "table-never-cleared": ("model.layers.0", "stale-page"),
        "whole-pages": ("model.layers.0", "keys-beyond-end"),
        "weak-hash": ("model.layers.0", "other-request-cache"),
        "slipping-positions": ("input.position_ids", "position-shifted"),
    },
    "own": {"own": None},
    "three-ranks": {"three-ranks": None},
}


def is_right(trace: Path, expected: tuple[str, str] | None) -> bool:
    result = forked.run("run", "--model", MODEL, "--trace", trace, "--out", trace.with_suffix(""))
    breach = result.report["first_breach"] or {"stage": "", "cause": None}
    cause = breach["cause"] or {}
    if expected:
        holds = breach["stage"].endswith(expected[0]) and cause.get("name") == expected[1] and cause["confirmed"]
    else:
        holds = result.code == 0 and "prefix hits on another request: 1" in str(result.report["notes"])
    verdict = next(line for line in result.stdout.splitlines() if line.startswith(result.report["verdict"].upper()))
    print(f"{'right' if holds else 'WRONG'}  {trace.stem}: {verdict}", flush=True)
    return bool(holds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev qualify-vllm", description=__doc__)
    parser.add_argument("--only", action="append", choices=EXPECTED, help="may be repeated")
    parser.add_argument("--out", type=Path, help="a folder that keeps the traces and reports")
    arguments, outcomes = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.out or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for kind in arguments.only or EXPECTED:
            command = [python_of("vllm"), "-m", "runtimes.vllm_traces", kind, MODEL, folder]
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
            outcomes += [is_right(folder / f"{name}.safetensors", one) for name, one in EXPECTED[kind].items()]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
