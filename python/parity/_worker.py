"""The warm worker's own process. It imports torch once, and forks for each command.

So a command starts at once, yet sees nothing of the caller's patched modules or of an earlier command.
Each line on stdin is a command, and each line on stdout is its exit code. An empty line ends the worker.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import traceback
from typing import Any, NoReturn

_PRELOADED = [
    "parity._native",
    "torch",
    "torchvision",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.processing_auto",
    # It imports what nearly every model's module does.
    "transformers.models.llama.modeling_llama",
]
_ENVIRONMENT_FAILED = 3


def _preload() -> None:
    # The oracle sets this too, but it counts only before torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    gc.disable()
    for name in _PRELOADED:
        # The command meets the same failure, and explains it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _become(command: dict[str, Any]) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(command["stdout"], os.O_WRONLY), 1)
        os.dup2(os.open(command["stderr"], os.O_WRONLY), 2)
        os.chdir(command["cwd"])
        os.environ.clear()
        os.environ.update(command["env"])
        importlib.import_module("parity._native").main(["parity", *command["words"]])
    except BaseException:
        traceback.print_exc()
    os._exit(_ENVIRONMENT_FAILED)


def _first_readable(descriptors: list[int], parent: int) -> int | None:
    """`None` once the parent is gone. Stdin alone would not show that, since the parent's forks hold it open."""
    while os.getppid() == parent:
        if ready := select.select(descriptors, [], [], 0.5)[0]:
            return ready[0]
    return None


def main(parent: int) -> None:
    replies = os.dup(1)
    os.dup2(2, 1)
    _preload()
    while _first_readable([0], parent) is not None and (line := sys.stdin.readline().strip()):
        ended, held_by_child = os.pipe()
        if (child := os.fork()) == 0:
            os.close(replies)
            _become(json.loads(line))
        os.close(held_by_child)
        is_wanted = _first_readable([ended, 0], parent) == ended
        if not is_wanted:
            os.kill(child, signal.SIGTERM)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.close(ended)
        if is_wanted:
            os.write(replies, b"%d\n" % code)


if __name__ == "__main__":
    main(int(sys.argv[1]))
    # Unloading torch would take a second.
    os._exit(0)
