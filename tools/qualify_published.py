"""Runs the published checkpoints. One that cannot be downloaded is said so, and never counts as passed."""

import subprocess
import sys
from pathlib import Path

PARITY = Path(__file__).parent.parent / "target/release/parity"
MODELS = [
    "tencent/Youtu-VL-4B-Instruct@8d30a0e49662a1d628a472b12df264dbcd768753",
    "Qwen/Qwen2.5-VL-3B-Instruct",
    "Qwen/Qwen2-VL-2B-Instruct",
    "llava-hf/llava-interleave-qwen-0.5b-hf",
]
OUTCOMES = {0: "passed", 1: "FAILED", 2: "NOT JUDGED (refused or incomplete)", 3: "NOT JUDGED (the environment failed)"}


def qualify(model: str, flags: list[str]) -> tuple[int, str]:
    # The floor fetches the configs alone, so it tells a model that cannot be had from one that fails.
    fetched = subprocess.run([PARITY, "floor", "--model", model], capture_output=True, text=True, check=False)
    if fetched.returncode:
        return fetched.returncode, f"NOT RUN: {fetched.stderr.strip().removeprefix('error: ')}"
    code = subprocess.run([PARITY, "run", "--model", model, *flags], check=False).returncode
    return code, OUTCOMES.get(code, "NOT JUDGED (it was stopped)")


def main() -> int:
    """Arguments, such as `--dtype bf16`, go on to `parity run`."""
    results = {model: qualify(model, sys.argv[1:]) for model in MODELS}
    for model, (_, outcome) in results.items():
        print(f"{model}\n    {outcome}")
    codes = [code for code, _ in results.values()]
    print(f"{codes.count(0)} of {len(codes)} passed.")
    return 1 if 1 in codes else max(abs(code) for code in codes)


if __name__ == "__main__":
    sys.exit(main())
