import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity_recorder import Recorder

from . import _arguments, _command, _models

PathLike = str | os.PathLike[str]
Tensors = Recorder | Mapping[str, Any] | PathLike


def _temporary_folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="parity-report-"))


# Where a report goes without `out`. The pytest plugin replaces this during a test.
new_report_folder: Callable[[], Path] = _temporary_folder


def check(
    trace: Tensors,
    model: Any,
    *,
    dtype: Any = None,
    map: Mapping[str, Any] | PathLike | None = None,
    weights: Tensors | None = None,
    processor: Any = None,
    keep_going: bool = False,
    trust_remote_code: bool = False,
    out: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Judges a trace against a reference, as `parity run --trace` does, and returns the report.

    `model` is a checkpoint folder, a hub id, or the reference itself: a model of transformers, PEFT or
    sentence-transformers, or any other torch module.
    `options` are the command's other flags, such as `require_coverage=True`.

    A breach raises `AssertionError` with the report's summary. Anything else short of a pass raises
    `RuntimeError`. Without `out`, the report goes to a temporary folder, which is kept unless it passes.
    """
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="parity-inputs-") as name:
        scratch = Path(name)
        switches = {"--keep-going": keep_going, "--trust-remote-code": trust_remote_code}
        flags = [flag for flag, is_on in switches.items() if is_on]
        flags += _arguments.option_flags(options, scratch)
        if dtype is not None:
            flags.append(f"--dtype={_arguments.dtype_word(dtype)}")
        if map is not None:
            flags.append(f"--map={_arguments.map_file(map, scratch)}")
        if weights is not None:
            flags.append(f"--weights={_arguments.tensor_file('weights', weights, scratch)}")
        flags.append(f"--trace={_arguments.tensor_file('trace', trace, scratch)}")
        flags.append(_models.model_flag(model, processor, scratch))
        folder = _arguments.out_folder(out) if out else new_report_folder()
        # The warm worker has this environment's packages, and `python` asks for another's.
        run = _command.run_cold if options.get("python") else _command.run_warm
        done = run(["run", *flags, f"--out={folder}"])

    report_file = folder / "report.json"
    # Python itself exits with 1 when it cannot import parity.
    if done.returncode == 1 and report_file.exists():
        raise AssertionError(done.stdout or done.stderr)
    if done.returncode != 0:
        if not out and not report_file.exists():
            shutil.rmtree(folder, ignore_errors=True)
        raise RuntimeError(f"parity gave no verdict (exit {done.returncode}):\n{done.stdout}{done.stderr}")
    report: dict[str, Any] = json.loads(report_file.read_text(encoding="utf-8"))
    if not out:
        shutil.rmtree(folder)
    return report
