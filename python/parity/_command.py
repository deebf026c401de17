"""Runs the `parity` command in another process: a fork of the warm worker, where it can."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

Done = subprocess.CompletedProcess[str]

# Variables that Python, torch or transformers read while they load. A worker that read other values is replaced.
_READ_ON_IMPORT = (
    *("PYTHON", "LD_", "HOME", "XDG_", "HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TORCH_", "PYTORCH_", "CUDA_"),
    *("ATEN_", "OMP_", "GOMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_"),
)


def _import_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_ON_IMPORT)}


class _Worker:
    def __init__(self) -> None:
        self._owner, self._settings = os.getpid(), _import_settings()
        # In a session of its own, a Ctrl-C reaches only the caller, which then stops it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "parity._worker", str(self._owner)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        atexit.register(self.stop)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._settings == _import_settings() and self._process.poll() is None

    def run(self, words: list[str]) -> Done | None:
        """`None` if the worker died."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        with tempfile.TemporaryDirectory() as scratch:
            streams = {name: Path(scratch, name) for name in ("stdout", "stderr")}
            for path in streams.values():
                path.touch()
            command = {"words": words, "cwd": os.getcwd(), "env": dict(os.environ), **streams}
            try:
                requests.write(json.dumps(command, default=str).encode() + b"\n")
                requests.flush()
                code = replies.readline()
            except BaseException:
                self.stop()
                raise
            stdout, stderr = (path.read_text(encoding="utf-8", errors="replace") for path in streams.values())
        return subprocess.CompletedProcess(words, int(code), stdout, stderr) if code else None

    def interrupt(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            os.write(self._process.stdin.fileno(), b"\n")

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self._owner == os.getpid() and self._process.returncode is None:
            # An empty line ends it even while a fork of this process holds the pipe open.
            with contextlib.suppress(OSError):
                self._process.communicate(b"\n")


_worker: _Worker | None = None
_turn = threading.Lock()
_cold: set[subprocess.Popen[str]] = set()


def run_cold(words: list[str]) -> Done:
    command = [sys.executable, "-P", "-m", "parity", *words]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace") as process:
        _cold.add(process)
        try:
            stdout, stderr = process.communicate()
        finally:
            _cold.discard(process)
            process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def interrupt() -> None:
    """Ends the commands that other threads wait for, as a Ctrl-C would."""
    for process in list(_cold):
        process.terminate()
    if _worker:
        _worker.interrupt()


def run_warm(words: list[str]) -> Done:
    global _worker
    # macOS's own libraries do not survive a fork once torch has loaded them.
    if sys.platform == "darwin":
        return run_cold(words)
    with _turn:
        if _worker and not _worker.is_usable():
            _worker.stop()
            _worker = None
        _worker = _worker or _Worker()
        if done := _worker.run(words):
            return done
        _worker.stop()
    raise RuntimeError("parity's worker died. Check that there is enough memory, and run `parity doctor`.")
