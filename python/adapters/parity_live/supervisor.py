"""Passes parity's calls to the worker, and says what became of one that gives no answer.

A message is a line of JSON, and then as many bytes as its `length` says.
"""

import contextlib
import importlib
import json
import os
import re
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, BinaryIO

from . import worker

Reply = tuple[dict[str, Any], bytes]
_FRAME = re.compile(r'File "(.*)", line ([0-9]+) in')
# How often to look whether the worker still lives. Its own children may hold its pipe open.
POLL_SECONDS = 0.2


class Supervisor:
    def __init__(self, job_path: str) -> None:
        self._job = json.loads(Path(job_path).read_text(encoding="utf-8"))
        self._stack = Path(job_path).with_name("stack")
        self._process: int | None = None
        self._link: Connection
        self._imports: dict[str, Any] | None = None
        self._pipes: list[BinaryIO] = []

    def _preload(self) -> None:
        """Imports what the last worker did, as it did. A hunt that finds nothing never pays for this."""
        imports, self._imports = self._imports, None
        if not imports or sys.platform == "darwin":
            return
        path, variables = list(sys.path), dict(os.environ)
        sys.path[:] = imports["path"]
        os.environ.update(imports["variables"])
        for name in imports["modules"]:
            # Some are made at run time, and the port makes those again.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        sys.path[:] = path
        os.environ.clear()
        os.environ.update(variables)

    def _start(self) -> dict[str, Any]:
        self._stop()
        self._preload()
        self._link, far_end = Pipe()
        if (process := os.fork()) == 0:
            try:
                self._link.close()
                for pipe in self._pipes:
                    pipe.close()
                worker.run(self._job, far_end, str(self._stack))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        far_end.close()
        self._process = process
        reply = self._await(float("inf"))
        self._imports = reply.pop("imports", None)
        return reply

    def _stop(self) -> None:
        if self._process is not None:
            os.kill(self._process, signal.SIGKILL)
            os.waitpid(self._process, 0)
            self._process = None

    def _place(self) -> str:
        frames = _FRAME.findall(self._stack.read_text(encoding="utf-8", errors="replace"))
        return next((f" at {os.path.basename(file)}:{line}" for file, line in frames if worker.is_users(file)), "")

    def _ended(self, status: int) -> dict[str, Any]:
        self._process, code = None, os.waitstatus_to_exitcode(status)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended its process with exit code {code}"
        return {"kind": "died", "message": how + self._place()}

    def _await(self, seconds: float) -> dict[str, Any]:
        assert self._process
        deadline = time.monotonic() + seconds
        while not self._link.poll(POLL_SECONDS):
            has_ended, status = os.waitpid(self._process, os.WNOHANG)
            if has_ended:
                return self._ended(status)
            if time.monotonic() > deadline:
                os.kill(self._process, worker.WHERE)
                time.sleep(POLL_SECONDS / 2)
                self._stop()
                return {"kind": "hung", "message": f"hung{self._place()}, with no answer in {seconds:.0f} s"}
        try:
            reply: dict[str, Any] = self._link.recv()
        except (EOFError, OSError):
            return self._ended(os.waitpid(self._process, 0)[1])
        return reply

    def _step(self, request: dict[str, Any], frame: bytes) -> Reply:
        # A worker that has died is found out by the wait for its answer.
        with contextlib.suppress(OSError):
            self._link.send(request["is_new"])
            self._link.send_bytes(frame)
        reply = self._await(request["seconds"])
        return reply, b"" if self._process is None else self._link.recv_bytes()

    def serve(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._pipes = [requests, replies]
        while line := requests.readline():
            request = json.loads(line)
            frame = requests.read(request["length"])
            reply, frame = (self._start(), b"") if request["kind"] == "start" else self._step(request, frame)
            replies.write(json.dumps(reply | {"length": len(frame)}).encode() + b"\n")
            replies.write(frame)
            replies.flush()
        self._stop()
