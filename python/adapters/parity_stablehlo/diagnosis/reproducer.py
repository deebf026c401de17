"""A failing case as files for a compiler's bug report. They need IREE's own two tools, and nothing else."""

import shlex
from pathlib import Path

import numpy as np

from ..device.runtime import VERSION
from ..errors import BrokenError
from ..link import Array, bytes_of
from ..measuring.bench import Bench, Trial
from ..program import parsing, printing
from ..program.ir import Type, is_float
from ..reference import chains, xla

_SHOWN_ELEMENTS = 8


def _expected(bench: Bench, trial: Trial) -> list[Array]:
    """The exact results, rounded once. Those that do not fail are the device's own, so that they cannot distract."""
    at = len(trial.results) - 1
    truth = trial.case.run(chains.where_possible(bench.xla.in_f64))[at]
    assert truth is not None
    return [truth.astype(actual.dtype) if index == at else actual for index, actual in enumerate(trial.actuals)]


def _threshold(trial: Trial) -> list[str]:
    """IREE's tool compares by an absolute tolerance. Half of the largest error lets an honest result through."""
    failing, type = trial.results[-1].comparison, trial.case.results[len(trial.results) - 1].type
    if not is_float(type.dtype) or failing.actual.shape != failing.truth.shape:
        return []
    errors = failing.errors()
    largest = errors[np.isfinite(errors)].max(initial=0)
    return [f"--expected_{type.element}_threshold={largest / 2:.3g}"] if largest and type.dtype.kind != "c" else []


def _table(trial: Trial) -> list[str]:
    failing = trial.results[-1].comparison
    if failing.actual.shape != failing.truth.shape:
        return [f"The result has the shape {list(failing.actual.shape)}, and should have {list(failing.truth.shape)}."]
    errors = failing.errors()
    worst = [at for at in np.argsort(-errors, axis=None, kind="stable")[:_SHOWN_ELEMENTS] if errors.flat[at]]

    def shown(array: Array, at: int) -> str:
        return f"{float(array.flat[at]):.9g}" if is_float(array.dtype) else str(array.flat[at])

    rows = [
        f"| {list(map(int, np.unravel_index(at, errors.shape)))} "
        f"| {shown(failing.actual, at)} | {shown(failing.truth, at)} |"
        for at in worst
    ]
    return [f"| element of result {len(trial.results) - 1} | IREE | expected |", "|---|--:|--:|", *rows]


def write(bench: Bench, trial: Trial, folder: Path, name: str, findings: list[str]) -> None:
    case, device = trial.case, bench.runtime.device
    module = parsing.with_iree(printing.function(case.program.body)).operation.get_asm(assume_verified=True)
    files: dict[str, bytes] = {f"{name}.mlir": module.encode()}
    run = [f"iree-run-module --module={name}.vmfb --device={device} --function=main"]
    for flag, stem, arrays in (("input", "arg", case.inputs), ("expected_output", "expected", _expected(bench, trial))):
        for at, array in enumerate(arrays):
            files[f"{stem}{at}.bin"] = bytes_of(array).tobytes()
            run.append(shlex.quote(f"--{flag}={Type.of(array).bare}=@{stem}{at}.bin"))
    commands = [
        " \\\n  ".join([f"iree-compile {name}.mlir -o {name}.vmfb", *map(shlex.quote, bench.compiler.flags)]),
        " \\\n  ".join(run + _threshold(trial)),
    ]
    files["run.sh"] = "\n".join(["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *commands, ""]).encode()
    page = [
        f"# Wrong result from `{name}.mlir` on {device}",
        f"IREE {VERSION}. The expected values are XLA's (jaxlib {xla.VERSION}, CPU), with every float widened to f64.",
        *findings,
        "\n".join(_table(trial)),
        "`sh run.sh` runs these two commands. The second fails for as long as the result is wrong.",
        "\n".join(["```sh", *commands, "```"]),
    ]
    files["README.md"] = ("\n\n".join(page) + "\n").encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, contents in files.items():
            (folder / file).write_bytes(contents)
    except OSError as error:
        raise BrokenError(f"cannot write {folder}: {error}. Free some space.") from None
