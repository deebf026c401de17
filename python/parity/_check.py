import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from parity_recorder import Recorder

PathLike = str | os.PathLike[str]


def check(
    trace: Recorder | PathLike,
    model: PathLike,
    *,
    dtype: str | None = None,
    map: PathLike | None = None,
    weights: PathLike | None = None,
    keep_going: bool = False,
    trust_remote_code: bool = False,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """Judges a trace against Hugging Face eager, as `parity run --trace` does, and returns the report.

    A breach raises `AssertionError` with the report's summary. Anything else short of a pass raises
    `RuntimeError`. Without `out`, the report goes to a temporary folder, which is kept unless it passes.
    """
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(trace, Recorder):
            trace = trace.save(Path(scratch, "trace.safetensors"))
        folder = Path(out or tempfile.mkdtemp(prefix="parity-report-"))
        values = {"model": model, "trace": trace, "dtype": dtype, "map": map, "weights": weights, "out": folder}
        switches = {"--keep-going": keep_going, "--trust-remote-code": trust_remote_code}
        flags = [f"--{name}={os.fspath(value)}" for name, value in values.items() if value is not None]
        flags += [name for name, is_on in switches.items() if is_on]
        # A process of its own, so that the oracle neither sees nor changes a test's patched modules.
        done = subprocess.run(
            [sys.executable, "-P", "-m", "parity", "run", *flags], capture_output=True, text=True, check=False
        )
    if done.returncode == 1:
        raise AssertionError(done.stdout or done.stderr)
    if done.returncode != 0:
        raise RuntimeError(f"parity gave no verdict (exit {done.returncode}):\n{done.stdout}{done.stderr}")
    report: dict[str, Any] = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    if out is None:
        shutil.rmtree(folder)
    return report
