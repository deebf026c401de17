import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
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
    trace: Tensors | None,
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
    `options` are the command's other flags, such as `require_coverage=True`. With `port`, `trace` is None.

    A breach raises `AssertionError` with the report's summary. Anything else short of a pass raises
    `RuntimeError`. Without `out`, the report goes to a temporary folder, which is kept unless it passes.
    """
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="parity-inputs-") as name:
        scratch = Path(name)
        switches = {"--keep-going": keep_going, "--trust-remote-code": trust_remote_code}
        flags = [flag for flag, is_on in switches.items() if is_on]
        flags += _arguments.option_flags("run", options, scratch)
        flags += _arguments.precision_flags(dtype, map, scratch)
        if weights is not None:
            flags.append(f"--weights={_arguments.tensor_file('weights', weights, scratch)}")
        if trace is not None or options.get("port") is None:
            flags.append(f"--trace={_arguments.tensor_file('trace', trace, scratch)}")
        flags.append(_models.model_flag(model, processor, scratch))
        return judged(["run", *flags], out, bool(options.get("python")))


def judged(
    words: list[str],
    out: PathLike | None,
    is_cold: bool,
    around: Callable[[Callable[[], _command.Done]], _command.Done] | None = None,
) -> dict[str, Any]:
    """The report of a command that passes. The warm worker has only this environment's packages."""
    __tracebackhide__ = True
    folder = _arguments.out_folder(out) if out else new_report_folder()
    command = partial(_command.run_cold if is_cold else _command.run_warm, [*words, f"--out={folder}"])
    done = around(command) if around else command()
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
