"""Runs a command and measures it, and the rows of the table that results."""

import json
import resource
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

PARITY = Path(__file__).parents[2] / "target/release/parity"
GIB = 1 << 30
# Of a measurement whose best round counts.
ROUNDS = 3
PROMPT = "Describe this picture."


@dataclass
class Row:
    what: str
    measured: str
    against: str = ""
    result: str = ""
    target: str = ""
    # None where there is no target.
    holds: bool | None = None

    def __str__(self) -> str:
        outcome = {None: "", True: "met", False: "**missed**"}[self.holds]
        return f"| {' | '.join([self.what, self.measured, self.against, self.result, self.target, outcome])} |"


def at_least(what: str, measured: str, against: str, ratio: float, target: float) -> Row:
    return Row(what, measured, against, f"{ratio:.2f}x", f"≥ {target:g}x", ratio >= target)


def at_most(what: str, measured: str, against: str, ratio: float, target: float) -> Row:
    return Row(what, measured, against, f"{ratio:.2f}x", f"≤ {target:g}x", ratio <= target)


@dataclass
class Measured:
    seconds: float
    # The peak of anonymous memory: mapped files do not count.
    private_bytes: int
    stdout: str
    cpu_seconds: float
    report: Any = None

    def lines(self) -> list[Any]:
        return [json.loads(line) for line in self.stdout.splitlines()]


def _childrens_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def command(*words: object, code: int = 0, env: dict[str, str] | None = None, cap: int | None = None) -> Measured:
    """It is killed if its private memory passes `cap` bytes."""
    peak, ended, start = 0, threading.Event(), time.perf_counter()
    cpu_before = _childrens_cpu_seconds()
    process = subprocess.Popen(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env
    )

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.02):
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.split("RssAnon:")[1].split()[0]) << 10)
            if cap and peak > cap:
                process.kill()

    threading.Thread(target=watch, daemon=True).start()
    stdout, stderr = process.communicate()
    seconds = time.perf_counter() - start
    ended.set()
    if process.returncode != code:
        raise RuntimeError(f"{words} exited with {process.returncode}, not {code}:\n{stdout[-3000:]}{stderr[-3000:]}")
    return Measured(seconds, peak, stdout, _childrens_cpu_seconds() - cpu_before)


def judged(*words: object, code: int = 0, env: dict[str, str] | None = None, cap: int | None = None) -> Measured:
    """A parity command that writes a report."""
    with tempfile.TemporaryDirectory() as out:
        measured = command(PARITY, *words, "--out", out, code=code, env=env, cap=cap)
        measured.report = json.loads(Path(out, "report.json").read_text())
        return measured


def picture(folder: Path, height: int, width: int) -> Path:
    colours = np.random.default_rng(0).integers(0, 256, (height // 16, width // 16, 3), dtype=np.uint8)
    path = folder / f"{height}x{width}.png"
    PIL.Image.fromarray(colours).resize((width, height)).save(path)
    return path
