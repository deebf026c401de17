"""Runs the `parity` command in forks of one process that has already imported torch.

The imports take seconds and a fork milliseconds. Each run is still a process of its own, with real
exit codes, signals and file descriptors.
"""

import importlib
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODELS = ["qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen2", "qwen3", "llama", "llava", "idefics3", "youtu"]
MODELS += ["clip", "siglip", "siglip2"]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "forked",
        "torch",
        "torchvision",
        "transformers.models.auto.processing_auto",
        *(f"transformers.models.{name}.modeling_{name}" for name in MODELS),
    ]
)


def _child(words: list[str], folder: Path, cwd: Path, env: dict[str, str], before: Callable[[], None] | None) -> None:
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY), descriptor)
    if before:
        before()
    importlib.import_module("parity._native").main(["parity", *words])


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str
    out: Path | None

    @property
    def report(self) -> Any:
        assert self.out, "the command had no --out"
        return json.loads((self.out / "report.json").read_text())

    def __repr__(self) -> str:
        return f"exit {self.code}\n{self.stdout[-3000:]}\n{self.stderr[-3000:]}"


class Running:
    """`before` runs in the fork, just before the command. It must be a module's own function."""

    def __init__(
        self,
        *words: object,
        cwd: Path | None = None,
        env: dict[str, str] | None = None,
        before: Callable[[], None] | None = None,
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        folder, cwd, texts = Path(self._folder.name), cwd or Path.cwd(), [str(word) for word in words]
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        self._stdout.touch()
        self._stderr.touch()
        self._out = cwd / texts[texts.index("--out") + 1] if "--out" in texts else None
        self.process = _context.Process(target=_child, args=(texts, folder, cwd, {**os.environ, **(env or {})}, before))
        self.process.start()

    def stdout(self) -> str:
        return self._stdout.read_text(errors="replace")

    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    def wait(self, timeout: float = 1500) -> Result:
        self.process.join(timeout)
        if self.process.exitcode is None:
            self.process.kill()
            raise TimeoutError(f"parity did not end in {timeout} s:\n{self.stderr()}")
        with self._folder:
            return Result(self.process.exitcode, self.stdout(), self.stderr(), self._out)


def run(*words: object, **options: Any) -> Result:
    return Running(*words, **options).wait()


def _call(before: Callable[[], None] | None, function: Callable[..., None], *arguments: object) -> None:
    if before:
        before()
    function(*arguments)


def call(function: Callable[..., None], *arguments: object, before: Callable[[], None] | None = None) -> None:
    """Runs a module's function in a fork of its own."""
    process = _context.Process(target=_call, args=(before, function, *arguments))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{function.__name__} failed")
